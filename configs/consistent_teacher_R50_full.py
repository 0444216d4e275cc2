"""All of train2017 with its labels, and unlabeled2017."""

from .common.semi_supervised import DATASETS as _DATASETS
from .common.semi_supervised import build_teacher_schedule
from .consistent_teacher_R50_10pct import dataloader, model, optimizer, train

dataloader.update(labeled_percent=100, unlabeled=f"{_DATASETS}/coco/unlabeled2017")
model.detector.backbone.bottom_up.norm = "FrozenBN"
model.detector.assigner.iou_cost_weight = 3.0
lr_multiplier = build_teacher_schedule(
    model, train, max_iter=720_000, burn_in=10_000, momentum=0.9998, milestones=(480_000, 640_000)
)
