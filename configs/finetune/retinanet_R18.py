"""The baseline of finetune/augfpn_retinanet_R18, on a standard FPN."""

from ..common.finetune import dataloader, lr_multiplier, optimizer, train
from ..common.finetune import model_overrides as _model_overrides
from ..fpn_retinanet_R50_1x import model

model.update(_model_overrides)
model.head.update(num_convs=2, norm_groups=8)
model.head.anchors.sizes = [2.5, 3.2, 4.0]  # the images are smaller than COCO's, and so are the objects
