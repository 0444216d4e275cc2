"""Tensor structures that a detector's components exchange.

Tensors are batched over images and flattened over pyramid levels, in the order level, row, column, anchor.
Shapes: B images, N locations, K classes, G ground-truth (gt) boxes, L levels. Boxes are xyxy, in input pixels.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self, TypeVar, dataclass_transform

import torch
from detectron2.structures import Boxes, Instances
from torch import Tensor

from align_det.ops.boxes import batched_gather, iou, xyxy_to_cxcywh
from align_det.ops.tracing import get_image_shapes

BACKGROUND = -1
IGNORED = -2
_MAX_PAIRS = 2**24  # box-location pairs per chunk; a typical batch fits in one chunk
_MAX_CPU_PAIRS = 2**19  # keeps a chunk's intermediate tensors in the CPU cache
_PER_BOX_FIELDS = ("boxes", "classes", "valid_mask")

Structure = TypeVar("Structure")


@dataclass_transform(frozen_default=True)
def tensor_dataclass(cls: type[Structure]) -> type[Structure]:
    """Make `cls` a frozen dataclass and a pytree node, so that its tensors are moved, pinned and replayed together."""
    torch.export.register_dataclass(dataclass(frozen=True)(cls))
    return cls


def pad_and_stack(rows: Sequence[Tensor], length: int | None = None) -> Tensor:
    """Zero-pad the first axis of each tensor to `length` (default: the longest, at least 1), and stack them."""
    stacked = rows[0].new_zeros(len(rows), length or max(1, *map(len, rows)), *rows[0].shape[1:])
    for padded_row, row in zip(stacked, rows, strict=True):
        padded_row[: len(row)] = row
    return stacked


@tensor_dataclass
class Grid:
    """The locations of a dense head's predictions. A location is one anchor of one feature map cell."""

    points: Tensor  # (N, 2): x, y
    strides: Tensor  # (N,)
    anchors: Tensor  # (N, 4)
    levels: Tensor  # (N,): the index of each location's level
    level_starts: Tensor  # (L,): the index of each level's first location
    level_shapes: Tensor  # (L, 2): columns, rows
    level_strides: Tensor  # (L,)
    level_sizes: tuple[int, ...]  # the number of locations per level, on the host
    anchors_per_cell: int

    def __len__(self) -> int:
        return len(self.points)

    def get_valid_level_shapes(self, image_sizes: Tensor) -> Tensor:
        """Return the (B, L, 2) columns and rows of each level that images of (B, 2) `image_sizes` cover."""
        return (image_sizes.unsqueeze(1) / self.level_strides.unsqueeze(1)).ceil().long().minimum(self.level_shapes)

    def get_padding_mask(self, image_sizes: Tensor) -> Tensor:
        """Return a (B, N) mask of the locations that lie outside images of (B, 2) `image_sizes`."""
        extent = (self.get_valid_level_shapes(image_sizes) * self.level_strides.unsqueeze(1))[:, self.levels]
        return (self.points >= extent).any(-1)


@dataclass(frozen=True)
class HeadTraits:
    """The properties from which an assigner or a criterion decides whether it supports a head."""

    num_levels: int
    anchors_per_cell: int
    regresses_anchors: bool  # False if it regresses distances from the point
    has_deltas: bool  # whether it sets `DensePredictions.deltas`


@tensor_dataclass
class DensePredictions:
    """A dense head's output, in float32."""

    grid: Grid
    logits: Tensor  # (B, N, K): ln(p / (1 - p)), from which ln p and ln(1 - p) follow without loss of precision
    boxes: Tensor  # (B, N, 4)
    quality_logits: Tensor | None = None  # (B, N): the IoU or centerness branch
    deltas: Tensor | None = None  # (B, N, 4): the boxes as unweighted anchor deltas


