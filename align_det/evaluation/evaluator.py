"""The evaluators' base class, the monitored metric, and the detection limits that evaluation needs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from detectron2.data.datasets.builtin_meta import COCO_CATEGORIES
from detectron2.evaluation import DatasetEvaluator
from detectron2.utils import comm

from align_det.data.datasets.split import Record, Split
from align_det.errors import UserError, check_choice
from align_det.evaluation.matching import GroundTruth
from align_det.modeling import DetectionModel
from align_det.modeling.meta_arch.base import Limits

COCO_IDS = {category["name"]: category["id"] for category in COCO_CATEGORIES if category["isthing"]}
COCO_LIMIT = 100
NO_LIMIT = 2**31 - 1
CANDIDATES_PER_DETECTION = 20  # many anchors predict each object, and high-scoring objects must not fill the top-k
_DETECTIONS_PER_OBJECT = 1.5  # some duplicates and false positives outscore the lowest-scoring objects
# Keyed by a metric's full name, or else by its task. None marks a value that does not measure model quality.
_METRIC_MODES = {
    **dict.fromkeys(["bbox", "segm", "voc", "crowdhuman", "alignment", "best_f1"], "max"),
    **dict.fromkeys(["crowdhuman/MR", "alignment/duplicate", "alignment/wrong", "validation"], "min"),
    "best_f1/threshold": None,
}


class PerImageEvaluator(DatasetEvaluator):
    """Reduce each output to a small result against the `dataset` record with its `image_id`, then summarize."""

    def __init__(self, *, dataset: Split) -> None:
        self.dataset = dataset
        self.image_indices = {record["image_id"]: index for index, record in enumerate(dataset.records)}
        self.reset()

    def reset(self) -> None:
        self.image_results: dict[int, Any] = {}

    def process(self, inputs: Sequence[dict[str, Any]], outputs: Sequence[dict[str, Any]]) -> None:
        for sample, output in zip(inputs, outputs, strict=True):
            index = self.image_indices[sample["image_id"]]
            self.image_results[index] = self.evaluate_image(output, self.dataset.records[index])

    def evaluate(self) -> dict[str, dict[str, float]]:
        results = {index: result for shard in comm.gather(self.image_results) for index, result in shard.items()}
        return self.summarize(dict(sorted(results.items()))) if comm.is_main_process() else {}

    def evaluate_image(self, output: dict[str, Any], record: Record) -> Any:
        """Return a picklable result for the model's `output` on the image of `record`."""
        raise NotImplementedError

    def summarize(self, image_results: dict[int, Any]) -> dict[str, dict[str, float]]:
        """Compute the metrics from all ranks' results, keyed by record index. Runs only on the main process."""
        raise NotImplementedError

    def count_gt_per_class(self) -> np.ndarray:
        classes = [gt.classes[~gt.is_ignored] for gt in map(GroundTruth.from_record, self.dataset.records)]
        return np.bincount(np.concatenate(classes), minlength=len(self.dataset.classes))


@dataclass(frozen=True)
class MetricMonitor:
    metric: str
    mode: str  # "max" or "min"
    is_assumed: bool = False  # an unknown metric defaults to "max", as in Detectron2

    @classmethod
    def from_config(cls, metric: str, mode: str | None) -> Self:
        """Build from `train.best_metric` and `train.best_mode`. A `mode` of None is inferred from the metric's name."""
        if mode is not None:
            check_choice("train.best_mode", mode, ["max", "min"])
            return cls(metric, mode)
        name = str(metric).removeprefix("student/").removeprefix("teacher/")
        if name.startswith("best_f1/threshold-"):
            name = "best_f1/threshold"
        key = name if name in _METRIC_MODES else name.partition("/")[0]
        if key not in _METRIC_MODES:
            return cls(metric, "max", is_assumed=True)
        if (mode := _METRIC_MODES[key]) is None:
            raise UserError(f"train.best_metric is {metric}, which does not measure model quality. Use bbox/AP.")
        return cls(metric, mode)

    def is_improvement(self, metrics: Mapping[str, float], best: Mapping[str, float]) -> bool:
        """Return whether `metrics` are at least as good as `best`, which may be empty."""
        if self.mode == "min":
            return metrics[self.metric] <= best.get(self.metric, math.inf)
        return metrics[self.metric] >= best.get(self.metric, -math.inf)


def count_max_objects(split: Split) -> int:
    return max((sum(not x.get("iscrowd") for x in record["annotations"]) for record in split.records), default=0)


def compute_max_detections(split: Split) -> int:
    """Return a multiple of 100 that covers the most crowded image. COCO keeps the 100 of its published results."""
    max_objects = count_max_objects(split)
    if max_objects <= COCO_LIMIT and set(split.classes) == set(COCO_IDS):
        return COCO_LIMIT
    return COCO_LIMIT * max(1, math.ceil(_DETECTIONS_PER_OBJECT * max_objects / COCO_LIMIT))


def get_model_limits(model: DetectionModel) -> Limits | None:
    """Return None for a third-party model that does not expose its limits."""
    try:
        return model.limits
    except UserError:
        return None


def replace_max_detections(limits: Limits, max_detections: int) -> Limits:
    """Set `max_detections`. An increase also raises `max_candidates`, and a decrease keeps the same candidates."""
    if max_detections > limits.max_detections:
        max_candidates = min(CANDIDATES_PER_DETECTION * max_detections, NO_LIMIT)
        limits = replace(limits, max_candidates=max(limits.max_candidates, max_candidates))
    return replace(limits, max_detections=max_detections)


def raise_min_score(limits: Limits, threshold: float) -> Limits:
    """Drop scores below `threshold` before NMS. The result is the same, since a box never suppresses a higher score."""
    min_score = float(np.nextafter(np.float32(threshold), np.float32(0)))  # models test score > min_score
    return replace(limits, min_score=max(limits.min_score, min_score))
