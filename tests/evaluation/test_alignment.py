"""Test the alignment metrics and the error analysis on known cases and against reference loops."""

import pytest
import torch
from detectron2.structures import Boxes, Instances
from scipy.stats import spearmanr
from torchvision.ops import box_iou

from align_det import Detector
from align_det.data.datasets.split import Split, make_annotation, make_record
from align_det.evaluation import AlignmentEvaluator, ErrorAnalysis
from align_det.evaluation.error_analysis import UNMATCHED, match_stored_image
from align_det.structures import Candidates
from align_det.visualization.boxes import OUTCOME_COLORS, MatchOverlays
from tests.helpers import assert_close, make_random_boxes
from tests.inference.models import METHODS, write_checkpoint

SIZE = (100, 200)
CAT, DOG, FAR, CROWD = [0, 0, 20, 20], [50, 0, 70, 20], [0, 60, 20, 80], [100, 0, 200, 100]
LABELS = [
    make_annotation(CAT, 0),
    make_annotation(DOG, 1),
    make_annotation(FAR, 1),
    make_annotation(CROWD, 0, crowd=True),
]
DETECTIONS = [  # box, score, class
    (CAT, 0.9, 0),
    ([1, 0, 20, 20], 0.8, 0),  # a duplicate
    (DOG, 0.7, 0),  # a dog classified as a cat
    ([110, 10, 120, 20], 0.65, 0),  # in the crowd
    (FAR, 0.6, 1),
    ([30, 60, 40, 70], 0.2, 1),  # background
]


def run_evaluator(evaluator_class, labels, detections, **extra):
    record = make_record("a.jpg", 7, SIZE[1], SIZE[0]) | {"annotations": labels}
    boxes, scores, classes = (torch.tensor([row[n] for row in detections]) for n in range(3))
    instances = Instances(SIZE, pred_boxes=Boxes(boxes), scores=scores, pred_classes=classes.long())
    evaluator = evaluator_class(dataset=Split("set", ("cat", "dog"), [record]))
    evaluator.process([record], [{"instances": instances, **extra}])
    return evaluator, evaluator.evaluate()


def test_alignment_evaluator_counts_match_types():
    assert run_evaluator(AlignmentEvaluator, LABELS, DETECTIONS[::-1])[1] == {
        "alignment": {"correct": 2, "duplicate": 1, "wrong": 1}
    }


@pytest.mark.parametrize("seed", range(4))
def test_alignment_evaluator_candidate_metrics_match_reference_loop(seed):
    torch.manual_seed(seed)
    gt_boxes, classes = make_random_boxes(5, SIZE, (20, 60)), [0, 1, 0, 1, 1]
    boxes, scores = make_random_boxes(600, SIZE, (10, 70)), torch.rand(600, 2)
    correlations, ious, overlaps = [], [], box_iou(boxes, gt_boxes)
    for gt_index, class_id in enumerate(classes):
        indices = [n for n in range(600) if overlaps[n].argmax() == gt_index and overlaps[n].max() > 0]
        indices = sorted(indices, key=lambda n: -scores[n, class_id])[:50]
        correlations.append(spearmanr(scores[indices, class_id], overlaps[indices, gt_index]).statistic)
        ious.append(overlaps[indices[:10], gt_index].mean().item())

    # A model returns candidates in the pixels of its resized input.
    candidates = Candidates(2 * boxes, lambda class_ids: scores[range(600), class_ids], (200, 400))
    metrics = run_evaluator(
        AlignmentEvaluator, list(map(make_annotation, gt_boxes.tolist(), classes)), [], candidates=candidates
    )[1]
    assert metrics["alignment"]["rank_correlation"] == pytest.approx(20 * sum(correlations))
    assert metrics["alignment"]["top10_iou"] == pytest.approx(20 * sum(ious), abs=1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_model_output_detections_are_among_candidates(method, tmp_path):
    file = write_checkpoint(method, tmp_path / "model.pth")
    detector = Detector.load(file, score_threshold=0, device="cpu", precision="fp32")
    sample = {"image": torch.randint(256, (3, 96, 128), dtype=torch.uint8), "height": 48, "width": 64}
    (output,) = detector.model([sample])
    detections, candidates = output["instances"][:5], output["candidates"].rescale((48, 64))
    assert len(detections) == 5
    for box, score, class_id in zip(detections.pred_boxes, detections.scores, detections.pred_classes, strict=True):
        scores = candidates.get_class_scores(class_id.expand(len(candidates.boxes)))
        distance = (candidates.boxes - box).abs().amax(1) + (scores - score).abs()
        assert_close(distance.min(), torch.zeros(()), atol=1e-4)


def test_error_analysis_known_case_matches_expected_metrics():
    evaluator, metrics = run_evaluator(ErrorAnalysis, LABELS, DETECTIONS)
    analysis = evaluator.result
    assert metrics["best_f1"] == pytest.approx({"threshold": 0.3, "F1": 400 / 7, "precision": 50, "recall": 200 / 3})
    assert sorted(analysis.confusions) == [(UNMATCHED, 0, 1), (0, 0, 1), (1, 0, 1), (1, 1, 1)]
    assert analysis.num_gt_per_class == [1, 2]
    assert analysis.pr_curves[0][100] == 1
    assert analysis.pr_curves[1][50:52] == [1, 0]


def test_error_analysis_one_true_positive_thresholds_out_false_positives():
    assert run_evaluator(ErrorAnalysis, LABELS, DETECTIONS[:4])[0].result.threshold == 0.81


def test_match_overlays_worst_image_marks_each_outcome():
    undetected = make_annotation([70, 60, 90, 80], 1)
    (image,) = run_evaluator(ErrorAnalysis, [*LABELS, undetected], DETECTIONS)[0].result.worst_images
    overlays = MatchOverlays.from_matches(
        image["labels"], image["detections"], match_stored_image(image), ["cat", "dog"]
    )
    outcomes = {color: name for name, color in OUTCOME_COLORS.items()}
    labels, detections = (
        [(x.box, outcomes[x.color], x.caption) for x in side] for side in (overlays.labels, overlays.detections)
    )
    assert labels[:2] == [(DOG, "wrong class", "dog"), (undetected["bbox"], "false negative", "FN: dog")]
    assert labels[2:] == [(CAT, "true positive", ""), (FAR, "true positive", ""), (CROWD, "ignored", "")]
    assert detections[:2] == [
        (DETECTIONS[1][0], "false positive", "FP: cat 80%"),
        (DOG, "wrong class", "cat 70%, not dog"),
    ]
    assert detections[2:] == [(CAT, "true positive", ""), (FAR, "true positive", ""), (DETECTIONS[3][0], "ignored", "")]
    assert overlays.counts == {"true positive": 2, "false negative": 1, "false positive": 1, "wrong class": 1}


def test_error_analysis_without_detections_counts_false_negatives():
    analysis = run_evaluator(ErrorAnalysis, LABELS, [])[0].result
    assert analysis.threshold == 0.3
    assert sorted(analysis.confusions) == [(0, UNMATCHED, 1), (1, UNMATCHED, 2)]
