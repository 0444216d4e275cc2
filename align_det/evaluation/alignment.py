"""Measure the alignment of classification scores with localization quality, as in TOOD (Feng et al., 2021)."""

from typing import Any

import numpy as np
import torch
from scipy.stats import rankdata

from align_det.data.datasets.split import Record
from align_det.evaluation.error_analysis import ThresholdCurves
from align_det.evaluation.evaluator import PerImageEvaluator
from align_det.evaluation.matching import GroundTruth, MatchType, match_detections, sort_by_score
from align_det.evaluation.voc_crowdhuman import rank_detections
from align_det.structures import Candidates

_CORRELATION_TOP_K, _IOU_TOP_K = 50, 10
_COUNT_METRICS = {"correct": MatchType.TP, "duplicate": MatchType.DUPLICATE, "wrong": MatchType.FP}


class AlignmentEvaluator(PerImageEvaluator):
    """Compute TOOD's alignment metrics. An object's candidates are the pre-NMS predictions that overlap it the most.

    rank_correlation: Spearman's correlation, in percent, of score and IoU over an object's top 50 candidates by score.
    top10_iou: the mean IoU, in percent, of its top 10. Both are means over objects, and need the "candidates" output.
    correct, duplicate, wrong: counts of final detections at an IoU of 0.5. They use the score threshold with the best
        F1, because scores are not comparable between methods.
    """

    def evaluate_image(self, output: dict[str, Any], record: Record) -> dict[str, np.ndarray]:
        detections, gt = sort_by_score(output["instances"]), GroundTruth.from_record(record)
        match_types, _ = match_detections(detections, gt)
        result = {"rows": np.column_stack([detections.pred_classes, detections.scores, match_types])}
        if "candidates" in output and len(gt.boxes):
            result |= _compute_candidate_metrics(output["candidates"].rescale(detections.image_size), gt)
        return result

    def summarize(self, image_results: dict[int, dict[str, np.ndarray]]) -> dict[str, dict[str, float]]:
        metrics = {}
        for name in ("rank_correlation", "top10_iou"):
            per_object = np.concatenate([[], *(result.get(name, []) for result in image_results.values())])
            if len(per_object):
                metrics[name] = 100 * float(per_object.mean())

        rows = np.concatenate([result["rows"] for result in image_results.values()])
        _, scores, is_tp = rank_detections([rows])
        curves = ThresholdCurves.from_detections(scores, is_tp, self.count_gt_per_class().sum())
        match_types = rows[rows[:, 1] >= curves.find_best()["threshold"], 2]
        metrics |= {name: float((match_types == match_type).sum()) for name, match_type in _COUNT_METRICS.items()}
        return {"alignment": metrics}


def _compute_candidate_metrics(candidates: Candidates, gt: GroundTruth) -> dict[str, np.ndarray]:
    gt_indices, scores, ious = (x.cpu().numpy() for x in candidates.match_to_gt(gt.boxes, torch.tensor(gt.classes)))
    order = np.lexsort([-scores, gt_indices])
    starts = np.searchsorted(gt_indices[order], np.arange(len(gt.boxes) + 1))
    correlations, mean_ious = [], []
    for gt_index in np.flatnonzero(~gt.is_ignored):
        top = order[starts[gt_index] : starts[gt_index + 1]][:_CORRELATION_TOP_K]
        mean_ious.append(ious[top[:_IOU_TOP_K]].mean() if len(top) else 0)
        if len(top) > 2 and np.ptp(scores[top]) > 0 and np.ptp(ious[top]) > 0:
            correlations.append(np.corrcoef(rankdata([scores[top], ious[top]], axis=1))[0, 1])
    return {"rank_correlation": np.array(correlations), "top10_iou": np.array(mean_ious)}
