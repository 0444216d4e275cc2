"""Consistent-Teacher's head, with its 3-D feature alignment module, FAM-3D (Wang et al., 2023).

Shapes: B images, C channels, and H x W cells on one level.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from align_det.errors import UserError
from align_det.modeling.heads.base import DENSE_HEAD_REGISTRY, BoxCoder, DeltaCoder, build_output_conv
from align_det.modeling.heads.tower import TowerHead
from align_det.modeling.layers import flatten_levels, init_normal, unflatten_levels
from align_det.ops.alignment import sample_channels
from align_det.structures import DensePredictions, Grid


@DENSE_HEAD_REGISTRY.register()
class FAM3DHead(TowerHead):
    """A `TowerHead` that resamples each box coordinate at a learned 3-D offset: across levels, then spatially.

    The location that classifies an object best can thus output the box of the one that localizes it best. As in the
    official code, the decoded coordinates are resampled; the paper describes resampling the features.

    Args:
        box_coder, conv_bias, kwargs: as in `TowerHead`, with one anchor per cell and no quality branch.
    """

    refines_boxes = True

    def __init__(self, *, box_coder: BoxCoder = DeltaCoder(), conv_bias: bool = False, **kwargs: Any) -> None:
        if kwargs.pop("quality_branch", False):
            raise UserError("The FAM-3D head has no quality branch. Set model.head.quality_branch=False.")
        super().__init__(box_coder=box_coder, conv_bias=conv_bias, quality_branch=False, **kwargs)
        if self.anchors.per_cell != 1:
            raise UserError("FAM3DHead requires 1 anchor per cell. Give model.head.anchors one size and one ratio.")
        channels = self.box_output.in_channels
        self.summary = init_normal(nn.Conv2d(2 * len(self.box_tower) * channels, channels // 4, 1), std=0.001)
        self.level_offset = build_output_conv(3 * (channels // 4), 4, std=0.001)
        self.spatial_offset = build_output_conv(3 * (channels // 4), 8, std=0.001)

    def forward(self, features: Sequence[Tensor], grid: Grid) -> DensePredictions:
        class_maps, box_maps, offset_features = zip(*map(self.predict_level, features), strict=True)
        boxes = self.box_coder.decode(flatten_levels(box_maps, 4), self.location_scales(grid), grid)
        corners = unflatten_levels(boxes, features)  # (B, 4, H, W) each, in pixels
        aligned = [self.align_boxes(corners, offset_features, level) for level in range(len(corners))]
        return DensePredictions(grid, flatten_levels(class_maps, self.num_classes), flatten_levels(aligned, 4))

    def predict_level(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the class logits, the regression values, and the (B, C / 4, H, W) input of the offset branches."""
        class_layers = _collect_layer_outputs(self.class_tower, x)
        box_layers = _collect_layer_outputs(self.box_tower, x)
        offset_features = self.reduce_tower_features([*class_layers, *box_layers])
        return self.class_output(class_layers[-1]), self.box_output(box_layers[-1]), offset_features

    def reduce_tower_features(self, layers: Sequence[Tensor]) -> Tensor:
        """Apply a 1x1 convolution and ReLU to the concatenated layers, as a sum that avoids the concatenation."""
        kernels = self.summary.weight.chunk(len(layers), dim=1)
        total = F.conv2d(layers[0], kernels[0], self.summary.bias)
        for layer, kernel in zip(layers[1:], kernels[1:], strict=True):
            total = total + F.conv2d(layer, kernel)
        return F.relu(total)

    def align_boxes(self, corners: Sequence[Tensor], offset_features: Sequence[Tensor], level: int) -> Tensor:
        """Resample one level's (B, 4, H, W) boxes, each coordinate at a separate offset (dz, dy, dx)."""
        finer, coarser = max(level - 1, 0), min(level + 1, len(corners) - 1)  # at either end, the level itself

        def resize_neighbors(maps: Sequence[Tensor]) -> list[Tensor]:
            size = maps[level].shape[2:]
            return [
                maps[level] if other == level else F.interpolate(maps[other], size, mode="bilinear")
                for other in (finer, level, coarser)
            ]

        context = torch.cat(resize_neighbors(offset_features), dim=1)

        # 1. Across levels: interpolate toward the coarser level where dz > 0, and the finer one where dz < 0.
        dz = self.level_offset(context).float().clamp(finer - level, coarser - level)  # (B, 4, H, W)
        from_finer, current, from_coarser = resize_neighbors(corners)
        blended = (1 - dz.abs()) * current + F.relu(dz) * from_coarser + F.relu(-dz) * from_finer

        # 2. Within the level: sample bilinearly at (y + dy, x + dx).
        return sample_channels(blended, self.spatial_offset(context).float())


def _collect_layer_outputs(tower: nn.Sequential, x: Tensor) -> list[Tensor]:
    layers = []
    for block in tower:
        x = block(x)
        layers.append(x)
    return layers
