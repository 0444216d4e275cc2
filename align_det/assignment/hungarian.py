"""Bipartite matching of queries to ground truth (Carion et al., 2020), with Rank-DETR's high-order matching cost.

Shapes: B images, G ground-truth boxes, Q queries. Boxes are normalized (cx, cy, w, h).
"""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn

from align_det.ops.boxes import batched_gather, cxcywh_to_xyxy, generalized_iou, iou
from align_det.ops.focal import focal_cost
from align_det.ops.host import on_host
from align_det.ops.phases import PhaseSwitch
from align_det.structures import QueryGroup

_PRUNING_THRESHOLD = 2048  # above any decoder's query count, so only the encoder's tokens are pruned


class HungarianMatcher(nn.Module):
    """Match each layer of each query group independently, with one device-to-host transfer for all cost matrices.

    SciPy's solver breaks ties. Under the high-order cost, a box that overlaps no unmatched query has cost 0
    everywhere and is matched arbitrarily, as in the official code.

    Args:
        high_order_from: fraction of `max_iter` after which the high-order cost is used. None disables it.
        iou_power: the paper's alpha, the IoU exponent of the high-order cost.
        class_weight, l1_weight, giou_weight: weights of the standard cost's terms.
        focal_alpha, focal_gamma: parameters of its focal classification cost.
    """

    def __init__(
        self,
        *,
        high_order_from: float | None = 0.75,
        iou_power: float = 4.0,
        class_weight: float = 2.0,
        l1_weight: float = 5.0,
        giou_weight: float = 2.0,
        focal_alpha: float = 0.25,
        focal_gamma: float = 2.0,
    ) -> None:
        super().__init__()
        self.iou_power, self.focal_alpha, self.focal_gamma = iou_power, focal_alpha, focal_gamma
        self.class_weight, self.l1_weight, self.giou_weight = class_weight, l1_weight, giou_weight
        self.switch = None if high_order_from is None else PhaseSwitch(high_order_from, "to the high-order cost")

    @torch.no_grad()
    def forward(self, groups: Sequence[QueryGroup]) -> list[Tensor]:
        """Return, per group, the (layers, B, queries_per_gt, G) index of each matched query, or -1."""
        to_match = [group for group in groups if group.fixed_matches is None]
        queries_per_gt = [group.queries_per_gt for group in to_match]
        costs, kept_indices = zip(*map(_prune_queries, map(self.compute_cost, to_match), queries_per_gt), strict=True)
        solutions = _solve_groups(costs, groups[0].targets.valid_mask, queries_per_gt)
        solved_matches = map(_restore_query_indices, solutions, kept_indices)

        matches = []
        for group in groups:
            if group.fixed_matches is None:
                matches.append(next(solved_matches))
            else:  # denoising queries have the same matches in every layer
                matches.append(group.fixed_matches.query_indices.expand(len(group.logits), -1, -1, -1))
        return matches

    def compute_cost(self, group: QueryGroup) -> Tensor:
        """Compute the (layers, B, G, Q) matching cost of the current training phase."""
        num_layers, _, num_queries, _ = group.logits.shape
        classes = group.targets.classes.unsqueeze(-1).expand(num_layers, -1, -1, num_queries)
        logits = group.logits.mT.gather(2, classes)  # each query's logit for each ground-truth class
        if self.switch is not None and self.switch.passed:
            return self.compute_high_order_cost(logits, group.boxes, group.targets.normalized_boxes)
        return self.compute_standard_cost(logits, group.boxes, group.targets.normalized_boxes)

    def compute_standard_cost(self, logits: Tensor, boxes: Tensor, gt_boxes: Tensor) -> Tensor:
        """Compute Deformable DETR's cost for (layers, B, Q, 4) predicted and (B, G, 4) ground-truth boxes."""
        class_cost = focal_cost(logits, self.focal_alpha, self.focal_gamma)
        l1_cost = torch.cdist(gt_boxes, boxes, p=1)
        giou = generalized_iou(*_broadcast_pairs(boxes, gt_boxes), QueryGroup.IOU_SMOOTHING)
        return self.class_weight * class_cost + self.l1_weight * l1_cost - self.giou_weight * giou

    def compute_high_order_cost(self, logits: Tensor, boxes: Tensor, gt_boxes: Tensor) -> Tensor:
        """Compute Rank-DETR's HMC, -p * IoU^alpha, which is low only for a query that is confident and accurate."""
        ious = iou(*_broadcast_pairs(boxes, gt_boxes), QueryGroup.IOU_SMOOTHING)
        return -logits.sigmoid() * ious**self.iou_power


