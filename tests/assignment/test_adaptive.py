from dataclasses import replace

import pytest
import torch

from align_det.assignment import AdaptiveAssigner
from align_det.losses import DenseCriterion, Normalizer
from align_det.structures import IGNORED, DensePredictions, Targets
from tests.helpers import assert_close, load_golden, make_grid, make_instances

CASES = ["ordinary", "crowded", "tiny", "tiny_only", "empty", "degenerate", "padded", "wide"]
CRITERION = DenseCriterion(normalizer=Normalizer(shared="boxes"))


def load_case(name):
    return load_golden("consistent_teacher/assign", name, separator=".")


def build_golden_problem(*names):
    cases = [load_case(name) for name in names]
    scores, boxes = (torch.stack([values[key] for values in cases]).requires_grad_() for key in ("scores", "boxes"))
    labels = [make_instances(values["gt_boxes"], values["gt_classes"], values["valid_size"]) for values in cases]
    predictions = DensePredictions(make_grid(cases[0]["size"]), scores.logit(), boxes)
    return predictions, Targets.from_instances(labels), scores


@pytest.mark.parametrize("name", CASES)
def test_asa_assignment_losses_and_gradients_match_golden(name, cpu_and_accelerator):
    values, (predictions, targets, scores) = load_case(name), build_golden_problem(name)
    assignment = AdaptiveAssigner()(predictions, targets)
    assert torch.equal(assignment.matched[0] != IGNORED, values["valid"])
    assert torch.equal(assignment.matched[0].clamp(min=-1), values["matched_gt"].long())
    reweighted = AdaptiveAssigner(iou_cost_weight=3.0)(predictions, targets)
    assert torch.equal(reweighted.matched[0].clamp(min=-1), values["matched_gt_factor3"].long())
    positive = assignment.positive[0]
    assert_close(assignment.quality[0, positive], values["matched_iou"][positive], rtol=1e-5, atol=1e-6)
    assert_close(assignment.box_weights[0], values["weight"], rtol=1e-5, atol=1e-6)

    losses = list(CRITERION(predictions, targets, assignment).values())
    assert_close(losses, [values["loss_cls"], values["loss_bbox"]], rtol=1e-5, atol=1e-6)
    if "grad_scores" in values:
        gradients = list(torch.autograd.grad(sum(losses), [scores, predictions.boxes]))
        assert_close(gradients, [values["grad_scores"][None], values["grad_boxes"][None]], rtol=1e-4, atol=1e-6)


def test_asa_batched_losses_match_golden():
    predictions, targets, _ = build_golden_problem("ordinary", "crowded", "empty", "padded")
    losses = list(CRITERION(predictions, targets, AdaptiveAssigner()(predictions, targets)).values())
    assert_close(losses, [load_case("batch")["loss_cls"], load_case("batch")["loss_bbox"]], rtol=1e-5, atol=1e-6)


def test_asa_overflowing_costs_select_only_candidates():
    predictions, targets, _ = build_golden_problem("wide")
    distant_box = torch.tensor([[[1e6, 1e6, 1e6 + 1, 1e6 + 1]]])
    targets = replace(targets, boxes=torch.cat([targets.boxes[:, :1], distant_box], dim=1))
    targets = replace(targets, classes=targets.classes[:, :2], valid_mask=targets.valid_mask[:, :2])
    points = predictions.grid.points[AdaptiveAssigner()(predictions, targets).positive[0]]
    assert len(points) > 1
    assert ((points > targets.boxes[0, 0, :2]) & (points < targets.boxes[0, 0, 2:])).all()
