"""The base class of dense heads, with their anchor generator, box coders and convolution blocks.

A box coder decodes (B, N, 4) regression `values`. `scales` is the learned per-level scale of each location.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from detectron2.utils.registry import Registry
from torch import Tensor, nn

from align_det.errors import UserError, check_choice
from align_det.modeling.layers import ConvNorm, DeformableConvNorm, GroupNorm, init_normal
from align_det.modeling.roles import ClassRows
from align_det.ops.boxes import boxes_from_centers, boxes_from_distances, get_box_sizes
from align_det.ops.host import constant_of_shapes
from align_det.structures import Grid, HeadTraits

_MAX_LOG_SIZE = math.log(1000 / 16)
_MAX_LOG_DISTANCE = 20.0  # far beyond any image; keeps areas finite in float32

# Selected by MODEL.DENSE_HEAD.NAME in a yacs config, and built with the keywords num_classes, channels and anchors.
DENSE_HEAD_REGISTRY = Registry("DENSE_HEAD")


@dataclass(frozen=True)
class Anchors:
    """The anchor generator. Anchor-free heads have one too, for the assigners that match on anchors.

    Args:
        strides: strides of the pyramid levels, finest first.
        offset: offset of the anchor center within its cell, in strides: 0 is the corner, 0.5 the center.
        sizes: the square root of each anchor's area, in strides.
        aspect_ratios: height / width. A cell has one anchor per (size, ratio) pair.
        ratio_major: order a cell's anchors by ratio first, as in MMDetection. Detectron2 orders by size first.
    """

    strides: Sequence[int] = (8, 16, 32, 64, 128)
    offset: float = 0.0
    sizes: Sequence[float] = (8.0,)
    aspect_ratios: Sequence[float] = (1.0,)
    ratio_major: bool = False

    def __post_init__(self) -> None:
        for name in ("strides", "sizes", "aspect_ratios"):  # configs pass lists; the cache key must be hashable
            object.__setattr__(self, name, tuple(getattr(self, name)))

    @property
    def per_cell(self) -> int:
        return len(self.sizes) * len(self.aspect_ratios)

    def get_grid(self, features: Sequence[Tensor]) -> Grid:
        """Return the grid for these feature maps. It is cached, so do not modify it."""
        return _build_grid(self, tuple((level.shape[-1], level.shape[-2]) for level in features), features[0].device)


@dataclass(frozen=True)
class DistanceCoder:
    """Decode the distances from a point to the four box sides, in strides.

    Args:
        activation: "relu" for relu(scale * x), as in FCOS and OTA, or "exp" for scale * exp(x), as in TOOD.
    """

    activation: str = "relu"

    def __post_init__(self) -> None:
        check_choice("The box coder's activation", self.activation, ["relu", "exp"])

    def get_deltas(self, values: Tensor, scales: Tensor | float) -> None:
        """Return None, because distances are not anchor deltas."""
        return

    def decode(self, values: Tensor, scales: Tensor | float, grid: Grid) -> Tensor:
        if self.activation == "relu":
            distances = F.relu(scales * values)
        else:
            distances = scales * values.clamp(max=_MAX_LOG_DISTANCE).exp()
        return boxes_from_distances(grid.points, distances * grid.strides.unsqueeze(1))


@dataclass(frozen=True)
class DeltaCoder:
    """Decode R-CNN's weighted anchor deltas (dx, dy, dw, dh).

    Args:
        centre_weight: divisor of dx and dy, the center's shift in anchor widths and heights.
        size_weight: divisor of dw and dh, the logarithms of the size ratios.
    """

    centre_weight: float = 10.0
    size_weight: float = 5.0

    def get_deltas(self, values: Tensor, scales: Tensor | float) -> Tensor:
        """Return the (B, N, 4) unweighted anchor deltas."""
        return scales * torch.cat([values[..., :2] / self.centre_weight, values[..., 2:] / self.size_weight], dim=-1)

    def decode(self, values: Tensor, scales: Tensor | float, grid: Grid) -> Tensor:
        shift, log_ratio = self.get_deltas(values, scales).split(2, dim=-1)
        anchor_sizes = get_box_sizes(grid.anchors)
        size_ratio = log_ratio.clamp(-_MAX_LOG_SIZE, _MAX_LOG_SIZE).exp()
        return boxes_from_centers(grid.points + shift * anchor_sizes, size_ratio * anchor_sizes)


BoxCoder = DistanceCoder | DeltaCoder


class DenseHead(nn.Module):
    """Map a list of pyramid levels and their `Grid` to `DensePredictions`, with weights shared across levels.

    Args:
        anchors: the anchor generator. Its strides must equal the pyramid's.
        box_coder: decodes the four regression values into a box.
        learn_scales: learn a scale per level for the regression values.
    """

    refines_boxes = False  # True if boxes are refined after decoding, so that the deltas do not describe them
    class_layers: ClassVar = {"class_output": ClassRows(is_optional=True)}  # a subclass may use another name

    def __init__(self, *, anchors: Anchors, box_coder: BoxCoder, learn_scales: bool = True) -> None:
        super().__init__()
        if anchors.per_cell > 1 and not isinstance(box_coder, DeltaCoder):
            raise UserError(
                f"An anchor-free head requires 1 anchor per cell, got {anchors.per_cell}. "
                "Use one anchor per cell, or an anchor-based head."
            )
        self.anchors = anchors
        self.box_coder = box_coder
        self.scales = nn.ParameterList([torch.ones(()) for _ in anchors.strides] if learn_scales else [])

    @property
    def traits(self) -> HeadTraits:
        regresses_anchors = isinstance(self.box_coder, DeltaCoder)
        has_deltas = regresses_anchors and not self.refines_boxes
        return HeadTraits(len(self.anchors.strides), self.anchors.per_cell, regresses_anchors, has_deltas)

    def location_scales(self, grid: Grid) -> Tensor | float:
        """Return the learned scale of each location's level as (N, 1), or 1.0 without `learn_scales`."""
        if not self.scales:
            return 1.0
        return torch.cat([scale.expand(size, 1) for scale, size in zip(self.scales, grid.level_sizes, strict=True)])


