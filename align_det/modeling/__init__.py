"""Backbones, necks, heads and detectors. Importing this package registers them with Detectron2."""

from align_det.modeling.backbones import SwinTransformer, TimmBackbone, ViTBackbone, build_resnet
from align_det.modeling.heads import (
    DENSE_HEAD_REGISTRY,
    Anchors,
    DeltaCoder,
    DenseHead,
    DistanceCoder,
    FAM3DHead,
    TaskAlignedHead,
    TowerHead,
)
from align_det.modeling.meta_arch.base import DetectionModel
from align_det.modeling.meta_arch.dense_detector import DenseDetector
from align_det.modeling.meta_arch.rank_detr import RankDETR, TopKSelector
from align_det.modeling.meta_arch.rcnn import RCNN
from align_det.modeling.necks import ChannelMapper, FeaturePyramid
from align_det.modeling.papers import FAM3D, OTAFCOS, TOOD, AugFPNRetinaNet
from align_det.modeling.postprocess import PostProcessor
from align_det.modeling.roi import AugFPNROIHeads, ConsistentSupervision, ProposalSampler
from align_det.modeling.semi_supervised import ConsistentTeacher, Distillation, FixedThreshold, MixtureThresholds
from align_det.modeling.transformer import DeformableEncoder, Denoiser, Proposer, RankDecoder

__all__ = [
    "DENSE_HEAD_REGISTRY",
    "FAM3D",
    "OTAFCOS",
    "RCNN",
    "TOOD",
    "Anchors",
    "AugFPNROIHeads",
    "AugFPNRetinaNet",
    "ChannelMapper",
    "ConsistentSupervision",
    "ConsistentTeacher",
    "DeformableEncoder",
    "DeltaCoder",
    "Denoiser",
    "DenseDetector",
    "DenseHead",
    "DetectionModel",
    "DistanceCoder",
    "Distillation",
    "FAM3DHead",
    "FeaturePyramid",
    "FixedThreshold",
    "MixtureThresholds",
    "PostProcessor",
    "ProposalSampler",
    "Proposer",
    "RankDETR",
    "RankDecoder",
    "SwinTransformer",
    "TaskAlignedHead",
    "TimmBackbone",
    "TopKSelector",
    "TowerHead",
    "ViTBackbone",
    "build_resnet",
]
