"""The recipe for a few hundred images on one small machine, which every finetune/ config extends."""

import torch
from detectron2.config import LazyCall as L
from detectron2.solver import WarmupParamScheduler
from fvcore.common.param_scheduler import CosineParamScheduler

from align_det.compat.lazyconfig_script import make_placeholder
from align_det.config import derivable
from align_det.data import ColorJitter, ZoomAndShift
from align_det.engine.optimizer import build_parameter_groups
from align_det.losses import DenseCriterion
from align_det.modeling import FeaturePyramid, build_resnet

from .data import dataloader
from .inputs import torchvision
from .train import train

model_overrides = {
    "backbone": L(FeaturePyramid)(bottom_up=L(build_resnet)(depth=18, norm="BN", freeze_at=2), out_channels=96),
    # Small objects get fewer positives than large ones. Without balancing, a short schedule does not learn them.
    "criterion": L(DenseCriterion)(balance_objects=True),
    **torchvision,
}
train.init_checkpoint = "timm://resnet18.a1_in1k"

dataloader.image_size = 288
dataloader.train.augmentations += [L(ZoomAndShift)(), L(ColorJitter)()]
dataloader.train.update(keep_background=True, min_visible_share=0.25)
dataloader.train.total_batch_size = train.recipe.batch_size = 4

optimizer = L(torch.optim.AdamW)(
    params=L(build_parameter_groups)(
        base_lr="${..lr}", decay_norms=False, backbone_lr_factor=0.5, run=make_placeholder("optimizer.params.run")
    ),
    lr=derivable(1e-3),
    weight_decay=0.05,
    fused=make_placeholder("optimizer.fused", True),
)
lr_multiplier = L(WarmupParamScheduler)(
    scheduler=L(CosineParamScheduler)(start_value=1.0, end_value=0.05), warmup_length=0.08, warmup_factor=0.01
)

train.max_iter = derivable(600)
train.max_gradient_norm = 10.0
train.ema.enabled = derivable(True)
