from .common.sgd import build_step_schedule
from .ota_fcos_R50_1x import dataloader, model, optimizer, train

model.backbone.bottom_up.depth = 101
dataloader.train.augmentations[0].min_scale = 640 / 800
lr_multiplier = build_step_schedule(train, max_iter=180_000, milestones=(120_000, 160_000), warmup_iter=1000)
train.init_checkpoint = "detectron2://ImageNetPretrained/MSRA/R-101.pkl"
