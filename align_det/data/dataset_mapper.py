"""Map a dataset record to a model input: the augmented image, its boxes and its instance masks."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np
import torch
from detectron2.data import transforms as T
from detectron2.structures import BitMasks, Boxes, Instances, PolygonMasks
from pycocotools import mask as rle
from torch import Tensor

from align_det.data.datasets.split import Record, Split
from align_det.data.image_io import read_record
from align_det.errors import UserError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DatasetMapper:
    """Read and augment a record's image, and return a sample in Detectron2's format."""

    augmentations: Sequence[T.Augmentation]
    image_format: str  # the model's channel order, "RGB" or "BGR"
    with_labels: bool
    with_masks: bool = False
    min_visible_fraction: float = 0.0  # drop a box if a smaller fraction of its area remains inside the image

    def __call__(self, record: Record) -> dict[str, Any]:
        image, transform = apply_augmentations(read_record(record), self.augmentations, self.image_format)
        sample = {key: value for key, value in record.items() if key != "annotations"} | {"image": image}
        if self.with_labels:
            sample |= self.transform_annotations(record, transform, (image.shape[1], image.shape[2]))
        return sample

    def transform_annotations(
        self, record: Record, transform: T.Transform, image_size: tuple[int, int]
    ) -> dict[str, Instances]:
        """Return the "instances" and any "ignored" regions in the transformed image of (height, width) `image_size`."""
        targets = {"instances": self._build_instances(get_training_annotations(record), record, transform, image_size)}
        if regions := [annotation for annotation in record["annotations"] if annotation.get("ignore")]:
            targets["ignored"] = self._build_instances(regions, record, transform, image_size)
        return targets

    def _build_instances(
        self, annotations: list[dict[str, Any]], record: Record, transform: T.Transform, image_size: tuple[int, int]
    ) -> Instances:
        xyxy = np.array([annotation["bbox"] for annotation in annotations], dtype=np.float64).reshape(-1, 4)
        boxes = Boxes(torch.from_numpy(transform.apply_box(xyxy.clip(0, [record["width"], record["height"]] * 2))))
        unclipped_area = boxes.area()
        boxes.clip(image_size)
        classes = torch.tensor([annotation["category_id"] for annotation in annotations], dtype=torch.int64)
        keep = boxes.nonempty(threshold=1e-5) & (boxes.area() >= self.min_visible_fraction * unclipped_area)
        instances = Instances(image_size, gt_boxes=boxes, gt_classes=classes)
        if self.with_masks:
            instances.gt_masks = transform_masks(annotations, record, transform)
        return instances[keep]


def apply_augmentations(
    pixels: np.ndarray, augmentations: Sequence[T.Augmentation], image_format: str
) -> tuple[Tensor, T.Transform]:
    """Augment (H, W, 3) RGB `pixels`. Return a (3, H, W) tensor in `image_format`, and the applied transform."""
    aug_input = T.AugInput(pixels)
    transform = T.AugmentationList(augmentations)(aug_input)
    image = cv2.cvtColor(aug_input.image, cv2.COLOR_RGB2BGR) if image_format == "BGR" else aug_input.image
    return torch.from_numpy(np.require(image, requirements=["C", "W"])).permute(2, 0, 1), transform


def get_training_annotations(record: Record) -> list[dict[str, Any]]:
    return [annotation for annotation in record["annotations"] if not annotation.get("iscrowd")]


def remove_masks(split: Split) -> Split:
    """Remove the masks in place, since they take most of a dataset's memory."""
    for record in split.records:
        for annotation in record["annotations"]:
            annotation.pop("segmentation", None)
    return split


def filter_by_masks(split: Split) -> Split:
    """Return a split with only the annotations that have a valid polygon or RLE mask."""
    records = []
    for record in split.records:
        sanitized = [x | {"segmentation": _sanitize_mask(x.get("segmentation"))} for x in record["annotations"]]
        records.append(record | {"annotations": [x for x in sanitized if x["segmentation"]]})
    filtered = replace(split, records=records, has_masks=True)
    if not filtered.num_boxes:
        raise UserError(f'{split.origin}: has no masks. Use COCO JSON with "segmentation", or a box-only config.')
    if num_skipped := split.num_boxes - filtered.num_boxes:
        logger.warning("%s: skipped %d of %d objects that have no mask.", split.origin, num_skipped, split.num_boxes)
    return filtered


def transform_masks(
    annotations: Sequence[dict[str, Any]], record: Record, transform: T.Transform
) -> PolygonMasks | BitMasks:
    """Transform the masks. If all are polygons they stay polygons, which transform exactly and cheaply."""
    masks = [annotation["segmentation"] for annotation in annotations]
    if all(isinstance(mask, list) for mask in masks):
        points = [[np.array(polygon, dtype=np.float64).reshape(-1, 2) for polygon in mask] for mask in masks]
        return PolygonMasks([[polygon.ravel() for polygon in transform.apply_polygons(mask)] for mask in points])
    bitmasks = [transform.apply_segmentation(np.ascontiguousarray(_decode_mask(mask, record))) for mask in masks]
    return BitMasks(torch.from_numpy(np.stack(bitmasks)))


def _sanitize_mask(mask: Any) -> Any:
    if isinstance(mask, list):
        return [coords for coords in mask if isinstance(coords, list) and len(coords) >= 6 and len(coords) % 2 == 0]
    return mask if isinstance(mask, dict) and "counts" in mask else None


def _decode_mask(mask: Any, record: Record) -> np.ndarray:
    if isinstance(mask, list):
        return rle.decode(rle.merge(rle.frPyObjects(mask, record["height"], record["width"])))
    return rle.decode(rle.frPyObjects(mask, *mask["size"]) if isinstance(mask["counts"], list) else mask)