@tensor_dataclass
class Targets:
    """A batch's ground truth, zero-padded to G >= 1 slots. Each image's valid boxes come first."""

    boxes: Tensor  # (B, G, 4)
    classes: Tensor  # (B, G)
    valid_mask: Tensor  # (B, G): False on padding
    image_sizes: Tensor  # (B, 2): width, height
    padded_sizes: Tensor  # (B, 2): each image's padded size in a batch of one

    @classmethod
    def from_instances(
        cls, instances: Sequence[Instances], size_divisibility: int = 32, num_slots: int | None = None
    ) -> Self:
        """Build targets from Detectron2's format.

        Args:
            instances: one per image, with `gt_boxes` and `gt_classes`.
            size_divisibility: `padded_sizes` are rounded up to a multiple of it.
            num_slots: G. Defaults to the largest number of boxes in an image.
        """
        sizes = torch.tensor([x.image_size[::-1] for x in instances], dtype=torch.int64).view(-1, 2)
        if not instances:
            return cls.from_image_sizes(sizes, size_divisibility)
        boxes = pad_and_stack([x.gt_boxes.tensor for x in instances], num_slots)
        classes = pad_and_stack([x.gt_classes for x in instances], num_slots)
        valid_mask = pad_and_stack([torch.ones_like(x.gt_classes, dtype=torch.bool) for x in instances], num_slots)
        return cls.from_tensors(boxes, classes, valid_mask, sizes, size_divisibility)

    @classmethod
    def from_tensors(cls, boxes: Tensor, classes: Tensor, valid_mask: Tensor, sizes: Tensor, divisibility: int) -> Self:
        padding = -sizes % divisibility  # up to the next multiple
        return cls(boxes, classes, valid_mask, sizes, padded_sizes=sizes + padding)

    @classmethod
    def from_image_sizes(cls, sizes: Tensor, size_divisibility: int) -> Self:
        """Build targets without boxes for images of (B, 2) `sizes`."""
        classes = sizes.new_zeros(len(sizes), 1)
        boxes = sizes.new_zeros(len(sizes), 1, 4, dtype=torch.float32)
        return cls.from_tensors(boxes, classes, classes.bool(), sizes, size_divisibility)

    def to_instances(self) -> list[Instances]:
        """Convert to Detectron2's format. This causes a host-device sync."""
        per_image = zip(get_image_shapes(self.image_sizes), self.boxes, self.classes, self.valid_mask, strict=True)
        return [
            Instances(shape, gt_boxes=Boxes(boxes[valid_mask]), gt_classes=classes[valid_mask])
            for shape, boxes, classes, valid_mask in per_image
        ]

    def iter_chunks(self, num_locations: int) -> Iterator[tuple[int, Self]]:
        """Yield (start index, chunk) along G, such that a (B, chunk, `num_locations`) tensor has a bounded size."""
        max_pairs = min(_MAX_PAIRS, _MAX_CPU_PAIRS) if self.boxes.is_cpu else _MAX_PAIRS
        size = max(1, max_pairs // (len(self.boxes) * num_locations))
        for start in range(0, self.boxes.shape[1], size):
            yield start, replace(self, **{x: getattr(self, x)[:, start : start + size] for x in _PER_BOX_FIELDS})

    def concat(self, other: "Targets") -> Self:
        """Concatenate the slots of `other` after each image's own."""
        return replace(self, **{x: torch.cat([getattr(self, x), getattr(other, x)], dim=1) for x in _PER_BOX_FIELDS})

    @property
    def normalized_boxes(self) -> Tensor:
        """(B, G, 4): cx, cy, w, h, divided by the image size."""
        return xyxy_to_cxcywh(self.boxes / self.image_sizes.tile(2).unsqueeze(1))


@tensor_dataclass
class Assignment:
    """The training targets of each location. Tensors are (B, N), and the float ones are 0 except on positives."""

    matched: Tensor  # the index of the location's gt box, BACKGROUND or IGNORED
    ambiguous: Tensor  # True where the assigner had to choose between several gt boxes
    quality: Tensor  # the target of the head's quality branch
    quality_name: str  # "iou" or "centerness"
    box_weights: Tensor
    soft_targets: Tensor | None = None  # the target of a positive's gt class; None means 1
    class_targets: Tensor | None = None  # (B, N, K): the target of every class, from soft labels

    @property
    def positive(self) -> Tensor:
        return self.matched >= 0

    @property
    def max_class_targets(self) -> Tensor:
        if self.class_targets is not None:
            return self.class_targets.amax(-1)
        return self.positive.float() if self.soft_targets is None else self.soft_targets

    def mark_ignored(self, location_mask: Tensor) -> Self:
        """Exclude the locations in the (B, N) `location_mask`, which must not be positives, from the class loss."""
        return replace(self, matched=self.matched.masked_fill(location_mask, IGNORED))

    def mark_boxes_ignored(self, box_mask: Tensor) -> Self:
        """Exclude the positives of the gt boxes in the (B, G) `box_mask` from every loss."""
        mask = self.positive & box_mask.gather(1, self.matched.clamp(min=0))
        soft_targets = None if self.soft_targets is None else self.soft_targets.masked_fill(mask, 0)
        cleared = {name: getattr(self, name).masked_fill(mask, 0) for name in ("quality", "box_weights")}
        return replace(self.mark_ignored(mask), soft_targets=soft_targets, **cleared)

    def apply_soft_labels(self, class_scores: Tensor, unfused: Callable[[Tensor], Tensor]) -> Self:
        """Give each box's best location the teacher's scores as targets, and its other positives proportionally less.

        Args:
            class_scores: (B, G, K) teacher scores. No target exceeds the one that a hard label would give.
            unfused: maps final scores to the class branch outputs that produce them.
        """
        gt_index, hard_targets = self.matched.clamp(min=0), self.max_class_targets
        peaks = torch.zeros_like(class_scores[..., 0]).scatter_reduce_(1, gt_index, hard_targets, "amax")
        ratio_to_peak = hard_targets / peaks.gather(1, gt_index).clamp(min=1e-6)
        scores = batched_gather(class_scores, gt_index)  # (B, N, K)
        target_scores = (ratio_to_peak.unsqueeze(-1) * scores).minimum(hard_targets.unsqueeze(-1))
        box_weights = self.box_weights * scores.amax(-1).square()
        return replace(self, box_weights=box_weights, class_targets=unfused(target_scores))

    def count_positives_per_box(self, targets: Targets) -> Tensor:
        return torch.zeros_like(targets.classes).scatter_add_(1, self.matched.clamp(min=0), self.positive.long())

    def compute_statistics(self, targets: Targets) -> dict[str, Tensor]:
        """Return scalars for the training log. The unmatched and ambiguous counts are means per image."""
        num_positives = self.count_positives_per_box(targets)  # (B, G)
        return {
            "assignment/positives_per_object": num_positives.sum() / targets.valid_mask.sum().clamp(min=1),
            "assignment/unmatched_objects": (targets.valid_mask & (num_positives == 0)).sum() / len(num_positives),
            "assignment/ambiguous_locations": self.ambiguous.sum() / len(num_positives),
        }


@tensor_dataclass
class SampledRoIs:
    """A batch's R sampled regions of interest, with their training targets."""

    image_indices: Tensor  # (R,)
    boxes: Tensor  # (R, 4)
    classes: Tensor  # (R,): K is the background
    gt_boxes: Tensor  # (R, 4): undefined for the background
    valid_mask: Tensor  # (R,): False on padding

    @classmethod
    def from_instances(cls, proposals: Sequence[Instances], length: int | None = None) -> Self:
        """Concatenate proposals labeled by Detectron2's ROI heads, and pad them to `length` if it is given."""
        classes = torch.cat([x.gt_classes for x in proposals])
        gt_boxes = [x.gt_boxes if x.has("gt_boxes") else x.proposal_boxes for x in proposals]  # absent without objects
        fields = [
            torch.cat([torch.full_like(x.gt_classes, index) for index, x in enumerate(proposals)]),
            torch.cat([x.proposal_boxes.tensor for x in proposals]),
            classes,
            torch.cat([boxes.tensor for boxes in gt_boxes]),
            torch.ones_like(classes, dtype=torch.bool),
        ]
        if length is not None:
            fields = [pad_and_stack([field], length)[0] for field in fields]
        return cls(*fields)


@dataclass(frozen=True)
class Candidates:
    """One image's predictions before thresholding, top-k selection and NMS."""

    boxes: Tensor  # (N, 4)
    get_class_scores: Callable[[Tensor], Tensor]  # maps (N,) class ids to each prediction's final score for that class
    image_size: tuple[int, int]  # height, width

    def rescale(self, image_size: tuple[int, int]) -> Self:
        """Scale the boxes to `image_size` (height, width), and clip them to it."""
        new_size = self.boxes.new_tensor(image_size[::-1] * 2)  # width, height, width, height
        old_size = self.boxes.new_tensor(self.image_size[::-1] * 2)
        boxes = (self.boxes * new_size / old_size).clamp(min=0).minimum(new_size)
        return replace(self, boxes=boxes, image_size=image_size)

    def match_to_gt(self, gt_boxes: Tensor, gt_classes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return, (N,) each, the index of the gt box with the highest IoU or -1, its class's score, and that IoU."""
        chunks = self.boxes.split(max(1, _MAX_CPU_PAIRS // len(gt_boxes)))
        maxima = [iou(chunk.unsqueeze(1), gt_boxes.to(chunk)).max(1) for chunk in chunks]
        ious, gt_index = (torch.cat(values) for values in zip(*maxima, strict=True))
        return gt_index.where(ious > 0, -1), self.get_class_scores(gt_classes.to(gt_index)[gt_index]), ious


@dataclass(frozen=True)
class FixedMatches:
    """Predetermined matches of Q queries to gt boxes. The counts are tensors, so that they can stay on the device."""

    query_indices: Tensor  # (B, at least `queries_per_gt`, G): the queries matched to each gt box, or -1
    queries_per_gt: Tensor  # scalar
    valid_mask: Tensor  # (Q,): the other queries get no loss, not even as background


@dataclass(frozen=True)
class QueryGroup:
    """The float32 predictions of several layers for Q queries that are matched to the ground truth together."""

    IOU_SMOOTHING: ClassVar = 1e-6  # added to normalized areas, as in the official code; about one square pixel

    role: str  # "one2one", "one2many", "enc" (encoder proposals) or "dn" (denoising)
    logits: Tensor  # (layers, B, Q, K)
    boxes: Tensor  # (layers, B, Q, 4): cx, cy, w, h, divided by the image size
    targets: Targets
    queries_per_gt: int = 1
    fixed_matches: FixedMatches | None = None  # replaces Hungarian matching

    @property
    def layer_suffixes(self) -> list[str]:
        """The suffix of each layer's loss names, as in the official code."""
        role = "" if self.role == "one2one" else f"_{self.role}"
        return [*(f"_{layer}{role}" for layer in range(len(self.logits) - 1)), role]
