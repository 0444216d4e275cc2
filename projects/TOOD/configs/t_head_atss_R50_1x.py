"""The T-Head as a plug-in, without task-alignment learning."""

from detectron2.config import LazyCall as L

from align_det.assignment import ATSSAssigner

from ....configs.tood_R50_1x import dataloader, lr_multiplier, model, optimizer, train

model.assigner = L(ATSSAssigner)()
