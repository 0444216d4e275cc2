from detectron2.config import LazyCall as L

from align_det.modeling import DeltaCoder

from .ota_fcos_R50_1x import dataloader, lr_multiplier, model, optimizer, train

model.head.box_coder = L(DeltaCoder)()