def build_conv_block(channels: int, *, norm_groups: int | None, bias: bool, offset_groups: int = 0) -> nn.Module:
    """Build a 3x3 convolution with GroupNorm and ReLU. It is deformable if `offset_groups` > 0."""
    if norm_groups and channels % norm_groups:
        raise UserError(f"The head's channels={channels} must be a multiple of norm_groups={norm_groups}.")
    norm = GroupNorm(norm_groups, channels) if norm_groups else None
    options = {"kernel_size": 3, "padding": 1, "bias": bias, "norm": norm, "activation": F.relu_}
    if offset_groups:
        return init_normal(DeformableConvNorm(channels, channels, offset_groups=offset_groups, **options))
    return init_normal(ConvNorm(channels, channels, **options))


def build_output_conv(in_channels: int, out_channels: int, *, std: float = 0.01, bias: float = 0.0) -> nn.Conv2d:
    """Build a branch's final 3x3 convolution, with weights from N(0, std^2) and a constant bias."""
    return init_normal(ConvNorm(in_channels, out_channels, 3, padding=1), std, bias)


@constant_of_shapes
def _build_grid(anchors: Anchors, shapes: tuple[tuple[int, int], ...], device: torch.device) -> Grid:
    axes = (torch.meshgrid(torch.arange(columns), torch.arange(rows), indexing="xy") for columns, rows in shapes)
    level_cells = [torch.stack(pair, dim=-1).view(-1, 2) for pair in axes]
    level_sizes = tuple(level.shape[0] * anchors.per_cell for level in level_cells)
    levels = torch.cat([torch.full((size,), level) for level, size in enumerate(level_sizes)])
    level_strides = torch.tensor(anchors.strides, dtype=torch.float32)
    strides = level_strides[levels]  # (N,)
    cells = torch.cat(level_cells)  # each cell's column and row
    points = (cells.repeat(1, anchors.per_cell).view(-1, 2) + anchors.offset) * strides.unsqueeze(1)
    # (sizes, ratios, 2): each anchor's width and height, in strides
    anchor_sizes = torch.tensor([[(s / r**0.5, s * r**0.5) for r in anchors.aspect_ratios] for s in anchors.sizes])
    cell_sizes = (anchor_sizes.transpose(0, 1) if anchors.ratio_major else anchor_sizes).flatten(0, 1)
    sizes = cell_sizes.repeat(cells.shape[0], 1) * strides.unsqueeze(1)
    tensors = {
        "points": points,
        "strides": strides,
        "anchors": boxes_from_centers(points, sizes),
        "levels": levels,
        "level_starts": torch.tensor((0, *level_sizes[:-1])).cumsum(0),
        "level_shapes": torch.tensor(shapes),
        "level_strides": level_strides,
    }
    device_tensors = {name: tensor.to(device) for name, tensor in tensors.items()}
    return Grid(**device_tensors, level_sizes=level_sizes, anchors_per_cell=anchors.per_cell)
