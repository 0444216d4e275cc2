from detectron2.config import LazyCall as L

from align_det.assignment import MaxIoUAssigner
from align_det.config import derivable
from align_det.losses import DenseCriterion, Normalizer
from align_det.modeling import (
    Anchors,
    DeltaCoder,
    DenseDetector,
    FeaturePyramid,
    PostProcessor,
    TowerHead,
    build_resnet,
)

from ..inputs import caffe

model = L(DenseDetector)(
    backbone=L(FeaturePyramid)(
        bottom_up=L(build_resnet)(depth=50, stride_in_1x1=True), out_channels=256, p6_from_backbone=True
    ),
    head=L(TowerHead)(
        num_classes="${..num_classes}",
        channels="${..backbone.out_channels}",
        anchors=L(Anchors)(sizes=[4 * 2 ** (index / 3) for index in range(3)], aspect_ratios=[0.5, 1.0, 2.0]),
        box_coder=L(DeltaCoder)(centre_weight=1.0, size_weight=1.0),
        norm_groups=None,
        quality_branch=False,
        learn_scales=False,
    ),
    assigner=L(MaxIoUAssigner)(positive_iou=0.5, negative_iou=0.4),
    criterion=L(DenseCriterion)(
        box_loss="l1", box_weight=1.0, normalizer=L(Normalizer)(across_ranks=False, shared="classes", momentum=0.9)
    ),
    postprocessor=L(PostProcessor)(nms_threshold=0.5),
    num_classes=derivable(80),
    **caffe,
)
