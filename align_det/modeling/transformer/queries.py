"""Decoder queries: two-stage proposals, content and positional queries, and DINO's denoising (Zhang et al., 2023)."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from align_det.modeling.transformer.layers import QueryHead, TokenLayout, build_glorot_linear, compute_sine_embedding
from align_det.ops import tracing as traceable
from align_det.ops.boxes import batched_gather, cxcywh_to_xyxy, get_box_sizes, xyxy_to_cxcywh
from align_det.ops.host import get_buffer_size
from align_det.structures import FixedMatches, Targets


class CarriedPositions(nn.Module):
    """H-DETR's queries: the positional query is computed once from the proposal, and is fixed across layers.

    With `mixed_selection`, the `num_slots` content queries are learned instead of computed from the proposals.
    """

    def __init__(self, channels: int, num_slots: int, mixed_selection: bool) -> None:
        super().__init__()
        self.projection = build_glorot_linear(2 * channels, 2 * channels)
        self.norm = nn.LayerNorm(2 * channels)
        self.content = nn.Parameter(torch.randn(num_slots, channels)) if mixed_selection else None

    def initialize_queries(self, proposals: Tensor) -> tuple[Tensor, Tensor]:
        """Return the content and positional queries for (B, Q, 4) proposals."""
        embedding = compute_sine_embedding(proposals, self.projection.in_features // 4)
        position, content = self.norm(self.projection(embedding)).float().chunk(2, dim=-1)
        if self.content is not None:
            content = self.content[: content.shape[1]].expand_as(content)
        return content, position

    def compute_position(self, fixed_position: Tensor, boxes: Tensor, layout: TokenLayout) -> Tensor:
        return fixed_position


class BoxPositions(nn.Module):
    """DINO's queries: `num_slots` learned content queries, and positional queries from each layer's reference boxes."""

    def __init__(self, channels: int, num_slots: int) -> None:
        super().__init__()
        self.projection = nn.Sequential(
            build_glorot_linear(2 * channels, channels), nn.ReLU(), build_glorot_linear(channels, channels)
        )
        self.content = nn.Parameter(nn.init.xavier_uniform_(torch.empty(num_slots, channels)))

    def initialize_queries(self, proposals: Tensor) -> tuple[Tensor, None]:
        return self.content[: proposals.shape[1]].expand(len(proposals), -1, -1), None

    def compute_position(self, fixed_position: None, boxes: Tensor, layout: TokenLayout) -> Tensor:
        rows, columns = layout.shapes[0]
        x, y, width, height = boxes.unbind(-1)
        x_ratio, y_ratio = layout.extents[:, :1, 0] / columns, layout.extents[:, :1, 1] / rows
        scaled_boxes = torch.stack([y * y_ratio, x * x_ratio, width * x_ratio, height * y_ratio], dim=-1)
        return self.projection(compute_sine_embedding(scaled_boxes, self.content.shape[1] // 2))


class Proposer(nn.Module):
    """Score every token, and regress proposals from the anchors of the top-scoring ones. The sort is stable.

    Args:
        num_classes: number of foreground classes.
        channels: channels of the memory.
        class_agnostic: train and rank all tokens by objectness (class 0), as in H-DETR. If False, rank tokens by
            their maximum class logit and train only the selected ones, as in DINO.
    """

    def __init__(self, *, num_classes: int, channels: int = 256, class_agnostic: bool = True) -> None:
        super().__init__()
        self.class_agnostic = class_agnostic
        self.projection = build_glorot_linear(channels, channels)
        self.norm = nn.LayerNorm(channels)
        self.head = QueryHead(channels, num_classes)

    def forward(self, memory: Tensor, layout: TokenLayout, num_proposals: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the detached top proposals by descending score, and the logits and boxes for the encoder loss."""
        anchors = layout.compute_anchor_logits()
        has_no_anchor = anchors[..., :1].isinf()
        tokens = self.norm(self.projection(memory.masked_fill(has_no_anchor, 0)))
        with torch.no_grad():
            scores = self.head.predict_logits(tokens, slice(1 if self.class_agnostic else None)).amax(-1)
            order = traceable.argsort_descending(scores, num_proposals)
            # With fewer tokens than proposals, tokens repeat. The repeats get different content queries.
            selected = order[:, torch.arange(num_proposals, device=scores.device) % scores.shape[1]]

        trains_all_tokens = self.training and self.class_agnostic
        if not trains_all_tokens:
            tokens, anchors = batched_gather(tokens, selected), batched_gather(anchors, selected)
        boxes = (self.head.predict_deltas(tokens) + anchors).sigmoid()
        proposals = batched_gather(boxes, selected) if trains_all_tokens else boxes
        return proposals.detach(), self.head.predict_logits(tokens), boxes


