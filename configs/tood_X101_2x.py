from .tood_R101_2x import dataloader, lr_multiplier, model, optimizer, train

model.backbone.bottom_up.update(groups=64, width_per_group=4)
train.init_checkpoint = "https://download.openmmlab.com/pretrain/third_party/resnext101_64x4d-ee2c6f71.pth"
