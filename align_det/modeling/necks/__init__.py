"""Necks, which map backbone stages to the feature levels of a head or a transformer."""

from align_det.modeling.necks.channel_mapper import ChannelMapper
from align_det.modeling.necks.fpn import FeaturePyramid

__all__ = ["ChannelMapper", "FeaturePyramid"]
