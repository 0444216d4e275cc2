"""The head, assigner, criterion, post-processor and auxiliary head are in align_det/modeling/papers.py."""

from detectron2.config import LazyCall as L

from align_det.config import derivable
from align_det.modeling import AugFPNRetinaNet

from .common.augfpn import backbone as _backbone
from .common.augfpn import dataloader, lr_multiplier, optimizer, train
from .common.inputs import torchvision as _inputs

model = L(AugFPNRetinaNet)(
    backbone=_backbone, **AugFPNRetinaNet.get_paper_components(), num_classes=derivable(80), **_inputs
)
model.backbone.update(p6_from_backbone=True, residual_augmentation=True)
