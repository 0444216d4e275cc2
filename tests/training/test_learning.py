"""Each of the five methods learns to localize and classify three digits, from random weights."""

import pytest
import torch
from detectron2.structures import pairwise_iou

import align_det
from tests.training import learning

# Seeds 0 to 2 give 42 to 64 AP, and 81 to 96 AP50. A model that finds every digit and guesses its class stays under
# 50 AP50. Another CPU's rounding acts much as another seed does.
MIN_AP, MIN_AP50 = 32, 65


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scenes")
    learning.write_scenes(directory)
    return directory


@pytest.fixture(scope="module", params=learning.METHODS, ids=lambda config: config.__name__)
def run(request, scenes, tmp_path_factory):
    return align_det.train(request.param(), data=scenes, output_dir=tmp_path_factory.mktemp("run"))


def test_train_from_random_weights_reaches_min_ap(run):
    assert run.metrics["bbox/AP"] > MIN_AP
    assert run.metrics["bbox/AP50"] > MIN_AP50
    last = run.history[-1]
    if "sup_loss_cls" in last:  # a semi-supervised run must have used pseudo-labels
        assert last["pseudo/boxes_per_image"] > 0.5


def test_detector_bf16_matches_fp32_detections(run, scenes):
    """Nearly every confident detection has a match. NMS may keep a neighboring box where two scores are close."""
    images = sorted((scenes / "val").iterdir())
    fp32_results = run.detector(precision="fp32", device="cpu", score_threshold=0.3)(images)
    bf16_results = run.detector(precision="bf16", device="cpu", score_threshold=0.2)(images)
    has_match, is_equal = [], []
    for expected, actual in zip(fp32_results, bf16_results, strict=True):
        same_class = expected.pred_classes[:, None] == actual.pred_classes
        score_gap = (expected.scores[:, None] - actual.scores).abs()
        same_box = pairwise_iou(expected.pred_boxes, actual.pred_boxes) > 0.9
        has_match.append((same_class & same_box & (score_gap < 0.03)).any(1))
        is_equal.append((score_gap == 0).any(1))
    has_match, is_equal = torch.cat(has_match), torch.cat(is_equal)
    assert len(has_match) > 50
    assert has_match.float().mean() > 0.95
    assert is_equal.float().mean() < 0.5  # or it never ran in bf16
