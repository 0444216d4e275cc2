"""The baseline of finetune/ota_fcos_R18: FCOS's own assignment, and centerness."""

from detectron2.config import LazyCall as L

from align_det.assignment import FCOSAssigner
from align_det.modeling import DenseDetector

from .ota_fcos_R18 import dataloader, lr_multiplier, model, optimizer, train

model._target_ = DenseDetector
model.assigner = L(FCOSAssigner)()
model.head.anchors.offset = 0.5
