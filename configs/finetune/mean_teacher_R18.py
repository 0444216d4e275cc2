"""The baseline of finetune/consistent_teacher_R18: anchors matched by IoU, no FAM-3D, and a fixed threshold."""

from ..common.semi_supervised import use_mean_teacher
from .consistent_teacher_R18 import dataloader, lr_multiplier, model, optimizer, train

use_mean_teacher(model)
model.detector.head.anchors.sizes = [2.5, 3.2, 4.0]
