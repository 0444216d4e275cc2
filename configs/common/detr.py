"""The recipe of the DETR family: AdamW with tight gradient clipping, no warm-up, and random scales and crops."""

import torch
from detectron2.config import LazyCall as L
from detectron2.data import transforms as T

from align_det.compat.lazyconfig_script import make_placeholder
from align_det.config import derivable
from align_det.data import RandomFlip, Resize
from align_det.engine.optimizer import build_parameter_groups

from .data import dataloader
from .sgd import build_step_schedule
from .train import train

_crop = [
    L(Resize)(short_side=600, min_scale=400 / 600, step=100, max_aspect=None),
    L(T.RandomCrop)(crop_type="absolute_range", crop_size=[384, 600]),
]
dataloader.train.augmentations = [
    L(RandomFlip)(),
    L(T.RandomApply)(tfm_or_aug=L(T.AugmentationList)(augs=_crop), prob=0.5),
    L(Resize)(short_side="${dataloader.image_size}", min_scale=480 / 800, step=32),
]

optimizer = L(torch.optim.AdamW)(
    params=L(build_parameter_groups)(
        base_lr="${..lr}", backbone_lr_factor=0.1, offsets_lr_factor=0.1, run=make_placeholder("optimizer.params.run")
    ),
    lr=derivable(2e-4),
    weight_decay=1e-4,
    fused=make_placeholder("optimizer.fused", True),
)
train.max_gradient_norm = 0.1
train.init_checkpoint = "detectron2://ImageNetPretrained/torchvision/R-50.pkl"


def build_detr_schedule(train, epochs):
    """Return the schedule for 12 or 36 epochs of 7,500 iterations."""
    train.recipe.epochs = epochs
    milestone = {12: 82_500, 36: 225_000}[epochs]
    return build_step_schedule(train, max_iter=7500 * epochs, milestones=[milestone], warmup_iter=0)
