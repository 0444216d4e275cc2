"""RoI pooling from one pyramid level per RoI, or from all levels."""

from collections.abc import Sequence

import torch
from detectron2.layers import ROIAlign
from detectron2.modeling.poolers import ROIPooler, convert_boxes_to_pooler_format
from detectron2.structures import Boxes
from torch import Tensor, nn

from align_det.modeling.necks.fpn import AdaptiveSpatialFusion
from align_det.ops.roi_align import roi_align


def pool_all_levels(
    levels: Sequence[Tensor], strides: Sequence[float], rois: Tensor, size: int, *, legacy_alignment: bool
) -> list[Tensor]:
    """Pool all R RoIs from each level, and return one (R, C, size, size) tensor per level.

    It runs in float32: RoIAlign requires boxes of the features' dtype, and bf16 would round them by whole pixels.

    Args:
        levels: (B, C, H, W) feature maps.
        strides: their strides.
        rois: (R, 5) image index, x1, y1, x2, y2.
        size: the pooler resolution.
        legacy_alignment: sample with a half-cell offset, as AugFPN's official code does.
    """
    pooled = []
    for level, stride in zip(levels, strides, strict=True):
        shifted = torch.cat([rois[:, :1], rois[:, 1:] + stride / 2], dim=1) if legacy_alignment else rois
        pooled.append(roi_align(level.float(), shifted, size, 1 / stride, samples=2))
    return pooled


def replace_roi_align(pooler: ROIPooler) -> None:
    """Replace the pooler's RoIAlign layers with `align_det.ops.roi_align`, where the two are equivalent."""
    for level, layer in enumerate(pooler.level_poolers):
        if isinstance(layer, ROIAlign) and layer.aligned and len(set(layer.output_size)) == 1:
            pooler.level_poolers[level] = _ROIAlign(layer.output_size, layer.spatial_scale, layer.sampling_ratio)


class SoftRoISelection(nn.Module):
    """AugFPN's soft RoI selection: pool each RoI from all levels, and combine the results by adaptive spatial fusion.

    It replaces Detectron2's `ROIPooler`, which selects one level by RoI size. The arguments are as in
    `pool_all_levels`, and `channels` is C.
    """

    def __init__(self, *, size: int, strides: Sequence[float], channels: int, legacy_alignment: bool = False) -> None:
        super().__init__()
        self.size, self.strides, self.legacy_alignment = size, tuple(strides), legacy_alignment
        self.fusion = AdaptiveSpatialFusion(len(strides), channels)

    def forward(self, levels: Sequence[Tensor], boxes: Sequence[Boxes]) -> Tensor:
        rois = convert_boxes_to_pooler_format(list(boxes))
        pooled = pool_all_levels(levels, self.strides, rois, self.size, legacy_alignment=self.legacy_alignment)
        return self.fusion(pooled)


class _ROIAlign(ROIAlign):
    def forward(self, maps: Tensor, rois: Tensor) -> Tensor:
        return roi_align(maps, rois, self.output_size[0], self.spatial_scale, self.sampling_ratio)
