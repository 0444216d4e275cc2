"""Token geometry and transformer blocks. Each block is post-norm: LayerNorm(x + block(x)).

Shapes: B images, Q queries, L levels, and S tokens, which are the pyramid's cells in level, row, column order.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from align_det.errors import UserError
from align_det.modeling.layers import PRIOR_LOGIT, init_xavier
from align_det.ops.deformable import deformable_attention
from align_det.ops.host import can_sync
from align_det.ops.tracing import get_image_shapes

Size = tuple[int, int]  # height, width

_CPU_CHUNK_ROWS = 2048


class SamplingFrame(NamedTuple):
    """Deformable attention samples at origin + offset * unit. Both are (B, Q, 1, L * points * 2), in cells."""

    origin: Tensor
    unit: Tensor | None  # None means one cell


@dataclass(frozen=True)
class TokenLayout:
    """Token geometry, which depends only on the image sizes and the padded size. See `build_token_layout`."""

    shapes: tuple[Size, ...]  # per level, including batch padding
    extents: Tensor  # (B, L, 2): number of unpadded columns and rows per level
    centers: Tensor  # (B, S, 2): x and y, normalized by the image size; above 1 in the padding
    levels: Tensor  # (S,)
    padding: Tensor | None  # (B, S, 1); None if the batch is known to be unpadded
    position_embedding: Tensor  # (B, S, channels)

    def get_sampling_frame(self, references: Tensor, points: int) -> SamplingFrame:
        """Return the frame of (B, Q, 2) points, with offsets in cells, or of (B, Q, 4) boxes, scaled by box size."""

        def to_level_cells(normalized: Tensor) -> Tensor:
            cells = normalized.unsqueeze(2) * self.extents.unsqueeze(1)
            return cells.unsqueeze(3).expand(-1, -1, -1, points, -1).flatten(2).unsqueeze(2)

        unit = to_level_cells(references[..., 2:] / (2 * points)) if references.shape[-1] == 4 else None
        return SamplingFrame(origin=to_level_cells(references[..., :2]) - 0.5, unit=unit)

    def compute_anchor_logits(self) -> Tensor:
        """Return the (B, S, 4) inverse sigmoid of each token's anchor. It is inf in the padding and at the border."""
        sides = (0.05 * 2.0**self.levels).view(1, -1, 1).expand_as(self.centers)
        anchors = torch.cat([self.centers, sides], dim=-1)
        valid = ((anchors > 0.01) & (anchors < 0.99)).all(-1, keepdim=True)
        return (anchors / (1 - anchors)).log().where(valid, torch.inf)


def build_token_layout(maps: Sequence[Tensor], image_sizes: Tensor, padded_size: Size) -> TokenLayout:
    """Compute the token geometry of a batch.

    Args:
        maps: (B, channels, H, W) pyramid levels.
        image_sizes: (B, 2) unpadded width and height of each image.
        padded_size: height and width of the padded batch.
    """
    shapes = tuple((level.shape[-2], level.shape[-1]) for level in maps)
    channels, device, sizes = int(maps[0].shape[1]), image_sizes.device, image_sizes.flip(1)
    extents, cells, levels = [], [], []
    for level, shape in enumerate(shapes):
        rows, columns = (torch.arange(count, dtype=torch.float32, device=device) for count in shape)
        # A cell is valid if nearest-neighbor downsampling of the padding mask reads an image pixel for it.
        valid_rows = rows * (padded_size[0] / shape[0]) < sizes[:, 0, None]
        valid_columns = columns * (padded_size[1] / shape[1]) < sizes[:, 1, None]
        extents.append(torch.stack([valid_columns.sum(1), valid_rows.sum(1)], dim=-1).float())
        cells.append(torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=-1).flatten(0, 1) + 0.5)
        levels.append(torch.full_like(cells[-1][:, 0], level, dtype=torch.int64))

    extent, cell, token_levels = torch.stack(extents, dim=1), torch.cat(cells), torch.cat(levels)
    token_extent = extent[:, token_levels]
    is_padded = not can_sync(sizes) or any(size != padded_size for size in get_image_shapes(image_sizes))
    return TokenLayout(
        shapes,
        extent,
        centers=cell / token_extent,
        levels=token_levels,
        padding=(cell > token_extent).any(-1, keepdim=True) if is_padded else None,
        position_embedding=compute_sine_embedding((cell / (token_extent + 1e-6)).flip(-1), channels // 2),
    )


def compute_sine_embedding(values: Tensor, width: int) -> Tensor:
    """Embed (..., n) values in [0, 1] as (..., n * width) sines and cosines of decreasing frequency."""
    periods = 10000 ** (torch.arange(0, width, 2, device=values.device) / width)
    angles = (2 * math.pi * values).unsqueeze(-1) / periods
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-3)


