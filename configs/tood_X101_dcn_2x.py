from .tood_X101_2x import dataloader, lr_multiplier, model, optimizer, train

model.backbone.bottom_up.deformable_stages = ["res4", "res5"]
model.head.deformable_convs = 2
