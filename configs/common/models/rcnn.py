"""Faster R-CNN from Detectron2's modules, with the settings of AugFPN's experiments."""

from detectron2.config import LazyCall as L
from detectron2.layers import ShapeSpec
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.proposal_generator import RPN, StandardRPNHead
from detectron2.modeling.roi_heads import FastRCNNConvFCHead, FastRCNNOutputLayers, MaskRCNNConvUpsampleHead

from align_det.config import derivable
from align_det.modeling import RCNN, AugFPNROIHeads, ConsistentSupervision

from ..inputs import torchvision
from ..mmdetection import backbone

_CHANNELS, _CLASSES = "${model.backbone.out_channels}", "${model.num_classes}"
_STRIDES, _LEVELS = [4, 8, 16, 32, 64], ["p2", "p3", "p4", "p5", "p6"]


def _make_pooler(size):
    scales = [1 / stride for stride in _STRIDES[:4]]
    return L(ROIPooler)(output_size=size, scales=scales, sampling_ratio=2, pooler_type="ROIAlignV2")


backbone.update(in_features=["res2", "res3", "res4", "res5"], p6_by_subsampling=True)

model = L(RCNN)(
    backbone=backbone,
    proposal_generator=L(RPN)(
        in_features=_LEVELS,
        head=L(StandardRPNHead)(in_channels=_CHANNELS, num_anchors=3),
        anchor_generator=L(DefaultAnchorGenerator)(
            sizes=[[8 * stride] for stride in _STRIDES], aspect_ratios=[0.5, 1.0, 2.0], strides=_STRIDES, offset=0.5
        ),
        anchor_matcher=L(Matcher)(thresholds=[0.3, 0.7], labels=[0, -1, 1], allow_low_quality_matches=True),
        box2box_transform=L(Box2BoxTransform)(weights=[1.0, 1.0, 1.0, 1.0]),
        batch_size_per_image=256,
        positive_fraction=0.5,
        anchor_boundary_thresh=0,
        smooth_l1_beta=1 / 9,
        pre_nms_topk=derivable([2000, 2000]),
        post_nms_topk=derivable([2000, 2000]),
        nms_thresh=0.7,
    ),
    roi_heads=L(AugFPNROIHeads)(
        num_classes=_CLASSES,
        channels=_CHANNELS,
        soft_selection=False,
        auxiliary=None,
        batch_size_per_image=512,
        positive_fraction=0.25,
        proposal_matcher=L(Matcher)(thresholds=[0.5], labels=[0, 1]),
        box_in_features=_LEVELS[:4],
        box_pooler=_make_pooler(7),
        box_head=L(FastRCNNConvFCHead)(
            input_shape=L(ShapeSpec)(channels=_CHANNELS, height=7, width=7), conv_dims=[], fc_dims=[1024, 1024]
        ),
        box_predictor=L(FastRCNNOutputLayers)(
            input_shape=L(ShapeSpec)(channels="${model.roi_heads.box_head.fc_dims.1}"),
            box2box_transform=L(Box2BoxTransform)(weights=[10.0, 10.0, 5.0, 5.0]),
            num_classes=_CLASSES,
            smooth_l1_beta=1.0,
            test_score_thresh=0.05,
        ),
    ),
    num_classes=derivable(80),
    **torchvision,
)


def add_masks(model, dataloader):
    dataloader.masks = True
    model.roi_heads.update(mask_in_features=_LEVELS[:4], mask_pooler=_make_pooler(14))
    model.roi_heads.mask_head = L(MaskRCNNConvUpsampleHead)(
        input_shape=L(ShapeSpec)(channels=_CHANNELS, height=14, width=14),
        num_classes=_CLASSES,
        conv_dims=[_CHANNELS] * 5,
    )


def use_augfpn_rcnn(model):
    model.backbone.residual_augmentation = True
    model.roi_heads.soft_selection = True
    model.roi_heads.auxiliary = L(ConsistentSupervision)(
        num_classes=_CLASSES, channels=_CHANNELS, masks="${dataloader.masks}"
    )
