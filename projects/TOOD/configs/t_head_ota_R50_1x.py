"""The T-Head, trained by optimal transport assignment."""

from detectron2.config import LazyCall as L

from align_det.assignment import OTAAssigner

from ....configs.tood_R50_1x import dataloader, lr_multiplier, model, optimizer, train

model.assigner = L(OTAAssigner)()
