from .common.sgd import build_epoch_schedule
from .tood_R50_1x import dataloader, model, optimizer, train

dataloader.train.augmentations[0].min_scale = 480 / 800
lr_multiplier = build_epoch_schedule(train, epochs=24, milestones=(16, 22))
model.assigner.switch_at = 4 / 24
