"""TOOD's task-aligned head, the T-Head (Feng et al., 2021, section 3.1).

Shapes: B images, C channels, K classes, N locations, and H x W cells on one level.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from align_det.errors import UserError
from align_det.modeling.heads.base import (
    DENSE_HEAD_REGISTRY,
    Anchors,
    DeltaCoder,
    DenseHead,
    DistanceCoder,
    build_conv_block,
    build_output_conv,
)
from align_det.modeling.layers import PRIOR_LOGIT, GroupNorm, flatten_levels, init_normal, unflatten_levels
from align_det.ops.alignment import geometric_mean_logit, sample_channels
from align_det.ops.boxes import get_box_sizes
from align_det.structures import DensePredictions, Grid

_OFFSET_GROUPS = 4  # per deformable convolution


class LevelOutputs(NamedTuple):
    """The head's predictions on one level, before alignment."""

    class_logits: Tensor  # (B, K, H, W): logits of the paper's P
    score_logits: Tensor  # (B, 1, H, W): logits of M
    box_values: Tensor  # (B, 4, H, W): regression values of B
    offsets: Tensor  # (B, 8, H, W): O


@DENSE_HEAD_REGISTRY.register()
class TaskAlignedHead(DenseHead):
    """Predict both tasks from one stack of task-interactive features, and align them with two learned maps.

    The probability map M rescales the class scores, and the offset map O shifts where each box side is sampled.

    Args:
        num_classes: number of foreground classes.
        channels: channels of the pyramid levels and of the stack.
        anchors: the anchor generator, with one anchor per cell.
        anchor_based: regress anchor deltas instead of distances from the point.
        num_convs: depth of the stack.
        norm_groups: number of GroupNorm groups.
        deformable_convs: number of leading convolutions in the stack that are deformable.
        score_map_bias: M's initial logit. The official code initializes M to 0.01, like the class scores. On a short
            schedule, classification can converge much faster with 0.0.
    """

    refines_boxes = True

    def __init__(
        self,
        *,
        num_classes: int,
        channels: int = 256,
        anchors: Anchors = Anchors(),
        anchor_based: bool = False,
        num_convs: int = 6,
        norm_groups: int = 32,
        deformable_convs: int = 0,
        score_map_bias: float = PRIOR_LOGIT,
    ) -> None:
        super().__init__(anchors=anchors, box_coder=DeltaCoder() if anchor_based else DistanceCoder("exp"))
        if anchors.per_cell != 1:
            raise UserError("The T-Head requires 1 anchor per cell. Give model.head.anchors one size and one ratio.")
        self.num_classes, self.anchor_based = num_classes, anchor_based
        self.stack = nn.ModuleList()
        for index in range(num_convs):
            groups = _OFFSET_GROUPS if index < deformable_convs else 0
            self.stack.append(build_conv_block(channels, norm_groups=norm_groups, bias=False, offset_groups=groups))
        self.class_task = TaskDecomposition(channels, num_convs, norm_groups)
        self.box_task = TaskDecomposition(channels, num_convs, norm_groups)
        self.class_output = build_output_conv(channels, num_classes, bias=PRIOR_LOGIT)
        self.box_output = build_output_conv(channels, 4)
        self.score_map_reduction = init_normal(nn.Linear(num_convs * channels, channels // 4))
        self.score_map_output = build_output_conv(channels // 4, 1, bias=score_map_bias)
        self.offset_map_reduction = init_normal(nn.Linear(num_convs * channels, channels // 4), std=0.001)
        self.offset_map_output = build_output_conv(channels // 4, 8, std=0.001)

    def forward(self, features: Sequence[Tensor], grid: Grid) -> DensePredictions:
        levels = [self.predict_level(level) for level in features]

        # P_align = sqrt(P * M) (eq. 5)
        class_logits = flatten_levels([level.class_logits for level in levels], self.num_classes)  # (B, N, K)
        score_logits = flatten_levels([level.score_logits for level in levels], 1)
        aligned_logits = geometric_mean_logit(class_logits, score_logits)

        # B_align (eq. 6)
        box_values = flatten_levels([level.box_values for level in levels], 4)
        boxes = self.box_coder.decode(box_values, self.location_scales(grid), grid)  # (B, N, 4)
        aligned_boxes = self.align_boxes(boxes, [level.offsets for level in levels])
        return DensePredictions(grid, aligned_logits, aligned_boxes)

    def predict_level(self, x: Tensor) -> LevelOutputs:
        """Run the two task-aligned predictors (TAP) on one (B, C, H, W) level."""
        layers = self.extract_interactive_features(x)
        class_features, box_features, score_features, offset_features = self.reduce_features(layers, x.shape[2:])
        return LevelOutputs(
            class_logits=self.class_output(self.class_task(class_features)),  # eq. 4
            score_logits=self.score_map_output(_apply_bias_relu(score_features, self.score_map_reduction)),  # eq. 7
            box_values=self.box_output(self.box_task(box_features)),  # eq. 4
            offsets=self.offset_map_output(_apply_bias_relu(offset_features, self.offset_map_reduction)),  # eq. 8
        )

    def extract_interactive_features(self, x: Tensor) -> list[Tensor]:
        """Return the task-interactive features X_inter (eq. 1): each layer's output, as (B, H * W, C)."""
        layers = []
        for block in self.stack:
            x = block(x)
            layers.append(x.permute(0, 2, 3, 1).flatten(1, 2))
        return layers

    def reduce_features(self, layers: Sequence[Tensor], size: Sequence[int]) -> Sequence[Tensor]:
        """Apply the first convolutions of the class, box, M and O branches (eqs. 4, 7 and 8), without their biases.

        In the paper these are four 1x1 convolutions on the concatenated layers, and the two tasks first scale each
        layer by its attention (eq. 2). With the attention folded into the kernels, all four are one matrix product,
        which is accumulated per layer to avoid the concatenation.
        """
        pooled = torch.cat([layer.mean(1) for layer in layers], dim=-1)  # (B, layers * C)
        kernels = [
            self.class_task.compute_kernel(pooled),
            self.box_task.compute_kernel(pooled),
            self.score_map_reduction.weight.expand(len(pooled), -1, -1),
            self.offset_map_reduction.weight.expand(len(pooled), -1, -1),
        ]
        layer_kernels = torch.cat(kernels, dim=1).mT.chunk(len(layers), dim=1)  # (B, C, outputs) each
        reduced = layers[0] @ layer_kernels[0]
        for layer, kernel in zip(layers[1:], layer_kernels[1:], strict=True):
            reduced = reduced.baddbmm(layer, kernel)
        maps = reduced.unflatten(1, size).permute(0, 3, 1, 2)  # (B, outputs, H, W)
        return maps.split([kernel.shape[1] for kernel in kernels], dim=1)

    @staticmethod
    def align_boxes(boxes: Tensor, offsets: Sequence[Tensor]) -> Tensor:
        """Compute B_align(i, j, c) = B(i + O(i, j, 2c), j + O(i, j, 2c + 1), c) (eq. 6) for each box coordinate c.

        A box whose aligned width or height is negative keeps its unaligned coordinates, as in MMDetection.
        """
        levels = zip(unflatten_levels(boxes, offsets), offsets, strict=True)
        aligned = flatten_levels([sample_channels(level, shift.float()) for level, shift in levels], 4)
        is_inverted = (get_box_sizes(aligned) < 0).any(-1, keepdim=True)
        return torch.where(is_inverted, boxes, aligned)


class TaskDecomposition(nn.Module):
    """Compute task-specific features: layer attention, then a 1x1 reduction to `channels`, GroupNorm and ReLU.

    The head applies `compute_kernel`'s result together with the other branches', and passes the output to `forward`.
    """

    def __init__(self, channels: int, num_layers: int, norm_groups: int) -> None:
        super().__init__()
        self.attention = nn.Sequential(
            init_normal(nn.Linear(num_layers * channels, channels // 8), std=0.001),
            nn.ReLU(),
            init_normal(nn.Linear(channels // 8, num_layers), std=0.001),
            nn.Sigmoid(),
        )
        self.reduction = init_normal(nn.Linear(num_layers * channels, channels, bias=False))
        self.norm = GroupNorm(norm_groups, channels)

    def compute_kernel(self, pooled: Tensor) -> Tensor:
        """Return the (B, C, layers * C) reduction weights, with each image's layer attention folded in."""
        attention = self.attention(pooled)  # w (eq. 3): (B, layers)
        per_channel = attention.repeat_interleave(self.reduction.out_features, dim=1)
        return self.reduction.weight * per_channel.unsqueeze(1)

    def forward(self, reduced: Tensor) -> Tensor:
        return F.relu_(self.norm(reduced.contiguous(memory_format=torch.channels_last)))


def _apply_bias_relu(reduced: Tensor, reduction: nn.Linear) -> Tensor:
    return F.relu_(reduced + reduction.bias.to(reduced.dtype).view(-1, 1, 1))
