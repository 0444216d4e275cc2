"""Match one image's detections to its ground truth at an IoU of 0.5, by the Pascal VOC protocol."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Self

import numpy as np
import torch
from detectron2.structures import Instances
from torch import Tensor

from align_det.data.datasets.split import Record
from align_det.ops.boxes import compute_box_areas, compute_intersection, iou

MIN_IOU = 0.5
IGNORE_FLAGS = ("iscrowd", "difficult")  # such an annotation yields no true positive, false positive or false negative


class MatchType(IntEnum):
    IGNORE = -1  # on a difficult object or in a crowd region
    FP = 0
    TP = 1
    DUPLICATE = 2  # its object has a higher-scoring detection


@dataclass(frozen=True)
class GroundTruth:
    boxes: Tensor  # (G, 4)
    classes: np.ndarray  # (G,)
    is_crowd: np.ndarray  # (G,)
    is_ignored: np.ndarray  # (G,): has one of IGNORE_FLAGS

    @classmethod
    def from_record(cls, record: Record) -> Self:
        annotations = record["annotations"]
        boxes = torch.tensor([x["bbox"] for x in annotations], dtype=torch.float64).view(-1, 4)
        is_crowd, is_difficult = (np.array([bool(x.get(key)) for x in annotations], bool) for key in IGNORE_FLAGS)
        return cls(boxes, np.array([x["category_id"] for x in annotations], int), is_crowd, is_crowd | is_difficult)


def sort_by_score(detections: Instances) -> Instances:
    """Return the boxes, scores and classes on the CPU, by descending score."""
    fields = {name: detections.get(name) for name in ("pred_boxes", "scores", "pred_classes")}
    return Instances(detections.image_size, **fields)[detections.scores.argsort(descending=True, stable=True)].to("cpu")


def match_detections(detections: Instances, gt: GroundTruth) -> tuple[np.ndarray, np.ndarray]:
    """Return the (D,) `MatchType` and the (D,) ground-truth index, or -1, of `detections` sorted by descending score.

    A detection can match only its highest-IoU box, even if that box is already matched and another is not.
    A false positive has the index of any box of another class that it overlaps.
    """
    boxes = detections.pred_boxes.tensor.double().unsqueeze(1)
    ious = iou(boxes, gt.boxes).numpy()
    same_class = detections.pred_classes.numpy()[:, None] == gt.classes
    gt_index = _find_best_match(ious * same_class)
    any_class_index = _find_best_match(ious * ~gt.is_ignored)
    crowd_index = _find_best_match(compute_ioa(boxes, gt.boxes) * (same_class & gt.is_crowd))

    match_types = np.full(len(detections), MatchType.DUPLICATE)
    _, first_per_gt = np.unique(gt_index, return_index=True)
    match_types[first_per_gt] = MatchType.TP
    match_types[gt_index < 0] = MatchType.FP
    match_types[(gt_index < 0) & (crowd_index >= 0)] = MatchType.IGNORE
    match_types[np.isin(gt_index, np.flatnonzero(gt.is_ignored))] = MatchType.IGNORE
    return match_types, np.where(gt_index >= 0, gt_index, any_class_index)


def compute_ioa(boxes: Tensor, regions: Tensor) -> np.ndarray:
    """Return the (D, G) intersections of (D, 1, 4) `boxes` with (G, 4) `regions`, over the areas of `boxes`."""
    return (compute_intersection(boxes, regions) / compute_box_areas(boxes)).numpy()


def _find_best_match(overlaps: np.ndarray) -> np.ndarray:
    """Return each row's argmax, or -1 if its maximum is below MIN_IOU."""
    return np.column_stack([np.full(len(overlaps), np.nextafter(MIN_IOU, 0)), np.nan_to_num(overlaps)]).argmax(1) - 1
