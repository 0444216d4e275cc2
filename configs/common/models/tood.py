"""The head, assigner, criterion and post-processor are in align_det/modeling/papers.py."""

from detectron2.config import LazyCall as L

from align_det.config import derivable
from align_det.modeling import TOOD

from ..inputs import torchvision
from ..mmdetection import backbone

model = L(TOOD)(backbone=backbone, **TOOD.get_paper_components(), num_classes=derivable(80), **torchvision)
