"""Convert a teacher's detections on the weak views to a student's batch of strong views.

Shapes: B images, D detection slots, K classes.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from align_det.batch import Batch, ImageBatch
from align_det.modeling.meta_arch.base import DetectionModel
from align_det.ops.boxes import apply_affine_to_boxes, batched_gather, clip_boxes, compute_box_areas, get_box_sizes, iou
from align_det.ops.host import can_sync, get_buffer_size, on_host
from align_det.structures import Targets, pad_and_stack

_MIN_SOFT_SCORE = 0.1  # a detection with a lower score is background
_MOSAIC_CENTER_RANGE = (0.3, 0.7)  # in normalized coordinates
_SAME_OBJECT_IOU = 0.6


@dataclass(frozen=True)
class TeacherDetections:
    """A teacher's detections, sorted by descending score and padded with zeros."""

    boxes: Tensor  # (B, D, 4)
    scores: Tensor  # (B, D)
    classes: Tensor  # (B, D)
    is_candidate: Tensor  # (B, D): selected by the filter, before thresholding
    class_scores: Tensor | None = None  # (B, D, K), if the detections are grouped by object

    def exceeds_thresholds(self, thresholds: Tensor) -> Tensor:
        """Return the (B, D) mask of the scores above their class's entry in the (K,) `thresholds`."""
        return self.scores > thresholds[self.classes]


@dataclass(frozen=True)
class PseudoLabels:
    """A teacher's boxes, transformed to the student's images."""

    images: ImageBatch
    boxes: Tensor  # (B, D, 4), unclipped
    visible_boxes: Tensor  # (B, D, 4), clipped to the image or the mosaic cell
    classes: Tensor  # (B, D)
    valid_mask: Tensor  # (B, D): invalid detections count as background
    is_confident: Tensor  # (B, D): above the class threshold
    class_scores: Tensor | None = None  # (B, D, K) soft labels, with 1 for a confident detection's class

    @classmethod
    def from_detections(
        cls, detections: TeacherDetections, thresholds: Tensor, strong: ImageBatch, weak_to_strong: Tensor
    ) -> Self:
        boxes = apply_affine_to_boxes(detections.boxes, weak_to_strong.unsqueeze(1))
        visible = clip_boxes(boxes, strong.sizes.unsqueeze(1))
        is_confident = detections.is_candidate & detections.exceeds_thresholds(thresholds)
        if detections.class_scores is None:
            return cls(strong, boxes, visible, detections.classes, detections.is_candidate, is_confident)
        top_scores = detections.scores.where(~is_confident, 1.0)
        scores = detections.class_scores.scatter(2, detections.classes.unsqueeze(-1), top_scores.unsqueeze(-1))
        valid_mask = is_confident | (detections.scores > _MIN_SOFT_SCORE)
        return cls(strong, boxes, visible, detections.classes, valid_mask, is_confident, scores)

    def apply_mosaic(self, fraction: float) -> Self:
        """Mix `fraction` of the images. Each keeps its top-left quadrant, and takes the others from the next images.

        All mosaics have the same center, so every pixel is still used exactly once. The images must have no padding.
        """
        pixels = self.images.pixels
        num_mosaics, (height, width), device = round(fraction * len(pixels)), pixels.shape[1:3], pixels.device
        if num_mosaics < 2:
            return self
        size = self.images.sizes.amax(0)
        x, y = (torch.empty(2, device=device).uniform_(*_MOSAIC_CENTER_RANGE) * size).round()
        is_right, is_below = torch.arange(width, device=device) >= x, torch.arange(height, device=device) >= y
        pixel_quadrants = (is_right + 2 * is_below.unsqueeze(1)).unsqueeze(-1)  # (H, W, 1)
        columns, rows = (torch.stack([0 * cut, cut, side]) for cut, side in zip((x, y), size, strict=True))

        indices = torch.arange(len(pixels), device=device)
        mixed, cells = pixels, []
        for quadrant in range(4):
            source = torch.where(indices < num_mosaics, (indices + quadrant) % num_mosaics, indices)
            mixed = pixels[source].where(pixel_quadrants == quadrant, mixed)
            row, column = divmod(quadrant, 2)
            start, end = (torch.stack([columns[column + edge], rows[row + edge]]).tile(2) for edge in (0, 1))
            in_cell = self.visible_boxes[source].maximum(start).minimum(end)
            is_mosaic = (indices < num_mosaics).unsqueeze(1)
            visible = in_cell.where(is_mosaic.unsqueeze(-1), self.visible_boxes)
            valid = self.valid_mask[source] & (is_mosaic | (quadrant == 0))
            scores = () if self.class_scores is None else (self.class_scores[source],)
            cells.append((self.boxes[source], visible, self.classes[source], valid, self.is_confident[source], *scores))
        joined = (torch.cat(values, dim=1) for values in zip(*cells, strict=True))
        return type(self)(replace(self.images, pixels=mixed), *joined)

    def to_batch(self, keep: Tensor, size_divisibility: int, num_slots: int, *, ignore_low_confidence: bool) -> Batch:
        """Build a batch whose targets are the confident boxes in the (B, D) `keep`, at most `num_slots` per image."""

        def compact(mask: Tensor, *values: Tensor) -> tuple[Tensor, ...]:
            length = min(get_buffer_size(mask.sum(1).amax().clamp(min=1), num_slots), num_slots)
            return compact_by_mask(mask, length, *values)

        def build_targets(mask: Tensor) -> Targets:
            boxes, classes, valid_mask = compact(mask, self.visible_boxes, self.classes, mask)
            return Targets.from_tensors(boxes, classes, valid_mask, self.images.sizes, size_divisibility)

        confident, uncertain = keep & self.is_confident, keep & ~self.is_confident
        if self.class_scores is None:
            ignored = build_targets(uncertain) if ignore_low_confidence else None
            return Batch(self.images, build_targets(confident), ignored)
        scores = torch.cat([compact(mask, self.class_scores)[0] for mask in (confident, uncertain)], dim=1)
        return Batch(self.images, build_targets(confident), build_targets(uncertain), class_scores=scores)

    def compute_visibility_mask(self, min_fraction: float) -> Tensor:
        """Return the (B, D) mask of the boxes that have at least `min_fraction` of their area inside the image."""
        min_areas = min_fraction * compute_box_areas(self.boxes)
        return is_nonempty(self.visible_boxes) & (compute_box_areas(self.visible_boxes) >= min_areas)


