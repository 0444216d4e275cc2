"""The baseline of finetune/tood_R18: two towers instead of the T-Head, and ATSS throughout."""

from detectron2.config import LazyCall as L

from align_det.assignment import ATSSAssigner

from .fcos_R18 import dataloader, lr_multiplier, model, optimizer, train

model.assigner = L(ATSSAssigner)()
model.head.anchors.offset = 0.0
