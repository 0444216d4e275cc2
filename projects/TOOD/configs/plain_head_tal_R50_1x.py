"""Task-alignment learning on ATSS's two-tower head."""

from detectron2.config import LazyCall as L

from align_det.assignment import TaskAlignedAssigner

from ....configs.atss_R50_1x import dataloader, lr_multiplier, model, optimizer, train

model.assigner = L(TaskAlignedAssigner)()