def get_padded_detections(detector: DetectionModel, outputs: Any, image_sizes: Tensor) -> tuple[Tensor, ...]:
    """Return padded boxes, scores and classes by descending score. On a GPU, avoid a sync if `detector` can."""
    selection = None if can_sync(image_sizes) else detector.selection(outputs, image_sizes)
    if selection is None:
        return _get_detections_on_host(detector, outputs, image_sizes)
    fields = selection.boxes, selection.scores, selection.classes
    return compact_by_mask(selection.valid_mask, detector.limits.max_detections, *fields)


@on_host
def _get_detections_on_host(detector: DetectionModel, outputs: Any, image_sizes: Tensor) -> tuple[Tensor, ...]:
    detections = detector.detections(outputs, image_sizes)
    length = detector.limits.max_detections if detector.is_replayable else None
    return (
        pad_and_stack([instances.pred_boxes.tensor for instances in detections], length),
        pad_and_stack([instances.scores for instances in detections], length),
        pad_and_stack([instances.pred_classes for instances in detections], length),
    )


def is_nonempty(boxes: Tensor) -> Tensor:
    return (get_box_sizes(boxes) > 0).all(-1)


def compact_by_mask(mask: Tensor, length: int, *values: Tensor) -> tuple[Tensor, ...]:
    """Move the entries of each (B, D, ...) tensor in the (B, D) `mask` to the front, zero the rest, and truncate."""
    order = (~mask).int().argsort(dim=1, stable=True)[:, :length]
    is_unused = ~batched_gather(mask, order)
    return tuple(
        batched_gather(x, order).masked_fill(is_unused.view(*order.shape, *[1] * (x.dim() - 2)), 0) for x in values
    )


def group_by_object(boxes: Tensor, scores: Tensor, classes: Tensor, num_classes: int) -> tuple[Tensor, Tensor]:
    """Merge padded, sorted detections of the same object into (B, D, 4) boxes and (B, D, K) scores, in that order.

    An ambiguous object has one detection per plausible class. The highest-scoring one provides the box, and collects
    the scores of all.
    """
    batch_size, num_slots = scores.shape
    is_same = iou(boxes.unsqueeze(2), boxes.unsqueeze(1)) > _SAME_OBJECT_IOU  # (B, D, D)
    is_same |= torch.eye(num_slots, dtype=torch.bool, device=boxes.device)  # padding has an IoU of 0 with itself
    best_matches = is_same.int().argmax(2)
    leaders = best_matches.gather(1, best_matches)  # the best match may itself be a duplicate

    class_scores = scores.new_zeros(batch_size, num_slots * num_classes)
    class_scores.scatter_reduce_(1, leaders * num_classes + classes, scores, "amax")
    is_object = (best_matches == torch.arange(num_slots, device=boxes.device)) & (scores > 0)
    boxes, class_scores = compact_by_mask(is_object, num_slots, boxes, class_scores.view(batch_size, num_slots, -1))
    return boxes, class_scores
