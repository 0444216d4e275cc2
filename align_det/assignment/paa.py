"""Probabilistic Anchor Assignment (Kim and Lee, 2020)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from align_det.assignment.base import Assigner
from align_det.assignment.candidates import Picks
from align_det.assignment.max_iou import MaxIoUAssigner
from align_det.ops.boxes import batched_gather, generalized_iou
from align_det.ops.focal import background_focal_loss, focal_cost
from align_det.ops.gmm import fit_two_gaussians
from align_det.structures import IGNORED, Assignment, DensePredictions, Grid, Targets


@dataclass(frozen=True)
class PAAAssigner(Assigner, display_name="PAA"):
    """Fit a two-component GMM to each box's candidate losses, and select those up to the low-loss component's peak.

    Args:
        topk: number of lowest-loss anchors per level that are a box's candidates.
        candidate_iou: minimum IoU for an anchor to be a candidate of its highest-IoU box.
        box_cost_weight: weight of the GIoU term in an anchor's loss.
        focal_alpha, focal_gamma: parameters of its focal classification term.
    """

    topk: int = 9
    candidate_iou: float = 0.1
    box_cost_weight: float = 1.3
    focal_alpha: float = 0.25
    focal_gamma: float = 2.0

    @torch.no_grad()
    def __call__(self, predictions: DensePredictions, targets: Targets) -> Assignment:
        iou_assigner = MaxIoUAssigner(
            self.candidate_iou, self.candidate_iou, best_anchors_follow_box=True, ignore_batch_padding=True
        )
        initial = iou_assigner(predictions, targets)
        losses = self.compute_anchor_losses(predictions, targets, initial.matched.clamp(min=0))
        picks = self.select_candidates(predictions.grid, initial.matched, losses, targets.boxes.shape[1])
        is_positive = self.select_positives(picks.take(losses).flatten(0, 1), picks.active.flatten(0, 1))
        matched = picks.where(is_positive.view_as(picks.active)).matched()

        iou = initial.quality.where(matched >= 0, 0)
        assignment = Assignment(matched, initial.ambiguous & (matched >= 0), iou, "iou", box_weights=iou)
        return assignment.mark_ignored(initial.matched == IGNORED)

    @staticmethod
    def select_positives(losses: Tensor, valid_mask: Tensor) -> Tensor:
        """Return the mask of positives for (boxes, candidates) losses. A box with fewer than 2 candidates has none."""
        valid_mask = valid_mask & (valid_mask.sum(1, keepdim=True) > 1)
        low, high = fit_two_gaussians(losses, valid_mask, allow_sync=False).compute_log_densities(losses).unbind(1)
        is_low = valid_mask & (low >= high)
        peak_index = torch.logaddexp(low, high).where(is_low, -torch.inf).argmax(1, keepdim=True)
        return is_low & (losses <= losses.gather(1, peak_index))

    def compute_anchor_losses(self, predictions: DensePredictions, targets: Targets, gt_index: Tensor) -> Tensor:
        """Compute the (B, N) loss of each location as a positive of the box at `gt_index`."""
        logits = predictions.logits.gather(2, batched_gather(targets.classes, gt_index).unsqueeze(-1)).squeeze(-1)
        return (
            (1 - self.focal_alpha) * background_focal_loss(predictions.logits, self.focal_gamma)
            + focal_cost(logits, self.focal_alpha, self.focal_gamma)
            + self.box_cost_weight * (1 - generalized_iou(predictions.boxes, batched_gather(targets.boxes, gt_index)))
        )

    def select_candidates(self, grid: Grid, gt_index: Tensor, losses: Tensor, num_gt: int) -> Picks:
        """Select the `topk` lowest-loss locations per box and level, by sorting on (box, level, loss)."""
        num_levels, by_loss = len(grid.level_sizes), losses.argsort(dim=1, stable=True)
        sorted_keys, order = (gt_index * num_levels + grid.levels).gather(1, by_loss).sort(dim=1, stable=True)
        all_keys = torch.arange(num_gt * num_levels + 1, device=gt_index.device).repeat(len(gt_index), 1)
        starts = torch.searchsorted(sorted_keys, all_keys).unsqueeze(-1)
        slots = starts[:, :-1] + torch.arange(self.topk, device=gt_index.device)  # (B, G * L, k)
        locations = batched_gather(by_loss.gather(1, order), slots.clamp(max=len(grid) - 1))
        shape = len(gt_index), num_gt, -1
        return Picks(grid, locations.view(shape), (slots < starts[:, 1:]).view(shape))
