"""Consistent-Teacher's adaptive sample assignment, ASA (Wang et al., 2023).

Shapes: B images, G ground-truth boxes, N locations, K classes, k = `topk`.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from align_det.assignment.base import Assigner
from align_det.assignment.candidates import Picks
from align_det.ops import boxes as box_ops
from align_det.ops.boxes import batched_gather
from align_det.ops.focal import background_focal_loss, focal_cost
from align_det.structures import Assignment, DensePredictions, Grid, Targets

_MAX_CENTER_DISTANCE = 38  # in strides; 10^38 fits in float32, so a distant candidate beats a masked location


@dataclass(frozen=True)
class AdaptiveAssigner(Assigner, display_name="ASA"):
    """Assign each ground-truth box its lowest-cost locations, which is robust to noise in pseudo-boxes.

    A location selected by several boxes is assigned to its lowest-cost box, even one that did not select it; ties go
    to the lowest box index. Ties at a box's k-th cost are broken arbitrarily, as in the official code.

    Args:
        topk: a box's dynamic k is the sum of its `topk` highest IoUs, rounded down, and at least 1.
        iou_cost_weight: lambda_reg, the weight of the regression cost.
        centre_cost_weight: lambda_dist, the weight of the center prior.
        focal_alpha, focal_gamma: parameters of the focal classification cost.
    """

    topk: int = 13
    iou_cost_weight: float = 2.0
    centre_cost_weight: float = 0.001
    focal_alpha: float = 0.25
    focal_gamma: float = 2.0

    @torch.no_grad()
    def __call__(self, predictions: DensePredictions, targets: Targets) -> Assignment:
        grid = predictions.grid
        padding = grid.get_padding_mask(targets.padded_sizes)  # (B, N)
        chunks = list(targets.iter_chunks(len(grid)))  # chunking bounds the peak memory

        # 1. A location inside any box is a candidate for every box.
        is_candidate = torch.stack([_is_inside_any_box(grid.points, chunk) for _, chunk in chunks]).any(0) & ~padding
        background_cost = (1 - self.focal_alpha) * background_focal_loss(predictions.logits, self.focal_gamma)  # (B, N)

        # 2. Select each box's lowest-cost candidates, and track each location's lowest-cost box.
        locations, active = [], []
        min_cost = torch.full_like(background_cost, torch.inf)
        min_cost_gt = torch.zeros_like(padding).long()
        for start, chunk in chunks:
            valid_mask = is_candidate.unsqueeze(1) & chunk.valid_mask.unsqueeze(-1)  # (B, G, N)
            iou = box_ops.iou(chunk.boxes.unsqueeze(2), predictions.boxes.unsqueeze(1)).masked_fill_(~valid_mask, 0)
            cost = self.compute_cost(predictions, chunk, iou, background_cost).masked_fill_(~valid_mask, torch.inf)
            topk_locations, is_within_k = self.select_dynamic_k(cost, iou)
            locations.append(topk_locations)
            active.append(valid_mask.gather(2, topk_locations) & is_within_k)

            chunk_cost, chunk_gt = cost.min(1)
            min_cost_gt = torch.where(chunk_cost < min_cost, start + chunk_gt, min_cost_gt)
            min_cost = chunk_cost.minimum(min_cost)
        picks = Picks(grid, torch.cat(locations, dim=1), torch.cat(active, dim=1))

        # 3. Assign a contested location to its lowest-cost box. The other boxes get no replacement.
        is_contested = picks.contested()
        matched = torch.where(is_contested, min_cost_gt, picks.matched())

        # 4. Weight each positive's box loss by its IoU.
        matched_boxes = batched_gather(targets.boxes, matched.clamp(min=0))
        matched_iou = box_ops.iou(predictions.boxes, matched_boxes).where(matched >= 0, 0)
        assignment = Assignment(matched, is_contested, quality=matched_iou, quality_name="iou", box_weights=matched_iou)
        return assignment.mark_ignored(padding)

    def compute_cost(
        self, predictions: DensePredictions, targets: Targets, iou: Tensor, background_cost: Tensor
    ) -> Tensor:
        """Compute the (B, G, N) matching cost, C = L_cls + lambda_reg * -ln IoU + lambda_dist * 10^d.

        L_cls is the focal loss over all K classes. It is computed as the (B, N) `background_cost` plus a correction
        for the ground-truth class, so no (G, N, K) tensor is built.
        """
        gt_class_logits = batched_gather(predictions.logits.mT, targets.classes)
        cost = focal_cost(gt_class_logits, self.focal_alpha, self.focal_gamma)
        cost += background_cost.unsqueeze(1)
        cost.sub_((iou + 1e-7).log_(), alpha=self.iou_cost_weight)
        cost.add_(_compute_center_prior(predictions.grid, targets.boxes), alpha=self.centre_cost_weight)
        return cost

    def select_dynamic_k(self, cost: Tensor, iou: Tensor) -> tuple[Tensor, Tensor]:
        """Return each box's (B, G, k) locations by ascending cost, and a mask of those within its dynamic k."""
        k = min(self.topk, cost.shape[-1])
        dynamic_k = iou.topk(k, sorted=False).values.sum(-1, keepdim=True).floor().clamp(min=1)
        return cost.topk(k, largest=False).indices, torch.arange(k, device=cost.device) < dynamic_k


def _compute_center_prior(grid: Grid, boxes: Tensor) -> Tensor:
    """Compute 10^d as (B, G, N), where d is the distance from a location to a box's center, in strides."""
    x, y = grid.points.T.contiguous()
    centers = box_ops.get_box_centers(boxes)
    distance = torch.hypot(x - centers[..., :1], y - centers[..., 1:])
    distance /= grid.strides
    return distance.clamp_(max=_MAX_CENTER_DISTANCE).mul_(math.log(10)).exp_()


def _is_inside_any_box(points: Tensor, targets: Targets) -> Tensor:
    x, y = points.T.contiguous()
    x1, y1, x2, y2 = targets.boxes.unsqueeze(2).unbind(-1)
    return ((x > x1) & (x < x2) & (y > y1) & (y < y2) & targets.valid_mask.unsqueeze(-1)).any(1)
