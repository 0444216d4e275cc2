"""Backbones, which map images to multi-scale feature maps."""

from align_det.modeling.backbones.resnet import build_resnet
from align_det.modeling.backbones.swin import SwinTransformer
from align_det.modeling.backbones.timm_backbone import TimmBackbone
from align_det.modeling.backbones.vit import ViTBackbone

__all__ = ["SwinTransformer", "TimmBackbone", "ViTBackbone", "build_resnet"]
