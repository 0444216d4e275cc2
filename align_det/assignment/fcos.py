"""FCOS's assignment, with center sampling (Tian et al., 2019 and 2020)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from align_det.assignment.base import Assigner
from align_det.assignment.candidates import Picks
from align_det.ops.boxes import compute_box_areas, compute_side_distances
from align_det.ops.host import device_constant
from align_det.structures import Assignment, DensePredictions, HeadTraits, Targets


@dataclass(frozen=True)
class FCOSAssigner(Assigner, display_name="FCOS"):
    """Assign each ground-truth box the points near its center, on the level whose regression range contains it.

    A point selected by several boxes is assigned to the smallest; ties go to the lowest box index.

    Args:
        radius: the center sampling radius, in strides.
        size_limits: boundaries between the levels' regression ranges, in pixels, for max(l, t, r, b).
    """

    radius: float = 1.5
    size_limits: Sequence[float] = (64, 128, 256, 512)

    @torch.no_grad()
    def __call__(self, predictions: DensePredictions, targets: Targets) -> Assignment:
        grid = predictions.grid
        picks = Picks.near_centres(grid, targets, self.radius).inside(targets.boxes, margin=0)
        max_distance = compute_side_distances(picks.points, targets.boxes.unsqueeze(2)).amax(-1)  # (B, G, C)
        limits = device_constant((0, *self.size_limits, torch.inf), max_distance.dtype, max_distance.device)
        levels = grid.levels[picks.locations]
        picks = picks.where((limits[levels] <= max_distance) & (max_distance <= limits[levels + 1]))
        return picks.to_centerness_assignment(targets.boxes, priority=-compute_box_areas(targets.boxes).unsqueeze(-1))

    def objection(self, head: HeadTraits) -> str | None:
        if head.anchors_per_cell > 1:
            return (
                f"FCOSAssigner assigns points, so it requires 1 anchor per cell, got {head.anchors_per_cell}. "
                "Use one anchor per cell, or another assigner."
            )
        if len(self.size_limits) != head.num_levels - 1:
            return f"FCOSAssigner requires {head.num_levels - 1} size_limits for the head's {head.num_levels} levels."
        return None
