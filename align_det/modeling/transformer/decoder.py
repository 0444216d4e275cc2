"""The decoder of H-DETR and DINO, with Rank-DETR's rank-adaptive head and query rank layer (Pu et al., 2023).

Shapes: B images, Q queries, S tokens, K classes.
"""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from align_det.errors import UserError, check_choice
from align_det.modeling.transformer.layers import (
    DeformableAttention,
    FeedForward,
    GroupAttention,
    QueryHead,
    SamplingFrame,
    TokenLayout,
    build_glorot_linear,
    run_layer,
)
from align_det.modeling.transformer.queries import BoxPositions, CarriedPositions, NoisedQueries
from align_det.ops import tracing as traceable
from align_det.ops.boxes import batched_gather


class RankDecoder(nn.Module):
    """Refine and classify the queries in each layer, and sort them by score between layers.

    Args:
        num_classes: number of foreground classes.
        form: "h_detr", or "dino", which recomputes positional queries from the boxes and normalizes the outputs.
        num_queries: number of one-to-one queries, which produce the detections.
        extra_queries: number of H-DETR's one-to-many queries, used in training only.
        rank_adaptive_head: enable the paper's RCH, a learned logit bias per rank.
        query_rank_layer: enable the paper's QRL, which fuses each sorted query with a learned rank embedding.
        mixed_selection: learn the content queries instead of computing them from the proposals.
        look_forward_twice: backpropagate a layer's box loss into the previous layer's box deltas too.
        channels, num_layers, hidden_size, heads, levels, points, activation_checkpointing: as in `DeformableEncoder`.
    """

    def __init__(
        self,
        *,
        num_classes: int,
        form: str = "h_detr",
        num_queries: int = 300,
        extra_queries: int = 1500,
        rank_adaptive_head: bool = True,
        query_rank_layer: bool = True,
        mixed_selection: bool = True,
        look_forward_twice: bool = True,
        channels: int = 256,
        num_layers: int = 6,
        hidden_size: int = 2048,
        heads: int = 8,
        levels: int = 4,
        points: int = 4,
        activation_checkpointing: bool = False,
    ) -> None:
        super().__init__()
        check_choice("The decoder's form", form, ["h_detr", "dino"])
        if form == "dino" and not mixed_selection:
            raise UserError('form="dino" requires mixed_selection=True. Enable it, or use form="h_detr".')
        if num_queries < 1 or num_layers < 1 or extra_queries < 0:
            raise UserError("The decoder requires num_queries >= 1, num_layers >= 1 and extra_queries >= 0.")
        self.form, self.num_queries, self.extra_queries = form, num_queries, extra_queries
        self.levels, self.points = levels, points
        self.look_forward_twice = look_forward_twice
        self.activation_checkpointing = activation_checkpointing
        num_slots = num_queries + extra_queries
        self.queries: Any = (
            BoxPositions(channels, num_slots)
            if form == "dino"
            else CarriedPositions(channels, num_slots, mixed_selection)
        )
        self.layers = nn.ModuleList(
            DecoderLayer(channels, hidden_size, heads, levels, points) for _ in range(num_layers)
        )
        self.norm = nn.LayerNorm(channels) if form == "dino" else None
        head = QueryHead(channels, num_classes)
        self.heads: Any = nn.ModuleList(deepcopy(head) for _ in range(num_layers))
        self.rank_layers, self.rank_biases = nn.ModuleList(), nn.ParameterList()
        if query_rank_layer:  # before each layer but the first
            self.rank_layers.extend(QueryRankLayer(channels, num_slots) for _ in range(num_layers - 1))
        if rank_adaptive_head:
            self.rank_biases.extend(torch.zeros(num_slots, num_classes) for _ in range(num_layers))

    @property
    def groups(self) -> list[slice]:
        """The index ranges of the one-to-one queries and, in training, of the one-to-many queries."""
        groups = [slice(0, self.num_queries)]
        if self.training and self.extra_queries:
            groups.append(slice(self.num_queries, self.num_queries + self.extra_queries))
        return groups

    def forward(
        self, memory: Tensor, layout: TokenLayout, boxes: Tensor, noised: NoisedQueries | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return (layers, B, Q, K) logits and (layers, B, Q, 4) boxes. In eval mode, only the last layer is returned.

        Args:
            memory: (B, S, channels) encoder output.
            layout: the geometry of its tokens.
            boxes: (B, queries, 4) proposals, by descending score.
            noised: DINO's denoising queries, which are appended to the others and never ranked.
        """
        groups, num_ranked, attention_mask = self.groups, boxes.shape[1], None
        content, fixed_position = self.queries.initialize_queries(boxes)
        if noised is not None:
            content = torch.cat([content, noised.content], dim=1)
            boxes = torch.cat([boxes, noised.boxes], dim=1)
            attention_mask = noised.get_attention_mask(num_ranked)

        all_logits, all_boxes = [], []
        for index, (layer, head) in enumerate(zip(self.layers, self.heads, strict=True)):
            is_last = index == len(self.layers) - 1

            # 1. The queries attend to each other, and to the memory around their boxes.
            reference = boxes.detach()
            position = self.queries.compute_position(fixed_position, reference, layout)
            frame = layout.get_sampling_frame(reference, self.points)
            inputs = content, position, groups, attention_mask, memory, layout, frame
            content = run_layer(layer, *inputs, activation_checkpointing=self.activation_checkpointing)

            # 2. Predict. With look_forward_twice, the box loss also reaches the previous layer's deltas.
            output = content if self.norm is None else self.norm(content)
            logits, deltas = head.predict_logits(output), None
            if self.training or is_last:
                deltas = head.predict_deltas(output)
                all_logits.append(self.add_rank_bias(logits, index, num_ranked))
                all_boxes.append(refine_boxes(boxes if self.look_forward_twice else reference, deltas))
            if is_last:
                break

            # 3. Iterative box refinement. DINO refines from the content before its LayerNorm.
            if deltas is None or self.norm is not None:
                deltas = head.predict_deltas(content)
            boxes = refine_boxes(reference, deltas)

            # 4. Query rank layer: sort the queries by their logits without the rank bias, and fuse rank embeddings.
            if self.rank_layers or self.rank_biases:
                order = compute_rank_order(logits, groups)
                content, boxes = batched_gather(content, order), batched_gather(boxes, order)
                fixed_position = None if fixed_position is None else batched_gather(fixed_position, order)
            if self.rank_layers:
                content = self.rank_layers[index](content, num_ranked)
        return torch.stack(all_logits), torch.stack(all_boxes)

    def add_rank_bias(self, logits: Tensor, layer: int, num_ranked: int) -> Tensor:
        """Apply the rank-adaptive classification head, RCH: p_i = sigmoid(t_i + s_i), with a learned bias s_i.

        A query's rank i is its index after sorting by the previous layer's scores.
        """
        if not self.rank_biases:
            return logits
        biases = self.rank_biases[layer][:num_ranked]  # (ranks, K)
        return logits + F.pad(biases, (0, 0, 0, logits.shape[1] - num_ranked))


class QueryRankLayer(nn.Module):
    """The query rank layer, QRL: fuse each sorted query q with a learned embedding C of its rank.

    It computes Linear(concat(q, Linear(C))). The outer weight is split in two, because its product with the rank
    embeddings is the same for every image.
    """

    def __init__(self, channels: int, num_ranks: int) -> None:
        super().__init__()
        self.codes = nn.Parameter(nn.init.xavier_uniform_(torch.empty(num_ranks, channels)))
        self.code_projection = build_glorot_linear(channels, channels)
        self.fusion = build_glorot_linear(2 * channels, channels)

    def forward(self, content: Tensor, num_ranked: int) -> Tensor:
        content_weight, rank_weight = self.fusion.weight.chunk(2, dim=1)
        rank_term = F.linear(self.code_projection(self.codes[:num_ranked]), rank_weight, self.fusion.bias)
        fused = F.linear(content[:, :num_ranked], content_weight).float() + rank_term
        return torch.cat([fused, content[:, num_ranked:]], dim=1)


class DecoderLayer(nn.Module):
    """Self-attention within each group of queries, deformable attention to the memory, and a feed-forward block."""

    def __init__(self, channels: int, hidden_size: int, heads: int, levels: int, points: int) -> None:
        super().__init__()
        self.self_attention = GroupAttention(channels, heads)
        self.attention = DeformableAttention(channels, heads, levels, points)
        self.feed_forward = FeedForward(channels, hidden_size)

    def forward(
        self,
        content: Tensor,
        position: Tensor,
        groups: Sequence[slice],
        attention_mask: Tensor | None,
        memory: Tensor,
        layout: TokenLayout,
        frame: SamplingFrame,
    ) -> Tensor:
        content = self.self_attention(content, position, groups, attention_mask)
        content = self.attention(content, position, memory, layout, frame)
        return self.feed_forward(content)


@torch.no_grad()
def compute_rank_order(logits: Tensor, groups: Sequence[slice]) -> Tensor:
    """Return the (B, Q) permutation that sorts each group of queries by descending maximum class logit.

    The sort is stable, and queries after the last group keep their indices.
    """
    keys = logits.amax(-1)
    unranked = torch.arange(groups[-1].stop, keys.shape[1], device=keys.device).expand(len(keys), -1)
    ranked = [traceable.argsort_descending(keys[:, group]) + group.start for group in groups]
    return torch.cat([*ranked, unranked], dim=1)


def refine_boxes(boxes: Tensor, deltas: Tensor) -> Tensor:
    """Apply Deformable DETR's box refinement, sigmoid(inverse_sigmoid(boxes) + deltas)."""
    return (inverse_sigmoid(boxes) + deltas).sigmoid()


def inverse_sigmoid(x: Tensor, eps: float = 1e-3) -> Tensor:
    """Compute ln(x / (1 - x)), clamping x and 1 - x to `eps` as the official code does. `torch.logit` clamps only x."""
    return (x.clamp(min=eps) / (1 - x).clamp(min=eps)).log()
