from detectron2.config import LazyCall as L

from align_det.assignment import ATSSAssigner
from align_det.config import derivable
from align_det.losses import DenseCriterion, Normalizer
from align_det.modeling import Anchors, DeltaCoder, DenseDetector, PostProcessor, TowerHead

from ..inputs import torchvision
from ..mmdetection import backbone

model = L(DenseDetector)(
    backbone=backbone,
    head=L(TowerHead)(
        num_classes="${..num_classes}",
        channels="${..backbone.out_channels}",
        anchors=L(Anchors)(),
        box_coder=L(DeltaCoder)(),
        conv_bias=False,
    ),
    assigner=L(ATSSAssigner)(topk=9),
    criterion=L(DenseCriterion)(
        box_weight=2.0, quality_weight=1.0, normalizer=L(Normalizer)(at_least_one_per_image=True)
    ),
    postprocessor=L(PostProcessor)(nms_threshold=0.6, fusion="product", clip_for_nms=True, drop_empty_boxes=True),
    num_classes=derivable(80),
    **torchvision,
)
