"""Test threshold tuning against an exhaustive search, and on a class that a global threshold would drop."""

import json
from dataclasses import asdict

import numpy as np
import pytest

from align_det.data.datasets.split import make_annotation
from align_det.evaluation import ErrorAnalysis
from align_det.evaluation.error_analysis import MIN_OBJECTS, UNMATCHED, Analysis, ThresholdCurves, get_class_thresholds
from align_det.evaluation.evaluator import MetricMonitor
from align_det.reports.run_report import write_report
from tests.evaluation.test_alignment import run_evaluator
from tests.helpers import get_error_message
from tests.reports.test_run_report import Page


@pytest.mark.parametrize("seed", range(5))
def test_threshold_curves_best_matches_exhaustive_search(seed):
    rng = np.random.default_rng(seed)
    scores = np.sort(rng.random(80).round(2))[::-1]
    is_tp, num_gt = rng.random(80) < scores, 50
    f1 = {n / 100: 200 * is_tp[scores >= n / 100].sum() / ((scores >= n / 100).sum() + num_gt) for n in range(1, 100)}
    best = ThresholdCurves.from_detections(scores, is_tp, num_gt).find_best()
    assert best["F1"] == pytest.approx(max(f1.values())) == f1[best["threshold"]]
    assert best["precision"] == pytest.approx(100 * is_tp[scores >= best["threshold"]].mean())


def evaluate_low_score_dogs(num_dogs):
    """Evaluate detections of every object, where the dogs score lower than 100 false positive cats."""
    boxes = [[3 * n, 0, 3 * n + 2, 2] for n in range(40 + num_dogs)]
    labels = [make_annotation(box, int(n >= 40)) for n, box in enumerate(boxes)]
    detections = [(box, 0.255 if n >= 40 else 0.9, int(n >= 40)) for n, box in enumerate(boxes)]
    return run_evaluator(ErrorAnalysis, labels, detections + [([0, 50, 9, 59], 0.505, 0)] * 100)


def test_error_analysis_class_with_min_objects_gets_tuned_threshold():
    evaluator, metrics = evaluate_low_score_dogs(MIN_OBJECTS)
    stored = {f"best_f1/{name}": value for name, value in metrics["best_f1"].items()}
    assert get_class_thresholds(stored, ["dog", "cat", "bird"]) == [0.25, 0.51, 0.51]
    assert stored["best_f1/recall"] == pytest.approx(100 * 40 / 60)  # at the global threshold
    assert sorted(evaluator.result.confusions) == [(0, 0, 40), (1, 1, MIN_OBJECTS)]


def test_metric_monitor_class_threshold_raises_user_error():
    assert "does not measure model quality" in get_error_message(
        MetricMonitor.from_config, "best_f1/threshold-dog", None
    )


def test_report_with_tuned_thresholds_shows_them(tmp_path):
    evaluator, metrics = evaluate_low_score_dogs(MIN_OBJECTS)
    stored = {f"best_f1/{name}": value for name, value in metrics["best_f1"].items()}
    analysis = Analysis(**json.loads(json.dumps(asdict(evaluator.result))))
    write_report(tmp_path / "report.html", "", "", analysis, stored)
    page = Page(tmp_path / "report.html")
    assert "dog threshold 0.25" in page.text
    assert "(default)100.0100.0100.0" in page.text
    assert "polyline" in page.tags


def test_error_analysis_class_below_min_objects_uses_global_threshold():
    evaluator, metrics = evaluate_low_score_dogs(MIN_OBJECTS - 1)
    assert "threshold-dog" not in metrics["best_f1"]
    assert (1, UNMATCHED, MIN_OBJECTS - 1) in evaluator.result.confusions


def test_get_class_thresholds_without_tuned_values_falls_back():
    assert get_class_thresholds({"best_f1/threshold": 0.57}, ["cat", "dog"]) == [0.57, 0.57]
    assert get_class_thresholds({}, ["cat"]) == [0.3]