@dataclass(frozen=True)
class NoisedQueries:
    """Denoising groups of G positive and then G negative slots, where G is the batch's maximum ground-truth count.

    On an accelerator, reading G would need a sync, so the slots are sized for any G and the trailing ones are unused.
    """

    content: Tensor  # (B, slots, channels)
    boxes: Tensor  # (B, slots, 4)
    same_group: Tensor  # (slots, slots)
    matches: FixedMatches  # each group's positive slot for each ground-truth box

    def get_attention_mask(self, num_matching: int) -> Tensor:
        """Return a mask that lets each slot attend to the `num_matching` leading queries and to its own group."""
        return torch.cat([self.same_group.new_ones(len(self.same_group), num_matching), self.same_group], dim=1)


class Denoiser(nn.Module):
    """Build contrastive denoising queries: lightly noised ground truth is positive, and heavily noised is negative.

    Args:
        num_classes: number of foreground classes.
        channels: channels of the queries.
        positives: number of positive queries per image, rounded down to whole groups.
        label_noise: probability that a query's class is resampled.
        box_noise: maximum corner shift of a positive, in half box sides. A negative's is up to twice that.
    """

    def __init__(
        self,
        *,
        num_classes: int,
        channels: int = 256,
        positives: int = 100,
        label_noise: float = 0.25,
        box_noise: float = 1.0,
    ) -> None:
        super().__init__()
        self.positives, self.label_noise, self.box_noise = positives, label_noise, box_noise
        self.class_codes = nn.Embedding(num_classes, channels)

    def forward(self, targets: Targets) -> NoisedQueries:
        # 1. Compute each slot's group, sign and ground-truth index.
        device, gt_capacity = targets.valid_mask.device, targets.valid_mask.shape[1]
        num_gt = targets.valid_mask.sum(1).amax().clamp(min=1)
        num_groups = (self.positives // num_gt).clamp(min=1)
        num_slots = get_buffer_size(2 * num_groups * num_gt, 2 * max(self.positives, gt_capacity))
        slots = torch.arange(num_slots, device=device)
        group = slots // (2 * num_gt)
        is_negative = slots // num_gt % 2
        gt_index = slots % num_gt
        classes, valid_mask = targets.classes[:, gt_index], targets.valid_mask[:, gt_index]  # (B, slots)

        # 2. Add noise to the classes and to the box corners.
        random_classes = torch.randint(self.class_codes.num_embeddings, classes.shape, device=device)
        classes = random_classes.where(torch.rand(classes.shape, device=device) < self.label_noise, classes)
        corners = cxcywh_to_xyxy(targets.normalized_boxes)[:, gt_index]
        distance = torch.rand(corners.shape, device=device) + is_negative.unsqueeze(1)
        direction = torch.randint(2, corners.shape, device=device) * 2 - 1
        corners = (corners + direction * distance * get_box_sizes(corners).tile(2) * (self.box_noise / 2)).clamp(0, 1)

        # 3. Match each group's positive slots to their ground truth directly, without Hungarian matching.
        group_ids = torch.arange(get_buffer_size(num_groups, max(self.positives, 1)), device=device).unsqueeze(1)
        positive_slots = 2 * num_gt * group_ids + torch.arange(gt_capacity, device=device)  # (groups, G)
        query_indices = positive_slots.where(targets.valid_mask.unsqueeze(1) & (group_ids < num_groups), -1)
        return NoisedQueries(
            content=self.class_codes(classes) * valid_mask.unsqueeze(-1),
            boxes=xyxy_to_cxcywh(corners).where(valid_mask.unsqueeze(-1), 0.5),
            same_group=group.unsqueeze(1) == group,
            matches=FixedMatches(query_indices, queries_per_gt=num_groups, valid_mask=group < num_groups),
        )
