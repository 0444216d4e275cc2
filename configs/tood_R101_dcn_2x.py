from .tood_R101_2x import dataloader, lr_multiplier, model, optimizer, train

model.backbone.bottom_up.deformable_stages = ["res3", "res4", "res5"]
model.head.deformable_convs = 2
