from .common.data import dataloader
from .common.models.ota_fcos import model
from .common.sgd import build_step_schedule, optimizer
from .common.train import train

lr_multiplier = build_step_schedule(train, max_iter=90_000, milestones=(60_000, 80_000), warmup_iter=1000)
train.init_checkpoint = "detectron2://ImageNetPretrained/MSRA/R-50.pkl"
