"""Collation of Detectron2 samples into a detector's input tensors.

Shapes: B images, padded at the right and bottom to H x W pixels; G box slots; K classes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import torch
import torch.nn.functional as F
from detectron2.structures import Instances
from torch import Tensor
from torch.utils._pytree import tree_map_only

from align_det.ops.tracing import get_image_shapes, sizes_to_tensor
from align_det.structures import Targets, tensor_dataclass

# Detectron2's format: "image" is (3, h, w) in 0..255, "instances" its ground truth and "ignored" its ignore regions.
# A sample without "instances" is unlabeled, and may have a "strong_image" and the affine map "weak_to_strong".
Sample = dict[str, Any]
Tensors = TypeVar("Tensors")

BUCKET_DIVISIBILITY = 32
_BUCKETS_PER_SHORT_SIDE = 6  # so that the aspect ratios 4:3, 3:2 and the maximum of 5:3 each fit a bucket exactly
_SLOT_BUCKETS = (16, 64, 256)  # larger counts use multiples of the last


@dataclass(frozen=True)
class PaddingPolicy:
    """Chooses a batch's padded size and number of box slots. By default, both are the minimum that fits.

    Args:
        divisibility: the padded height and width are multiples of it.
        short_side: the nominal short side. If given, shapes are bucketed so that a CUDA graph can be captured for
            each: the padded size grows in sixths of `short_side`, and the slot count follows `_SLOT_BUCKETS`.
    """

    divisibility: int = 1
    short_side: int | None = None

    def get_padded_size(self, images: Sequence[Tensor]) -> tuple[int, int]:
        """Return the padded (height, width) for (3, h, w) `images`."""
        height, width = (max(image.shape[axis] for image in images) for axis in (1, 2))
        return self._get_padded_side(height), self._get_padded_side(width)

    def get_num_box_slots(self, num_boxes: int) -> int:
        if self.short_side is None:
            return max(num_boxes, 1)
        return next((size for size in _SLOT_BUCKETS if size >= num_boxes), _round_up(num_boxes, _SLOT_BUCKETS[-1]))

    def _get_padded_side(self, side: int) -> int:
        if self.short_side is None:
            return _round_up(side, self.divisibility)
        divisor = math.lcm(self.divisibility, BUCKET_DIVISIBILITY)
        lower_bound = _round_up(side, divisor) - divisor  # the largest multiple of `divisor` below `side`
        bucket = lower_bound * _BUCKETS_PER_SHORT_SIDE // self.short_side + 1
        return _round_up(math.ceil(bucket * self.short_side / _BUCKETS_PER_SHORT_SIDE), divisor)


@tensor_dataclass
class ImageBatch:
    pixels: Tensor  # (B, H, W, 3) in 0..255, usually uint8
    sizes: Tensor  # (B, 2): width and height before padding

    @classmethod
    def from_tensors(cls, images: Sequence[Tensor], padded_size: tuple[int, int]) -> Self:
        """Pad (3, h, w) `images` to `padded_size` (height, width), and stack them."""
        height, width = padded_size
        if not images:
            return cls(torch.zeros(0, height, width, 3, dtype=torch.uint8), torch.zeros(0, 2, dtype=torch.int64))
        padded = [F.pad(x.permute(1, 2, 0), (0, 0, 0, width - x.shape[2], 0, height - x.shape[1])) for x in images]
        return cls(torch.stack(padded).contiguous(), sizes_to_tensor([(x.shape[2], x.shape[1]) for x in images]))

    def __len__(self) -> int:
        return len(self.pixels)

    def normalize(self, mean: Tensor, std: Tensor) -> Tensor:
        """Return the backbone's input: (B, 3, H, W), channels-last, and 0 on the padding."""
        rows, columns = (torch.arange(self.pixels.shape[axis], device=self.pixels.device) for axis in (1, 2))
        is_padding_row, is_padding_column = rows >= self.sizes[:, 1:], columns >= self.sizes[:, :1]
        is_padding = is_padding_row[:, :, None, None] | is_padding_column[:, None, :, None]
        return ((self.pixels - mean.flatten()) / std.flatten()).masked_fill(is_padding, 0).permute(0, 3, 1, 2)

    def unpad(self) -> list[Tensor]:
        """Return each image as a (3, h, w) view."""
        shapes = get_image_shapes(self.sizes)
        return [self.pixels[i, :height, :width].permute(2, 0, 1) for i, (height, width) in enumerate(shapes)]


