"""Tune score thresholds for the best validation F1, and analyze and visualize the errors at those thresholds."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from detectron2.evaluation import DatasetEvaluator
from detectron2.structures import Boxes, Instances
from detectron2.utils import comm

from align_det.data.datasets.split import Record
from align_det.data.image_io import READ_OPTION_KEYS, read_record
from align_det.evaluation.evaluator import PerImageEvaluator
from align_det.evaluation.matching import IGNORE_FLAGS, GroundTruth, MatchType, match_detections, sort_by_score
from align_det.evaluation.voc_crowdhuman import compute_precision_recall, interpolate_precision, rank_detections
from align_det.utils.file_io import write_image
from align_det.visualization import draw_detections, make_image_grid

DEFAULT_THRESHOLD = 0.3  # for a model whose threshold was never tuned
MIN_OBJECTS = 20  # validation objects that a per-class threshold needs. With fewer, the optimum is mostly noise
THRESHOLDS = np.arange(1, 100) / 100  # two decimals, so that users can type them
RECALLS = np.linspace(0, 1, 101)
UNMATCHED = -1  # the detection of a false negative, or the ground truth of a false positive

_NUM_WORST_IMAGES = 6
_CLASS, _SCORE, _MATCH_TYPE, _GT_INDEX, _BOX = 0, 1, 2, 3, slice(4, 8)  # the columns of `_build_rows`
# The keys of analysis.json are a stored format, independent of the field names of `Analysis`.
_FIELDS_BY_JSON_KEY = {
    "origin": "origin",
    "images": "num_images",
    "threshold": "threshold",
    "classes": "classes",
    "objects": "num_gt_per_class",
    "curves": "pr_curves",
    "confusions": "confusions",
    "worst": "worst_images",
    "own_thresholds": "tuned_thresholds",
    "by_threshold": "threshold_curves",
}


@dataclass(frozen=True)
class ThresholdCurves:
    """Precision, recall and F1 in percent, at each of `THRESHOLDS`."""

    precision: np.ndarray
    recall: np.ndarray
    f1: np.ndarray

    @classmethod
    def from_detections(cls, scores: np.ndarray, is_tp: np.ndarray, num_gt: int) -> Self:
        """Compute the curves from (D,) `scores` in descending order, and their true positive flags."""
        num_kept = np.searchsorted(-scores, -THRESHOLDS, side="right")
        tp = 100 * np.append(0, is_tp.cumsum())[num_kept]
        return cls(tp / np.maximum(num_kept, 1), tp / max(num_gt, 1), 2 * tp / np.maximum(num_kept + num_gt, 1))

    def find_best(self, near: float = DEFAULT_THRESHOLD) -> dict[str, float]:
        """Return the threshold with the best F1, and its metrics. Ties go to the threshold closest to `near`."""
        ties = np.flatnonzero(self.f1 == self.f1.max())
        index = ties[np.abs(THRESHOLDS[ties] - near).argmin()]
        curves = {"threshold": THRESHOLDS, "F1": self.f1, "precision": self.precision, "recall": self.recall}
        return {name: float(values[index]) for name, values in curves.items()}


@dataclass(frozen=True)
class Analysis:
    """The result of `ErrorAnalysis`, at an IoU of 0.5. Confusions and worst images use `class_thresholds`."""

    origin: str
    num_images: int
    threshold: float  # the best global threshold
    classes: list[str]
    num_gt_per_class: list[int]
    pr_curves: list[list[float]]  # each class's precision at RECALLS
    confusions: list[tuple[int, int, int]]  # ground-truth class, predicted class, count
    worst_images: list[dict[str, Any]]  # records, each with "labels" and "detections"
    tuned_thresholds: dict[str, float] = field(default_factory=dict)  # of the classes with MIN_OBJECTS objects
    threshold_curves: dict[str, dict[str, list[float]]] = field(default_factory=dict)  # per-class precision and recall

    @property
    def class_thresholds(self) -> list[float]:
        return [self.tuned_thresholds.get(name, self.threshold) for name in self.classes]

    def to_json(self) -> dict[str, Any]:
        return {key: getattr(self, name) for key, name in _FIELDS_BY_JSON_KEY.items()}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        """Read the entries that `to_json` returns. Older files have no per-class thresholds."""
        return cls(**{name: content[key] for key, name in _FIELDS_BY_JSON_KEY.items() if key in content})


class ErrorAnalysis(PerImageEvaluator):
    """Report the metrics at the best F1. On the main process, `evaluate` also sets `result`."""

    result: Analysis | None = None

    def evaluate_image(self, output: dict[str, Any], record: Record) -> np.ndarray:
        return _build_rows(sort_by_score(output["instances"]), GroundTruth.from_record(record))

    def summarize(self, image_results: dict[int, np.ndarray]) -> dict[str, dict[str, float]]:
        names, records = list(self.dataset.classes), self.dataset.records
        classes, scores, is_tp = rank_detections(list(image_results.values()))
        gt_counts = self.count_gt_per_class()

        best = ThresholdCurves.from_detections(scores, is_tp, gt_counts.sum()).find_best()
        tuned_thresholds, threshold_curves, pr_curves = {}, {}, []
        for class_id, (name, num_gt) in enumerate(zip(names, gt_counts, strict=True)):
            in_class = classes == class_id
            precision, recall = compute_precision_recall(is_tp[in_class], max(num_gt, 1))
            pr_curves.append(interpolate_precision(RECALLS, precision, recall).round(4).tolist())
            curves = ThresholdCurves.from_detections(scores[in_class], is_tp[in_class], num_gt)
            if num_gt:
                threshold_curves[name] = {
                    "precision": curves.precision.round(1).tolist(),
                    "recall": curves.recall.round(1).tolist(),
                }
            if num_gt >= MIN_OBJECTS and np.count_nonzero(gt_counts) > 1:
                tuned_thresholds[name] = curves.find_best(near=best["threshold"])["threshold"]

        thresholds = np.array([tuned_thresholds.get(name, best["threshold"]) for name in names])
        kept = {
            i: rows[rows[:, _SCORE] >= thresholds[rows[:, _CLASS].astype(int)]] for i, rows in image_results.items()
        }
        matches = {i: _build_matches(rows, GroundTruth.from_record(records[i])) for i, rows in kept.items()}
        confusions = Counter((x.gt_class, x.pred_class) for image in matches.values() for x in image)
        error_counts = Counter(i for i, image in matches.items() for x in image if x.gt_class != x.pred_class)
        self.result = Analysis(
            origin=self.dataset.origin,
            num_images=len(image_results),
            threshold=best["threshold"],
            classes=names,
            num_gt_per_class=gt_counts.tolist(),
            pr_curves=pr_curves,
            confusions=[(*pair, count) for pair, count in confusions.items()],
            worst_images=[
                _serialize_image(records[i], kept[i]) for i, _ in error_counts.most_common(_NUM_WORST_IMAGES)
            ],
            tuned_thresholds=tuned_thresholds,
            threshold_curves=threshold_curves,
        )
        return {"best_f1": best | {f"threshold-{name}": value for name, value in tuned_thresholds.items()}}


class DetectionVisualizer(DatasetEvaluator):
    """Draw the detections of the first `max_images` images into `file`. Evaluate `analysis` first, for thresholds."""

    def __init__(self, file: Path, analysis: ErrorAnalysis, max_images: int = 9) -> None:
        self.file, self.analysis = file, analysis
        self.max_images = max_images if comm.is_main_process() else 0
        self.reset()

    def reset(self) -> None:
        self.predictions: list[tuple[dict[str, Any], Instances]] = []

    def process(self, inputs: Sequence[dict[str, Any]], outputs: Sequence[dict[str, Any]]) -> None:
        predictions = [(sample, output["instances"]) for sample, output in zip(inputs, outputs, strict=True)]
        self.predictions += predictions[: self.max_images - len(self.predictions)]

    def evaluate(self) -> None:
        result, classes = self.analysis.result, self.analysis.dataset.classes
        thresholds = torch.tensor(result.class_thresholds if result else [DEFAULT_THRESHOLD] * len(classes))
        images = []
        for sample, detections in self.predictions:
            keep = detections.scores >= thresholds.to(detections.scores.device)[detections.pred_classes]
            images.append(draw_detections(read_record(sample), detections[keep], classes, 480))
        if images:
            write_image(self.file, make_image_grid(images))


def get_class_thresholds(metrics: Mapping[str, float], classes: Sequence[str]) -> list[float]:
    """Return each class's tuned threshold in a checkpoint's `metrics`, or else the global one, or else the default."""
    global_threshold = metrics.get("best_f1/threshold", DEFAULT_THRESHOLD)
    return [metrics.get(f"best_f1/threshold-{name}", global_threshold) for name in classes]


def match_stored_image(image: dict[str, Any]) -> list[tuple[int, int]]:
    """Return the (label index, detection index) pairs of one of `Analysis.worst_images`. Either may be UNMATCHED."""
    annotations = [
        {"category_id": class_id, "bbox": box} | {flag: index in image.get(flag, []) for flag in IGNORE_FLAGS}
        for index, (class_id, *box) in enumerate(image["labels"])
    ]
    gt, table = GroundTruth.from_record({"annotations": annotations}), torch.tensor(image["detections"]).view(-1, 6)
    detections = Instances((0, 0), pred_classes=table[:, 0].long(), scores=table[:, 1], pred_boxes=Boxes(table[:, 2:]))
    return [match[:2] for match in _build_matches(_build_rows(detections, gt), gt)]


class _Match(NamedTuple):
    gt_index: int
    pred_index: int
    gt_class: int
    pred_class: int


def _build_rows(detections: Instances, gt: GroundTruth) -> np.ndarray:
    matches = match_detections(detections, gt)
    return np.column_stack([detections.pred_classes, detections.scores, *matches, detections.pred_boxes.tensor])


def _build_matches(rows: np.ndarray, gt: GroundTruth) -> list[_Match]:
    """Put each object and detection that is not ignored in exactly one match. True positives have priority."""
    gt_classes, matches = gt.classes.tolist(), []
    unmatched_gt = set(np.flatnonzero(~gt.is_ignored).tolist())
    for pred_index in np.argsort(rows[:, _MATCH_TYPE] != MatchType.TP, kind="stable").tolist():
        pred_class, match_type, gt_index = rows[pred_index, [_CLASS, _MATCH_TYPE, _GT_INDEX]].astype(int).tolist()
        if match_type == MatchType.IGNORE:
            continue
        if gt_index in unmatched_gt:
            unmatched_gt.remove(gt_index)
            matches.append(_Match(gt_index, pred_index, gt_classes[gt_index], pred_class))
        else:
            matches.append(_Match(UNMATCHED, pred_index, UNMATCHED, pred_class))
    return matches + [_Match(index, UNMATCHED, gt_classes[index], UNMATCHED) for index in sorted(unmatched_gt)]


def _serialize_image(record: Record, rows: np.ndarray) -> dict[str, Any]:
    annotations = record["annotations"]
    return {key: record[key] for key in ("file_name", "width", "height", *READ_OPTION_KEYS) if key in record} | {
        "labels": [[annotation["category_id"], *map(float, annotation["bbox"])] for annotation in annotations],
        "detections": np.column_stack([rows[:, [_CLASS, _SCORE]], rows[:, _BOX]]).round(3).tolist(),
        **{flag: [i for i, annotation in enumerate(annotations) if annotation.get(flag)] for flag in IGNORE_FLAGS},
    }
