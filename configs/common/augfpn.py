"""The recipe of AugFPN's experiments, and of their FPN baselines."""

from .mmdetection import backbone, dataloader, lr_multiplier, optimizer, train

lr_multiplier.warmup_factor = 1 / 3
train.max_gradient_norm = 35.0
