"""The deformable encoder (Zhu et al., 2021)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from align_det.modeling.layers import flatten_levels
from align_det.modeling.transformer.layers import (
    DeformableAttention,
    FeedForward,
    SamplingFrame,
    TokenLayout,
    run_layer,
)


class DeformableEncoder(nn.Module):
    """Encode the pyramid levels into the (B, S, channels) memory with deformable self-attention.

    Args:
        channels: the embedding dimension, equal to the channels of the pyramid levels.
        num_layers: number of layers.
        hidden_size: hidden dimension of the feed-forward blocks.
        heads: number of attention heads.
        levels: number of pyramid levels.
        points: number of sampling points per head and level.
        activation_checkpointing: save memory by recomputing each layer in the backward pass.
    """

    def __init__(
        self,
        *,
        channels: int = 256,
        num_layers: int = 6,
        hidden_size: int = 2048,
        heads: int = 8,
        levels: int = 4,
        points: int = 4,
        activation_checkpointing: bool = False,
    ) -> None:
        super().__init__()
        self.levels, self.points = levels, points
        self.activation_checkpointing = activation_checkpointing
        self.level_codes = nn.Parameter(torch.randn(levels, channels))
        self.layers = nn.ModuleList(
            EncoderLayer(DeformableAttention(channels, heads, levels, points), FeedForward(channels, hidden_size))
            for _ in range(num_layers)
        )

    def forward(self, maps: Sequence[Tensor], layout: TokenLayout) -> Tensor:
        tokens = flatten_levels(maps, maps[0].shape[1])
        levels = zip(self.level_codes, layout.shapes, strict=True)
        level_embedding = torch.cat([embedding.expand(rows * columns, -1) for embedding, (rows, columns) in levels])
        position = layout.position_embedding + level_embedding
        frame = layout.get_sampling_frame(layout.centers, self.points)
        for layer in self.layers:
            tokens = run_layer(
                layer, tokens, position, layout, frame, activation_checkpointing=self.activation_checkpointing
            )
        return tokens


class EncoderLayer(nn.Module):
    """Deformable self-attention among the tokens, and a feed-forward block."""

    def __init__(self, attention: DeformableAttention, feed_forward: FeedForward) -> None:
        super().__init__()
        self.attention, self.feed_forward = attention, feed_forward

    def forward(self, tokens: Tensor, position: Tensor, layout: TokenLayout, frame: SamplingFrame) -> Tensor:
        return self.feed_forward(self.attention(tokens, position, tokens, layout, frame))
