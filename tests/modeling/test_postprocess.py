"""Compare the post-processor's static-shape path with its reference path."""

from dataclasses import replace

import pytest
import torch

from align_det.modeling import PostProcessor
from align_det.ops.boxes import boxes_from_centers
from align_det.structures import DensePredictions
from tests.helpers import assert_close, make_grid

SHAPES = [(96, 128), (70, 100)]
SIZES = torch.tensor([shape[::-1] for shape in SHAPES])


def make_predictions(has_quality):
    torch.manual_seed(0)
    grid = make_grid(SHAPES[0])
    boxes = boxes_from_centers(grid.points, 70 * torch.rand(2, len(grid), 2) - 3)  # a few have negative sizes
    quality = torch.randn(2, len(grid)) if has_quality else None
    return DensePredictions(grid, torch.randn(2, len(grid), 8) - 2, boxes, quality)


@pytest.mark.parametrize("has_quality", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"fusion": "product", "pairs_per_level": 30},
        {"cap_pairs_at_locations": True, "max_detections": 1000},
        {"choose_locations": True, "clip_for_nms": True, "pairs_per_level": 20, "fusion": "product"},
        {"drop_empty_boxes": True, "clip_for_nms": True, "nms_threshold": 0.3},
        {"score_threshold": 0.5, "max_detections": 2**31 - 1, "pairs_per_level": 2**31 - 1},
    ],
)
def test_select_matches_reference_detections(options, has_quality):
    postprocessor, predictions = PostProcessor(**options), make_predictions(has_quality)
    selection = postprocessor.select(predictions, SIZES)
    assert selection.is_complete.all()
    for index, expected in enumerate(postprocessor(predictions, SHAPES)):
        actual = selection.to_instances(index, SHAPES[index])
        assert len(actual) > 10
        assert_close(actual.pred_boxes.tensor, expected.pred_boxes.tensor)
        assert_close(actual.pred_classes, expected.pred_classes)
        assert_close(actual.scores, expected.scores, atol=1e-7)


def test_select_with_too_few_candidates_is_incomplete():
    predictions = make_predictions(has_quality=False)
    predictions = replace(predictions, logits=predictions.logits - torch.tensor([0, 2]).view(2, 1, 1))
    assert PostProcessor(max_detections=5000).select(predictions, SIZES).is_complete.tolist() == [False, True]


def test_select_of_overriding_subclass_returns_none():
    class CustomPostProcessor(PostProcessor):
        def __call__(self, predictions, image_sizes):
            return []

    assert CustomPostProcessor().select(make_predictions(has_quality=False), SIZES) is None