@tensor_dataclass
class UnlabeledViews:
    """The weakly augmented images for the teacher and, after the burn-in, the strongly augmented for the student."""

    weak: ImageBatch
    strong: ImageBatch | None
    weak_to_strong: Tensor | None  # (B, 2, 3): affine maps between their pixel coordinates


@tensor_dataclass
class Batch:
    """The input of one forward and backward pass."""

    images: ImageBatch  # the labeled images; a semi-supervised batch may have none
    targets: Targets
    ignored: Targets | None = None  # ignore regions: assigned like gt boxes, but their locations get no loss
    unlabeled: UnlabeledViews | None = None
    masks: list[Any] | None = None  # one Detectron2 PolygonMasks or BitMasks per image
    class_scores: Tensor | None = None  # (B, G, K) soft labels for `all_boxes`. If set, no box is ignored

    @classmethod
    def from_samples(cls, samples: Sequence[Sample], padding: PaddingPolicy = PaddingPolicy()) -> Self:
        labeled = [sample for sample in samples if "instances" in sample]
        unlabeled = [sample for sample in samples if "instances" not in sample]
        weak = [sample["image"] for sample in unlabeled]
        strong = [sample["strong_image"] for sample in unlabeled if "strong_image" in sample]
        all_images = [*(sample["image"] for sample in labeled), *weak, *strong]

        def pad_images(images: Sequence[Tensor]) -> ImageBatch:
            # With bucketing, all groups use one padded size: separate sizes would multiply the number of shapes.
            padded_size = padding.get_padded_size(images if images and not padding.short_side else all_images)
            return ImageBatch.from_tensors(images, padded_size)

        def pad_targets(instances: Sequence[Instances]) -> Targets:
            num_slots = padding.get_num_box_slots(max(map(len, instances), default=0))
            return Targets.from_instances(instances, padding.divisibility, num_slots)

        gt_instances = [sample["instances"] for sample in labeled]
        batch = cls(pad_images([sample["image"] for sample in labeled]), pad_targets(gt_instances))
        if any("ignored" in sample for sample in labeled):
            batch = replace(batch, ignored=pad_targets([x.get("ignored", x["instances"][:0]) for x in labeled]))
        if any(x.has("gt_masks") for x in gt_instances):
            batch = replace(batch, masks=[x.get_fields().get("gt_masks") for x in gt_instances])
        if strong:
            matrices = torch.stack([sample["weak_to_strong"] for sample in unlabeled]).float()
            return replace(batch, unlabeled=UnlabeledViews(pad_images(weak), pad_images(strong), matrices))
        return replace(batch, unlabeled=UnlabeledViews(pad_images(weak), None, None)) if weak else batch

    def __len__(self) -> int:
        return len(self.images) + (len(self.unlabeled.weak) if self.unlabeled else 0)

    @property
    def all_boxes(self) -> Targets:
        """The slots of `targets`, followed by those of `ignored`."""
        return self.targets if self.ignored is None else self.targets.concat(self.ignored)

    def to_labeled_samples(self) -> list[Sample]:
        """Convert the labeled images to Detectron2's format. This causes a host-device sync."""
        gt_instances = self.targets.to_instances()
        for instances, masks in zip(gt_instances, self.masks or [], strict=False):
            if masks is not None:
                instances.gt_masks = masks.to(self.targets.boxes.device)
        return [{"image": image, "instances": x} for image, x in zip(self.images.unpad(), gt_instances, strict=True)]


@dataclass(frozen=True)
class IterationBatch:
    """One rank's data for one training iteration."""

    micro_batches: list[Batch]  # their gradients are accumulated
    file_names: list[str]  # for error messages

    @classmethod
    def from_samples(
        cls, samples: Sequence[Sample], padding: PaddingPolicy = PaddingPolicy(), micro_batch_size: int | None = None
    ) -> Self:
        count = math.ceil(len(samples) / (micro_batch_size or len(samples)))
        micro_batches = [Batch.from_samples(samples[index::count], padding) for index in range(count)]
        return cls(micro_batches, [str(sample["file_name"]) for sample in samples if "file_name" in sample])

    def pin_memory(self) -> Self:  # called by the DataLoader's pinning thread
        return replace(self, micro_batches=tree_map_only(Tensor, Tensor.pin_memory, self.micro_batches))


def to_device(tensors: Tensors, device: torch.device) -> Tensors:
    """Move every tensor in a pytree to `device`. The copy blocks only if `device` is the CPU."""
    return tree_map_only(Tensor, lambda tensor: tensor.to(device, non_blocking=device.type != "cpu"), tensors)


def _round_up(value: int, divisor: int) -> int:
    return (value + divisor - 1) // divisor * divisor
