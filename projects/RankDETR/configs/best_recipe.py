"""finetune/best with a small Rank-DINO instead of TOOD."""

from ....configs.finetune.best import dataloader, lr_multiplier, optimizer, train
from ....configs.finetune.best import model as _tood
from ....configs.finetune.rank_detr_R18 import model
from ....configs.finetune.rank_detr_R18 import train as _detr_train

model.backbone.bottom_up = _tood.backbone.bottom_up
train.max_gradient_norm = _detr_train.max_gradient_norm
