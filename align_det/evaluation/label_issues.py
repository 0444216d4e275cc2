"""Rank the disagreements between a detector and a dataset's labels by the probability of a label error."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from detectron2.structures import Instances
from scipy.ndimage import uniform_filter1d
from scipy.optimize import minimize
from scipy.special import expit
from torch import Tensor
from torchvision.ops import nms

from align_det.data.datasets.split import Split
from align_det.evaluation.matching import MIN_IOU, GroundTruth, compute_ioa, sort_by_score
from align_det.ops.boxes import compute_box_areas, iou

KINDS = ("missing", "spurious", "wrong_class", "misplaced", "duplicate")
MIN_SCORE = 0.1
_MIN_MISPLACED_IOU = 0.1  # from which a label may be intended for a detected object
_PRIOR_COUNT = 3  # pseudo-observations that shrink a class's median score toward the median of all classes
_AREA_WINDOW_FRACTION = 0.1  # of the labels, sorted by area, over which recall is averaged


class LabeledBox(NamedTuple):
    class_id: int
    box: list[float]  # xyxy


@dataclass(frozen=True)
class Suspect:
    image_index: int
    kind: str
    score: float  # in [0, 1]
    label: LabeledBox | None  # None if the object has no label
    suggestion: LabeledBox | None  # None if the label should be removed

    @property
    def subject(self) -> LabeledBox:
        subject = self.label or self.suggestion
        assert subject is not None
        return subject


@dataclass(frozen=True)
class Calibration:
    """Map scores, which vary by method and class, to probabilities. Assumes that most labels are correct."""

    median_scores: np.ndarray  # (num_classes,): of the detections that match a label
    slope: float  # of the log-odds of matching a label, against score / median score
    intercept: float
    label_areas: np.ndarray  # ascending
    recall_by_area: np.ndarray  # smoothed, at each of `label_areas`

    @classmethod
    def fit(cls, images: Sequence[tuple[GroundTruth, Instances]], num_classes: int) -> Self:
        """Fit to each image's ground truth and its detections, without a score threshold."""
        pred_rows, gt_rows = [], []
        for gt, detections in images:
            detections = detections[apply_class_agnostic_nms(detections)]
            is_match = compute_iou_matrix(detections.pred_boxes.tensor, gt.boxes) >= MIN_IOU
            pred_rows.append(np.column_stack([detections.pred_classes, detections.scores, is_match.any(1)]))
            gt_scores = (detections.scores.numpy()[:, None] * is_match).max(0, initial=0)
            gt_rows.append(np.column_stack([gt.classes, gt_scores, compute_box_areas(gt.boxes)])[~gt.is_ignored])
        classes, scores, matched = np.concatenate(pred_rows).T
        gt_classes, gt_scores, gt_areas = np.concatenate(gt_rows).T

        prior = [np.median(scores[matched == 1]) if matched.any() else 1.0] * _PRIOR_COUNT
        medians = np.array([np.median([*scores[(classes == i) & (matched == 1)], *prior]) for i in range(num_classes)])
        slope, intercept = _fit_platt_scaling(scores / medians[classes.astype(int)], matched)

        order = gt_areas.argsort()
        gt_confidence = expit(slope * gt_scores / medians[gt_classes.astype(int)] + intercept)
        recall_by_area = uniform_filter1d(gt_confidence[order], max(20, int(_AREA_WINDOW_FRACTION * len(order))))
        return cls(medians, slope, intercept, gt_areas[order], recall_by_area)

    def compute_confidence(self, detections: Instances) -> np.ndarray:
        """Return the probability that each detection is an object."""
        relative_scores = detections.scores.numpy() / self.median_scores[detections.pred_classes.numpy()]
        return expit(self.slope * relative_scores + self.intercept)

    def estimate_recall(self, boxes: Tensor) -> np.ndarray:
        """Return the probability of detecting an object with the area of each of the (G, 4) `boxes`."""
        return np.interp(compute_box_areas(boxes).numpy(), self.label_areas, self.recall_by_area)


def find_suspects(split: Split, detections: Sequence[Instances]) -> list[Suspect]:
    """Return the suspects by descending score. Each label appears at most once, with its most probable kind.

    Args:
        split: the labeled images.
        detections: one entry per record, without a score threshold.
    """
    images = list(zip(map(GroundTruth.from_record, split.records), map(sort_by_score, detections), strict=True))
    calibration = Calibration.fit(images, len(split.classes))
    audits = (_ImageAudit(index, *image, calibration) for index, image in enumerate(images))
    return sorted((suspect for audit in audits for suspect in audit.iter_suspects()), key=lambda x: -x.score)


def apply_class_agnostic_nms(detections: Instances) -> Tensor:
    return nms(detections.pred_boxes.tensor, detections.scores, MIN_IOU)


def compute_iou_matrix(boxes1: Tensor, boxes2: Tensor) -> np.ndarray:
    return iou(boxes1.double().unsqueeze(1), boxes2).nan_to_num().numpy()


def _fit_platt_scaling(values: np.ndarray, targets: np.ndarray) -> tuple[float, float]:
    """Fit a logistic slope and intercept. A synthetic negative at 0 and positive at 1 ensure both outcomes."""
    values, signs = np.append(values, [0, 1]), np.append(2 * targets - 1, [-1, 1])

    def compute_loss(params: np.ndarray) -> float:
        return np.logaddexp(0, -signs * (params[0] * values + params[1])).mean()

    return tuple(minimize(compute_loss, [5, -2.5], bounds=[(1, 20), (-20, 0)]).x)


