from .common.mmdetection import dataloader, lr_multiplier, optimizer, train
from .common.models.fcos import model

optimizer.params.update(bias_lr_factor=2.0, decay_biases=False)
lr_multiplier.warmup_factor = 1 / 3
train.init_checkpoint = "detectron2://ImageNetPretrained/MSRA/R-50.pkl"
