"""Pascal VOC AP and CrowdHuman miss rate, from precision-recall curves at an IoU of 0.5."""

from typing import Any

import numpy as np
import torch
from scipy.integrate import trapezoid

from align_det.data.datasets.split import Record
from align_det.evaluation.evaluator import PerImageEvaluator
from align_det.evaluation.matching import MIN_IOU, GroundTruth, MatchType, match_detections, sort_by_score
from align_det.ops.boxes import compute_box_areas, compute_intersection, iou

_FALSE_POSITIVES_PER_IMAGE = (0.01, 0.0178, 0.0316, 0.0562, 0.1, 0.1778, 0.3162, 0.5623, 1.0)


class VOCEvaluator(PerImageEvaluator):
    """Compute mAP at an IoU of 0.5, with all-point interpolation and with VOC 2007's 11-point interpolation."""

    def evaluate_image(self, output: dict[str, Any], record: Record) -> np.ndarray:
        detections = sort_by_score(output["instances"])
        match_types, _ = match_detections(detections, GroundTruth.from_record(record))
        return np.column_stack([detections.pred_classes, detections.scores, match_types])

    def summarize(self, image_results: dict[int, np.ndarray]) -> dict[str, dict[str, float]]:
        classes, _, is_tp = rank_detections(list(image_results.values()))
        class_aps = []
        for class_id, num_gt in enumerate(self.count_gt_per_class()):
            if num_gt:
                precision, recall = compute_precision_recall(is_tp[classes == class_id], num_gt)
                ap = np.diff(recall, prepend=0) @ interpolate_precision(recall, precision, recall)
                class_aps.append([ap, interpolate_precision(np.arange(0, 1.1, 0.1), precision, recall).mean()])
        means = 100 * np.mean(class_aps or [[0, 0]], axis=0)
        return {"voc": dict(zip(["AP50", "AP50_2007"], means.tolist(), strict=True))}


class CrowdHumanEvaluator(PerImageEvaluator):
    """Compute the log-average miss rate MR^-2 (lower is better), AP and recall in percent, as cvpods does."""

    def evaluate_image(self, output: dict[str, Any], record: Record) -> np.ndarray:
        detections, gt = sort_by_score(output["instances"]), GroundTruth.from_record(record)
        limits = torch.tensor([record["width"] - 1, record["height"] - 1, record["width"], record["height"]])
        boxes = detections.pred_boxes.tensor.double().clamp(min=0).minimum(limits).unsqueeze(1)
        gt_boxes, is_ignored = gt.boxes.clamp(min=0).minimum(limits), torch.from_numpy(gt.is_ignored)
        ignored_ioas = compute_intersection(boxes, gt_boxes[is_ignored]) / (compute_box_areas(boxes) + 1e-6)
        iou_matrix, match_types = iou(boxes, gt_boxes[~is_ignored], smoothing=1e-6).numpy(), []
        for ious, is_in_ignored in zip(iou_matrix, (ignored_ioas > MIN_IOU).any(1).tolist(), strict=True):
            if ious.max(initial=0) > MIN_IOU:
                iou_matrix[:, ious.argmax()] = 0
                match_types.append(MatchType.TP)
            else:
                match_types.append(MatchType.IGNORE if is_in_ignored else MatchType.FP)
        return np.column_stack([detections.pred_classes, detections.scores, match_types])

    def summarize(self, image_results: dict[int, np.ndarray]) -> dict[str, dict[str, float]]:
        *_, is_tp = rank_detections(list(image_results.values()))
        if not len(is_tp):
            return {"crowdhuman": {"MR": 100.0, "AP": 0.0, "recall": 0.0}}
        precision, recall = compute_precision_recall(is_tp, max(1, self.count_gt_per_class().sum()))
        ranks = np.searchsorted((~is_tp).cumsum() / len(self.dataset.records), _FALSE_POSITIVES_PER_IMAGE)
        miss_rate = (1 - recall[ranks.clip(max=len(is_tp) - 1)]).prod() ** (1 / len(ranks))
        metrics = {"MR": miss_rate, "AP": trapezoid(precision, recall), "recall": recall[-1]}
        return {"crowdhuman": {name: 100 * float(value) for name, value in metrics.items()}}


def rank_detections(image_rows: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sort rows of (class, score, match type, ...) by descending score. Return the unignored (classes, scores, TP)."""
    rows = np.concatenate([np.empty((0, 3)), *(rows[:, :3] for rows in image_rows)])
    rows = rows[rows[:, 2] != MatchType.IGNORE]
    classes, scores, match_types = rows[np.argsort(-rows[:, 1], kind="stable")].T
    return classes, scores, match_types == MatchType.TP


def compute_precision_recall(is_tp: np.ndarray, num_gt: int) -> tuple[np.ndarray, np.ndarray]:
    return is_tp.cumsum() / np.arange(1, len(is_tp) + 1), is_tp.cumsum() / num_gt


def interpolate_precision(recall_levels: np.ndarray, precision: np.ndarray, recall: np.ndarray) -> np.ndarray:
    """Return the maximum precision at or above each of `recall_levels`, and 0 for a level that is never reached."""
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    return np.append(envelope, 0)[np.searchsorted(recall, recall_levels)]
