"""Candidate locations per ground-truth box, and the filters that reduce them to an assignment.

Shapes: B images, G ground-truth boxes, C slots per box, N locations, L levels, K classes.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from align_det.ops.boxes import batched_gather, compute_centerness, compute_side_distances, get_box_centers
from align_det.structures import BACKGROUND, Assignment, Grid, Targets


@dataclass(frozen=True)
class Picks:
    """C candidate slots per ground-truth box. Slots are masked instead of removed, so no shape depends on the data.

    Args:
        grid: the head's N locations.
        locations: (B, G, C) location index of each slot.
        active: (B, G, C) mask of the slots that are still selected.
    """

    grid: Grid
    locations: Tensor
    active: Tensor

    @classmethod
    def from_all_locations(cls, grid: Grid, targets: Targets) -> Self:
        locations = torch.arange(len(grid), device=grid.points.device).expand(*targets.valid_mask.shape, -1)
        return cls(grid, locations, targets.valid_mask.unsqueeze(-1).expand_as(locations))

    @classmethod
    def from_center_window(cls, grid: Grid, targets: Targets, size: int) -> Self:
        """Select `size` x `size` cells around each box's center on each level, shifted inward at the image border."""
        shapes = grid.get_valid_level_shapes(targets.padded_sizes).unsqueeze(1)  # (B, 1, L, 2)
        offsets = torch.arange(size, device=grid.points.device)
        origins = grid.points[grid.level_starts]  # (L, 2)
        center = (get_box_centers(targets.boxes).unsqueeze(2) - origins) / grid.level_strides.unsqueeze(-1)
        first_cell = ((center - size / 2).floor().long() + 1).minimum(shapes - size).clamp(min=0)
        cells = first_cell.unsqueeze(-1) + offsets  # (B, G, L, 2, size)
        in_bounds = cells < shapes.unsqueeze(-1)

        def split_xy(pairs: Tensor) -> tuple[Tensor, Tensor]:  # each broadcasts to (B, G, L, row, column, anchor)
            return pairs[..., 0, None, :, None], pairs[..., 1, :, None, None]

        columns, rows = split_xy(cells * in_bounds)
        anchors = torch.arange(grid.anchors_per_cell, device=offsets.device)
        widths, starts = grid.level_shapes[:, 0].view(-1, 1, 1, 1), grid.level_starts.view(-1, 1, 1, 1)
        locations = starts + (rows * widths + columns) * grid.anchors_per_cell + anchors
        active = torch.logical_and(*split_xy(in_bounds)).expand_as(locations)
        return cls(grid, locations.flatten(2), active.flatten(2) & targets.valid_mask.unsqueeze(-1))

    @classmethod
    def near_centres(cls, grid: Grid, targets: Targets, radius: float) -> Self:
        """Select the locations less than `radius` strides from each box's center along both axes."""
        picks = cls.from_center_window(grid, targets, math.ceil(2 * radius))
        distance = (picks.points - get_box_centers(targets.boxes).unsqueeze(2)).abs().amax(-1)
        return picks.where(distance < radius * grid.strides[picks.locations])

    @classmethod
    def from_nearest_cells(cls, grid: Grid, targets: Targets, count: int) -> Self:
        """Select the `count` cells nearest to each box's center on each level. Ties go to the lowest index."""
        picks = cls.from_center_window(grid, targets, count)  # large enough even for a map of height 1
        distance = (picks.points - get_box_centers(targets.boxes).unsqueeze(2)).square().sum(-1)
        distance = distance.where(picks.active, torch.inf)

        def split_levels(slots: Tensor) -> Tensor:
            return slots.unflatten(2, (len(grid.level_sizes), -1))

        order = split_levels(distance).argsort(stable=True)[..., : count * grid.anchors_per_cell]
        locations = split_levels(picks.locations).gather(3, order).flatten(2)
        active = split_levels(picks.active).gather(3, order).flatten(2)
        return cls(grid, locations, active)

    @property
    def points(self) -> Tensor:
        """The (B, G, C, 2) x and y coordinates of each slot."""
        return self.grid.points[self.locations]

    def take(self, values: Tensor) -> Tensor:
        """Gather (B, N, ...) per-location values into (B, G, C, ...) per-slot values."""
        return batched_gather(values, self.locations)

    def gather_class_logits(self, logits: Tensor, targets: Targets) -> Tensor:
        """Gather the (B, G, C) logit of each slot's ground-truth class from (B, N, K) logits."""
        return batched_gather(logits.flatten(1), self.locations * logits.shape[-1] + targets.classes.unsqueeze(-1))

    def where(self, condition: Tensor) -> Self:
        """Keep the slots where the (B, G, C) `condition` is true."""
        return replace(self, active=self.active & condition)

    def inside(self, boxes: Tensor, margin: float = 0.01) -> Self:
        """Keep the locations that lie more than `margin` pixels inside their box."""
        return self.where(compute_side_distances(self.points, boxes.unsqueeze(2)).amin(-1) > margin)

    def resolve_conflicts(self, by: Tensor) -> Self:
        """Keep, for each location, only the box with the highest `by`. Ties go to the lowest box index."""
        max_priority = self.per_location(by, "amax")
        best = self.where(by == self.take(max_priority))
        first_box = best.per_location(self._box_indices, "amin")
        return best.where(self._box_indices == self.take(first_box))

    def per_location(self, values: Tensor, reduce: str = "amax", fill: float = 0) -> Tensor:
        """Scatter-reduce the values of the active slots into a (B, N) per-location tensor.

        Args:
            values: per-slot values, broadcastable to (B, G, C).
            reduce: the `Tensor.scatter_reduce` reduction for slots with the same location.
            fill: the result at a location without an active slot.
        """
        dummy_index = len(self.grid)
        index = self.locations.masked_fill(~self.active, dummy_index).flatten(1)
        result = values.new_full((len(index), dummy_index + 1), fill)
        values = values.expand_as(self.locations).flatten(1)
        return result.scatter_reduce_(1, index, values, reduce, include_self=False)[:, :dummy_index]

    def to_centerness_assignment(self, boxes: Tensor, *, priority: Tensor) -> Assignment:
        """Build the FCOS and ATSS assignment, where centerness is both the box loss weight and the quality target."""
        positives = self.resolve_conflicts(by=priority)
        weights = positives.per_location(compute_centerness(positives.points, boxes.unsqueeze(2)))
        return Assignment(positives.matched(), self.contested(), weights, "centerness", box_weights=weights)

    def contested(self) -> Tensor:
        """Return the (B, N) mask of the locations that more than one box selected."""
        return self.per_location(self.active.int(), "sum") > 1

    def matched(self) -> Tensor:
        """Return each location's box index or BACKGROUND, as (B, N). Conflicts must already be resolved."""
        return self.per_location(self._box_indices, fill=BACKGROUND)

    @property
    def _box_indices(self) -> Tensor:
        return torch.arange(self.locations.shape[1], device=self.locations.device).view(1, -1, 1)