class _Finding(NamedTuple):
    kind: str
    score: float
    pred_index: int | None = None  # the detection that provides the suggestion


class _ImageAudit:
    """Compare one image's D detections with its G labels. Each `_score_*` method tests for one kind of label error."""

    def __init__(self, image_index: int, gt: GroundTruth, detections: Instances, calibration: Calibration) -> None:
        self.image_index, self.gt, self.boxes = image_index, gt, detections.pred_boxes.tensor
        self.classes, self.scores = detections.pred_classes.numpy(), detections.scores.numpy()
        self.confidence = calibration.compute_confidence(detections)  # (D,)
        self.expected_recall = calibration.estimate_recall(gt.boxes)  # (G,)

        self.ious = compute_iou_matrix(self.boxes, gt.boxes)  # (D, G)
        self.is_on_label = self.ious >= MIN_IOU  # (D, G)
        self.same_class = self.classes[:, None] == gt.classes  # (D, G)
        is_match = self.is_on_label & self.same_class  # (D, G)
        self.is_matched = is_match.any(1)  # (D,)
        self.gt_scores = (self.scores[:, None] * is_match).max(0, initial=0)  # (G,)
        self.gt_confidence = (self.confidence[:, None] * is_match).max(0, initial=0)  # (G,)
        self.gt_quality = (self.confidence[:, None] * self.ious * self.same_class).max(0, initial=0)  # (G,)

        is_in_crowd = (compute_ioa(self.boxes.unsqueeze(1), gt.boxes) >= MIN_IOU) & gt.is_crowd
        self.is_unlabeled = np.isin(np.arange(len(detections)), apply_class_agnostic_nms(detections))  # (D,)
        self.is_unlabeled &= ~(self.is_on_label | is_in_crowd).any(1)

    def iter_suspects(self) -> Iterator[Suspect]:
        is_missing = self.is_unlabeled.copy()
        for gt_index in np.flatnonzero(~self.gt.is_ignored).tolist():
            findings = [self._score_spurious(gt_index), self._score_duplicate(gt_index)]
            if len(self.scores):
                findings += [self._score_wrong_class(gt_index), self._score_misplaced(gt_index)]
            kind, score, pred_index = max(findings, key=lambda finding: finding.score)
            if score < MIN_SCORE:
                continue
            label, suggestion = LabeledBox(int(self.gt.classes[gt_index]), self.gt.boxes[gt_index].tolist()), None
            if kind == "wrong_class":
                suggestion = LabeledBox(int(self.classes[pred_index]), label.box)
            elif kind == "misplaced":
                suggestion = LabeledBox(label.class_id, self.boxes[pred_index].tolist())
                is_missing[pred_index] = False
            yield Suspect(self.image_index, kind, float(score), label, suggestion)

        # Discount by IoU: a detection that overlaps a label often covers part of that object, or it and a neighbor.
        scores = is_missing * self.confidence * (1 - self.ious.max(1, initial=0))
        for pred_index in np.flatnonzero(scores >= MIN_SCORE).tolist():
            suggestion = LabeledBox(int(self.classes[pred_index]), self.boxes[pred_index].tolist())
            yield Suspect(self.image_index, "missing", float(scores[pred_index]), None, suggestion)

    def _score_spurious(self, gt_index: int) -> _Finding:
        """Test that no detection overlaps the label, although recall is high for its area."""
        max_confidence = (self.confidence * (self.ious[:, gt_index] >= 0.3)).max(initial=0)
        return _Finding("spurious", (1 - max_confidence) * self.expected_recall[gt_index] ** 2 * 0.9)

    def _score_duplicate(self, gt_index: int) -> _Finding:
        """Test that another label has nearly the same box, and fits the detections better."""
        gt, quality = self.gt, self.gt_quality
        gt_ious = compute_iou_matrix(gt.boxes[gt_index : gt_index + 1], gt.boxes)[0] * ~gt.is_crowd
        is_earlier = np.arange(len(quality)) < gt_index
        is_better = (quality > quality[gt_index]) | ((quality == quality[gt_index]) & is_earlier)
        similarity = np.interp(gt_ious, [0.5, 0.7, 1], [0, 0.85, 1])
        # Objects of two classes, such as a rider and a bicycle, can have the same box. Then both are detected.
        same_object = np.where(gt.classes == gt.classes[gt_index], 1, 1 - self.gt_confidence[gt_index])
        return _Finding("duplicate", (similarity * is_better * same_object).max())

    def _score_wrong_class(self, gt_index: int) -> _Finding:
        """Test that an unmatched detection of another class outscores the detections of the label's class."""
        confidence = self.confidence * self.is_on_label[:, gt_index] * ~self.is_matched
        best = int(confidence.argmax())
        margin = max(0, 1 - (self.gt_scores[gt_index] / max(self.scores[best], 1e-6)) ** 2)
        return _Finding("wrong_class", confidence[best] * margin, best)

    def _score_misplaced(self, gt_index: int) -> _Finding:
        """Test that no detection matches the label, and that an unlabeled object of its class overlaps it."""
        is_near = self.ious[:, gt_index] >= _MIN_MISPLACED_IOU
        confidence = self.confidence * self.is_unlabeled * self.same_class[:, gt_index] * is_near
        best = int(confidence.argmax())
        return _Finding("misplaced", (1 - (1 - confidence[best]) ** 2) * (1 - self.gt_confidence[gt_index]), best)
