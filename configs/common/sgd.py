"""The papers' optimizer and schedule."""

import torch
from detectron2.config import LazyCall as L
from detectron2.solver import WarmupParamScheduler
from fvcore.common.param_scheduler import MultiStepParamScheduler

from align_det.compat.lazyconfig_script import make_placeholder
from align_det.config import derivable
from align_det.engine.optimizer import build_parameter_groups

optimizer = L(torch.optim.SGD)(
    params=L(build_parameter_groups)(
        base_lr="${..lr}", decay_norms=False, run=make_placeholder("optimizer.params.run")
    ),
    lr=derivable(0.01),
    momentum=0.9,
    weight_decay=1e-4,
    fused=make_placeholder("optimizer.fused", True),
)


def build_step_schedule(train, *, max_iter, milestones, warmup_iter, warmup_factor=0.001):
    """Set `train.max_iter`, and return a multi-step schedule whose milestones and warm-up scale with it."""
    train.max_iter = derivable(max_iter)
    return L(WarmupParamScheduler)(
        scheduler=L(MultiStepParamScheduler)(
            values=[10.0**-count for count in range(len(milestones) + 1)],
            milestones=list(milestones),
            num_updates=max_iter,
        ),
        warmup_length=warmup_iter / max_iter,
        warmup_factor=warmup_factor,
    )


def build_epoch_schedule(train, *, epochs, milestones, warmup_iter=500, warmup_factor=0.001):
    """Return a multi-step schedule in epochs. On a dataset other than COCO, the epoch count stays the same."""
    train.recipe.epochs = epochs
    iters_per_epoch = 7330  # on COCO
    return build_step_schedule(
        train,
        max_iter=epochs * iters_per_epoch,
        milestones=[epoch * iters_per_epoch for epoch in milestones],
        warmup_iter=warmup_iter,
        warmup_factor=warmup_factor,
    )
