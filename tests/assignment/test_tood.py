"""ATSS and task-alignment learning against MMDetection's TOOD."""

import pytest
import torch

from align_det.assignment import ATSSAssigner, TaskAlignedAssigner
from align_det.losses import DenseCriterion
from align_det.ops.boxes import batched_gather
from align_det.structures import IGNORED, DensePredictions, Targets
from tests.helpers import assert_close, load_golden, make_grid, make_instances

CASES = ["ordinary", "crowded", "untrained", "tiny", "padded", "empty"]
PHASES = {"atss": ATSSAssigner(), "tal": TaskAlignedAssigner()}


def build_golden_problem(*names):
    cases = [load_golden("tood/assign", name) for name in names]
    scores, boxes = (torch.stack([case[key] for case in cases]).requires_grad_() for key in ("scores", "boxes"))
    predictions = DensePredictions(make_grid(load_golden("tood/assign")["image_size"]), scores.logit(), boxes)
    labels = [make_instances(case["gt_boxes"], case["gt_classes"], case["padded_size"]) for case in cases]
    return predictions, Targets.from_instances(labels), (scores, boxes)


def test_tood_anchors_match_golden():
    values = load_golden("tood/assign")
    grid = make_grid(values["image_size"])
    assert_close(grid.anchors, values["anchors"])
    assert_close(grid.strides, values["strides"])


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("name", CASES)
def test_tood_assignment_matches_golden(name, phase):
    case, (predictions, targets, (scores, _)) = load_golden("tood/assign", name), build_golden_problem(name)
    assignment = PHASES[phase](predictions, targets)
    assert torch.equal(assignment.matched[0] != IGNORED, case["valid"])
    assert_close(assignment.matched[0].clamp(min=-1), case[f"{phase}_matched"])
    if phase == "atss":
        assert_close(assignment.box_weights[0], case["atss_centerness"], rtol=1e-4)
    else:
        assert_close(assignment.soft_targets[0], case["tal_target"], rtol=1e-4)
        gt_classes = batched_gather(targets.classes, assignment.matched.clamp(min=0))
        gt_scores = scores.gather(2, gt_classes[..., None])[..., 0]
        assert_close((gt_scores * assignment.quality**6)[0], case["tal_metric"], rtol=1e-4)


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("name", [*CASES, "batch"])
def test_tood_losses_and_gradients_match_golden(name, phase, cpu_and_accelerator):
    names = ["ordinary", "crowded", "padded", "empty"] if name == "batch" else [name]
    expected, (predictions, targets, leaves) = load_golden("tood/assign", name), build_golden_problem(*names)
    losses = torch.stack(list(DenseCriterion()(predictions, targets, PHASES[phase](predictions, targets)).values()))
    assert_close(losses, expected[f"{phase}_losses"], rtol=1e-4)
    norms = torch.stack([gradient.norm() for gradient in torch.autograd.grad(losses.sum(), leaves)])
    assert_close(norms, expected[f"{phase}_grad_norms"], rtol=1e-4)
