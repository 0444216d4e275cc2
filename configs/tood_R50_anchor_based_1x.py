from .tood_R50_1x import dataloader, lr_multiplier, model, optimizer, train

model.head.anchor_based = True