class DeformableAttention(nn.Module):
    """Multi-scale deformable attention (Zhu et al., 2021): each head samples `points` values on each of `levels`."""

    def __init__(self, channels: int, heads: int, levels: int, points: int) -> None:
        super().__init__()
        if channels % (4 * heads):
            raise UserError(
                f"The transformer's channels={channels} must be a multiple of 4 * heads, with heads={heads}."
            )
        self.heads, self.levels, self.points = heads, levels, points
        self.sampling_offsets = nn.Linear(channels, heads * levels * points * 2)
        self.sampling_weights = nn.Linear(channels, heads * levels * points)
        self.value = init_xavier(nn.Linear(channels, channels))
        self.output = init_xavier(nn.Linear(channels, channels))
        self.norm = nn.LayerNorm(channels)

        # Initialize each head to a distinct direction, with equally weighted points one unit apart.
        angles = torch.arange(heads) * (2 * math.pi / heads)
        directions = F.normalize(torch.stack([angles.cos(), angles.sin()], dim=-1), p=math.inf)
        offsets = directions.view(heads, 1, 1, 2) * torch.arange(1, points + 1).view(points, 1)
        self.sampling_offsets.bias = nn.Parameter(offsets.expand(-1, levels, -1, -1).flatten())
        for parameter in (self.sampling_offsets.weight, *self.sampling_weights.parameters()):
            nn.init.zeros_(parameter)

    def get_offset_layer(self) -> nn.Module:
        """Return the layer whose learning rate `offsets_lr_factor` scales."""
        return self.sampling_offsets

    def forward(
        self, content: Tensor, position: Tensor, memory: Tensor, layout: TokenLayout, frame: SamplingFrame
    ) -> Tensor:
        value = self.value(memory)
        if layout.padding is not None:
            value = value.masked_fill(layout.padding, 0)
        query = content + position
        offsets = self.sampling_offsets(query).unflatten(-1, (self.heads, -1)).float()
        positions = frame.origin + offsets if frame.unit is None else frame.origin.addcmul(offsets, frame.unit)
        weights = self.sampling_weights(query).unflatten(-1, (self.heads, -1)).softmax(-1, dtype=torch.float32)
        sampled = deformable_attention(
            value.unflatten(-1, (self.heads, -1)),
            layout.shapes,
            positions.unflatten(-1, (self.levels, self.points, 2)),
            weights.unflatten(-1, (self.levels, self.points)),
        )
        return self.norm(content + self.output(sampled))


class GroupAttention(nn.Module):
    """Self-attention within query groups, as one fused call per group, without a mask or a stored attention matrix.

    It equals the official attention over all queries with a mask between the groups.
    """

    def __init__(self, channels: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.projection = init_xavier(nn.Linear(channels, 3 * channels))
        self.output = init_xavier(nn.Linear(channels, channels))
        self.norm = nn.LayerNorm(channels)

    def forward(
        self, content: Tensor, position: Tensor, groups: Sequence[slice], attention_mask: Tensor | None
    ) -> Tensor:
        """Attend within `groups`. Queries after the last group attend to all queries through `attention_mask`."""
        weight, bias = self.projection.weight, self.projection.bias
        split = 2 * content.shape[-1]  # the position enters the queries and the keys, but not the values
        query, key = F.linear(content + position, weight[:split], bias[:split]).chunk(2, dim=-1)
        value = F.linear(content, weight[split:], bias[split:])
        query, key, value = (x.unflatten(-1, (self.heads, -1)).transpose(1, 2) for x in (query, key, value))
        results = [F.scaled_dot_product_attention(*(x[:, :, group] for x in (query, key, value))) for group in groups]
        if attention_mask is not None:
            results.append(F.scaled_dot_product_attention(query[:, :, groups[-1].stop :], key, value, attention_mask))
        attended = torch.cat([result.transpose(1, 2) for result in results], dim=1).flatten(2)
        return self.norm(content + self.output(attended))


class FeedForward(nn.Module):
    """Two linear layers around a ReLU, from `channels` to `hidden_size` and back."""

    def __init__(self, channels: int, hidden_size: int) -> None:
        super().__init__()
        self.expand = build_glorot_linear(channels, hidden_size)
        self.reduce = build_glorot_linear(hidden_size, channels)
        self.norm = nn.LayerNorm(channels)

    def forward(self, content: Tensor) -> Tensor:
        # On a 3-D input a Linear returns a view, and autograd would copy that for the in-place ReLU.
        rows = content.flatten(0, 1)
        # On a CPU, chunking avoids a large allocation per call, whose page faults cost more than the ReLU.
        chunks = rows.split(_CPU_CHUNK_ROWS) if rows.is_cpu and not torch.jit.is_tracing() else [rows]
        residual = torch.cat([self.reduce(F.relu_(self.expand(chunk))) for chunk in chunks])
        return self.norm(content + residual.view_as(content))


class QueryHead(nn.Module):
    """Predict class logits and box deltas. The output layers run in float32, because queries are sorted by score."""

    def __init__(self, channels: int, num_classes: int) -> None:
        super().__init__()
        self.class_output = nn.Linear(channels, num_classes)
        self.box_layers = nn.ModuleList(nn.Linear(channels, width) for width in (channels, channels, 4))
        nn.init.constant_(self.class_output.bias, PRIOR_LOGIT)
        for parameter in self.box_layers[-1].parameters():
            nn.init.zeros_(parameter)

    def predict_logits(self, content: Tensor, classes: slice = slice(None)) -> Tensor:
        return _apply_linear_fp32(content, self.class_output.weight[classes], self.class_output.bias[classes])

    def predict_deltas(self, content: Tensor) -> Tensor:
        first, second, last = self.box_layers
        hidden = F.relu(second(F.relu(first(content))))
        return _apply_linear_fp32(hidden, *last.parameters())


def build_glorot_linear(in_features: int, out_features: int) -> nn.Linear:
    """Build a linear layer with Xavier-uniform weights and PyTorch's default bias, as in the official code."""
    layer = nn.Linear(in_features, out_features)
    nn.init.xavier_uniform_(layer.weight)
    return layer


def run_layer(layer: Callable[..., Tensor], *inputs: Any, activation_checkpointing: bool) -> Tensor:
    """Call `layer`, with activation checkpointing if it is requested and gradients are enabled."""
    if activation_checkpointing and torch.is_grad_enabled():
        return checkpoint(layer, *inputs, use_reentrant=False)
    return layer(*inputs)


def _apply_linear_fp32(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        return F.linear(x.float(), weight, bias)
