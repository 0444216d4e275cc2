"""Adaptive Training Sample Selection (Zhang et al., 2020)."""

from dataclasses import dataclass

import torch

from align_det.assignment.base import Assigner
from align_det.assignment.candidates import Picks
from align_det.ops import boxes as box_ops
from align_det.structures import Assignment, DensePredictions, Targets


@dataclass(frozen=True)
class ATSSAssigner(Assigner, display_name="ATSS"):
    """Assign each box the candidates whose IoU is at least the mean + standard deviation over its candidates.

    Distance ties go to the lowest location index. A location selected by several boxes is assigned to the box with
    the highest anchor IoU; ties go to the lowest box index.

    Args:
        topk: number of candidate cells per level, nearest to the box's center.
    """

    topk: int = 9

    @torch.no_grad()
    def __call__(self, predictions: DensePredictions, targets: Targets) -> Assignment:
        grid = predictions.grid
        candidates = Picks.from_nearest_cells(grid, targets, self.topk)
        iou = box_ops.iou(grid.anchors[candidates.locations], targets.boxes.unsqueeze(2))  # (B, G, C)
        iou = iou * candidates.active

        num_candidates = candidates.active.sum(-1, keepdim=True)
        mean = iou.sum(-1, keepdim=True) / num_candidates
        variance = ((iou - mean).square() * candidates.active).sum(-1, keepdim=True) / (num_candidates - 1)
        threshold = mean + variance.sqrt()  # (B, G, 1)

        picks = candidates.where(iou >= threshold).inside(targets.boxes)
        assignment = picks.to_centerness_assignment(targets.boxes, priority=iou)
        return assignment.mark_ignored(grid.get_padding_mask(targets.padded_sizes))