def _broadcast_pairs(boxes: Tensor, gt_boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Convert both to xyxy tensors that broadcast to (layers, B, G, Q, 4)."""
    return cxcywh_to_xyxy(boxes).unsqueeze(2), cxcywh_to_xyxy(gt_boxes).unsqueeze(2)


def _prune_queries(cost: Tensor, queries_per_gt: int) -> tuple[Tensor, Tensor | None]:
    """Drop unmatchable queries from a large cost matrix. Return the remaining costs and their query indices, or None.

    An optimal matching of n targets matches each target to one of its n lowest-cost queries.
    """
    # A non-finite prediction gets a low cost, so that it is matched and the loss reports it.
    cost = cost.nan_to_num(-1e6, -1e6, -1e6)
    num_gt, num_queries = cost.shape[2:]
    if num_queries <= max(_PRUNING_THRESHOLD, num_gt * num_gt * queries_per_gt):
        return cost, None
    topk_indices = cost.topk(num_gt * queries_per_gt, largest=False, sorted=False).indices.flatten(2)
    is_candidate = torch.zeros_like(cost[:, :, 0]).scatter_(2, topk_indices, 1)
    kept_indices = is_candidate.topk(topk_indices.shape[2], sorted=False).indices  # unique
    kept_cost = batched_gather(cost.mT.flatten(0, 1), kept_indices.flatten(0, 1))  # (layers * B, kept, G)
    return kept_cost.unflatten(0, cost.shape[:2]).mT, kept_indices


def _restore_query_indices(matches: Tensor, kept_indices: Tensor | None) -> Tensor:
    if kept_indices is None:
        return matches
    query_indices = kept_indices.gather(2, matches.flatten(2).clamp(min=0)).view_as(matches)
    return query_indices.where(matches >= 0, -1)


@on_host
def _solve_groups(costs: Sequence[Tensor], valid_mask: Tensor, queries_per_gt: Sequence[int]) -> list[Tensor]:
    tensors = valid_mask, *costs
    host_buffer = torch.cat([tensor.flatten() for tensor in tensors]).cpu()
    host_mask, *flat_costs = host_buffer.split([tensor.numel() for tensor in tensors])
    gt_counts = host_mask.view(valid_mask.shape).sum(1).long().tolist()
    return [
        _solve_group(flat.view(cost.shape).numpy(), gt_counts, repeats).to(cost.device, non_blocking=True)
        for flat, cost, repeats in zip(flat_costs, costs, queries_per_gt, strict=True)
    ]


def _solve_group(costs: np.ndarray, gt_counts: list[int], repeats: int) -> Tensor:
    """Solve one-to-many matching as one-to-one matching against ground truth repeated `repeats` times (H-DETR)."""
    num_layers, num_images, max_gt, _ = costs.shape
    matches = np.full((num_layers, num_images, repeats, max_gt), -1)
    for layer, image in np.ndindex(num_layers, num_images):
        num_gt = gt_counts[image]
        if num_gt:
            tiled = np.tile(costs[layer, image, :num_gt], (repeats, 1))
            queries, columns = linear_sum_assignment(tiled.T)
            matches[layer, image, columns // num_gt, columns % num_gt] = queries
    return torch.from_numpy(matches)
