from .ota_fcos_R101_2x import dataloader, lr_multiplier, model, optimizer, train

model.backbone.bottom_up.update(groups=64, width_per_group=4, stride_in_1x1=False)
train.init_checkpoint = "https://dl.fbaipublicfiles.com/detectron/ImageNetPretrained/FBResNeXt/X-101-64x4d.pkl"
