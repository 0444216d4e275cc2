"""Builders and assertions used by several test modules."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.structures import Boxes, Instances
from scipy.optimize import linear_sum_assignment

from align_det.checkpoint import load_weights, read_checkpoint
from align_det.config import apply_overrides, build_from_config, get_config
from align_det.errors import UserError
from align_det.modeling import Anchors
from align_det.ops.boxes import boxes_from_centers, boxes_from_distances
from align_det.structures import DensePredictions, Targets
from tests.golden.synthetic_checkpoint import build_synthetic_state

ROOT = Path(__file__).parents[1]
GOLDEN = ROOT / "tests/golden"
CPU = torch.device("cpu")


def get_shared_data(name):
    directory = ROOT.parent / "shared/data" / name
    if not directory.is_dir():
        pytest.skip(f"the {name} sample is not part of the repository, and ../shared/data is absent")
    return directory


@cache
def load_golden(name, case="", separator="/"):
    """Load the arrays of a golden file, or of one `case` in it, as tensors."""
    with np.load(GOLDEN / f"{name}.npz") as file:
        prefix = case + separator if case else ""
        arrays = {key.removeprefix(prefix): file[key] for key in file if key.startswith(prefix)}
    return {
        key: array.tolist() if array.dtype.kind == "U" else torch.from_numpy(array) for key, array in arrays.items()
    }


def build_official_checkpoint(method):
    """Build a synthetic checkpoint with the keys of the official code of `method`."""
    manifest = json.loads((GOLDEN / method / "checkpoint.json").read_text())
    return {manifest["container"]: build_synthetic_state(manifest)}


def build_loaded_model(config, checkpoint, directory, *overrides):
    """Build a model, and load `checkpoint` into it through a file."""
    torch.save(checkpoint, directory / "official.pth")
    model = build_model(config, *overrides).to(memory_format=torch.channels_last)
    load_weights(model, read_checkpoint(directory / "official.pth"), strict=True)
    return model


def build_golden_samples(values, input_format):
    images = values["images"].permute(0, 3, 1, 2)
    return [
        {
            "image": image.flip(0) if input_format == "BGR" else image,
            "instances": make_instances(values[f"gt_boxes_{i}"], values[f"gt_classes_{i}"], image.shape[1:]),
        }
        for i, image in enumerate(images)
    ]


def assert_same_detections(actual, boxes, scores, classes, box_tolerance=0.02, score_tolerance=1e-4):
    """Compare after bipartite matching, since detections with nearly equal scores may swap order."""
    assert len(actual) == len(boxes)
    distance = (boxes[:, None] - actual.pred_boxes.tensor).abs().amax(-1) / box_tolerance
    distance += (scores[:, None] - actual.scores).abs() / score_tolerance
    mismatch = distance + 1e6 * (classes[:, None] != actual.pred_classes)
    actual = actual[torch.from_numpy(linear_sum_assignment(mismatch)[1])]
    assert torch.equal(actual.pred_classes, classes)
    assert_close(actual.pred_boxes.tensor, boxes, atol=box_tolerance)
    assert_close(actual.scores, scores, atol=score_tolerance)


def assert_close(actual, expected, *, atol=0.0, rtol=0.0):
    torch.testing.assert_close(actual, expected, atol=atol, rtol=rtol, check_dtype=False)


def make_instances(boxes, classes, size):
    boxes = Boxes(torch.as_tensor(boxes, dtype=torch.float32).reshape(-1, 4))
    return Instances(tuple(map(int, size)), gt_boxes=boxes, gt_classes=torch.as_tensor(classes, dtype=torch.int64))


def make_grid(size, anchors=Anchors(), device=CPU):
    height, width = map(int, size)
    return anchors.get_grid([torch.empty(0, -(-height // s), -(-width // s), device=device) for s in anchors.strides])


def make_random_boxes(count, size, sides=(12, 150)):
    extent = torch.tensor(size[::-1], dtype=torch.float32)
    box_sizes = torch.empty(count, 2).uniform_(*np.log(sides)).exp().minimum(extent)
    return boxes_from_centers(box_sizes / 2 + torch.rand(count, 2) * (extent - box_sizes), box_sizes)


def make_random_problem(seed, counts, size=(160, 224), num_classes=5, sides=(12, 150), anchors=Anchors()):
    """Return random predictions and targets, with `counts[i]` boxes in image i."""
    torch.manual_seed(seed)
    grid = make_grid(size, anchors)
    shape = len(counts), len(grid)
    distances = (0.6 * torch.randn(*shape, 4) + 0.7).exp() * grid.strides[:, None]
    logits = 1.5 * torch.randn(*shape, num_classes) - 3
    predictions = DensePredictions(grid, logits, boxes_from_distances(grid.points, distances), torch.randn(shape))
    instances = [
        make_instances(make_random_boxes(n, size, sides), torch.randint(num_classes, (n,)), size) for n in counts
    ]
    return predictions, Targets.from_instances(instances)


def build_model(config, *overrides):
    cfg = get_config(config)
    apply_overrides(cfg, overrides)
    torch.manual_seed(0)
    return build_from_config(cfg.model)


def make_random_batch(boxes_per_image, size=(64, 96)):
    return [
        {"image": torch.randint(256, (3, *size), dtype=torch.uint8), "instances": make_instances(b, [0] * len(b), size)}
        for b in boxes_per_image
    ]


def make_pseudo_labeled_batch(model, samples):
    """Return the student's pseudo-labeled batch, without updating the thresholds."""
    views = model.collate(samples).unlabeled
    return model.build_pseudo_batch(views, model.run_teacher(views.weak))


def get_error_message(call, *args, **kwargs):
    """Assert that `call` raises a UserError, and return its message."""
    with pytest.raises(UserError) as caught:
        call(*args, **kwargs)
    return str(caught.value)
