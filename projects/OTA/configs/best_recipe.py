"""finetune/best with OTA's detector instead of TOOD."""

from ....configs.finetune.best import dataloader, lr_multiplier, optimizer, train
from ....configs.finetune.best import model as _tood
from ....configs.finetune.ota_fcos_R18 import model

model.backbone = _tood.backbone
model.head.num_convs = _tood.head.num_convs
