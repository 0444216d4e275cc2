"""The FAM-3D detector at the size of the demo's model, on labeled images only."""

from detectron2.config import LazyCall as L

from align_det.config import derivable
from align_det.data import ColorJitter, ZoomAndShift

from ....configs.demo import dataloader, lr_multiplier, optimizer, train
from ....configs.demo import model as _demo_model
from ....configs.finetune.fam3d_R18 import model

model.backbone = _demo_model.backbone
model.head.num_convs = 1
model.criterion.box_weight = 0.5

dataloader.train.augmentations += [L(ZoomAndShift)(), L(ColorJitter)()]
dataloader.train.total_batch_size = train.recipe.batch_size = 8
train.max_iter = derivable(1600)
