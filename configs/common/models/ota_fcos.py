"""The head, assigner, criterion and post-processor are in align_det/modeling/papers.py."""

from detectron2.config import LazyCall as L

from align_det.config import derivable
from align_det.modeling import OTAFCOS, FeaturePyramid, build_resnet

from ..inputs import caffe

model = L(OTAFCOS)(
    backbone=L(FeaturePyramid)(bottom_up=L(build_resnet)(depth=50, stride_in_1x1=True), out_channels=256),
    **OTAFCOS.get_paper_components(),
    num_classes=derivable(80),
    **caffe,
)
