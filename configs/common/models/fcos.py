from detectron2.config import LazyCall as L

from align_det.assignment import FCOSAssigner
from align_det.config import derivable
from align_det.losses import DenseCriterion
from align_det.modeling import (
    Anchors,
    DenseDetector,
    DistanceCoder,
    FeaturePyramid,
    PostProcessor,
    TowerHead,
    build_resnet,
)

from ..inputs import caffe

model = L(DenseDetector)(
    backbone=L(FeaturePyramid)(
        bottom_up=L(build_resnet)(depth=50, stride_in_1x1=True), out_channels=256, init="glorot"
    ),
    head=L(TowerHead)(
        num_classes="${..num_classes}",
        channels="${..backbone.out_channels}",
        anchors=L(Anchors)(offset=0.5),
        box_coder=L(DistanceCoder)(),
    ),
    assigner=L(FCOSAssigner)(radius=1.5),
    criterion=L(DenseCriterion)(box_weight=1.0, quality_weight=1.0),
    postprocessor=L(PostProcessor)(nms_threshold=0.6, fusion="product", clip_for_nms=True, drop_empty_boxes=True),
    num_classes=derivable(80),
    **caffe,
)
