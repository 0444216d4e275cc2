from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torchvision.ops import generalized_box_iou_loss, sigmoid_focal_loss

from align_det.assignment import OTAAssigner
from align_det.losses import DenseCriterion
from align_det.structures import IGNORED
from tests.helpers import assert_close, make_random_problem


@pytest.mark.parametrize("seed", range(3))
def test_dense_criterion_matches_one_hot_reference(seed, cpu_and_accelerator):
    predictions, targets = make_random_problem(seed, counts=[5, 0, 9])
    assignment = OTAAssigner()(predictions, targets)
    matched = assignment.matched.masked_fill(torch.rand(assignment.matched.shape) < 0.1, IGNORED)
    assignment = replace(assignment, matched=matched, box_weights=torch.rand(matched.shape) * (matched >= 0))
    losses = DenseCriterion()(predictions, targets, assignment)

    image, location = (matched >= 0).nonzero(as_tuple=True)
    box, weights = matched[image, location], assignment.box_weights[image, location]
    one_hot = torch.zeros_like(predictions.logits)
    one_hot[image, location, targets.classes[image, box]] = 1
    focal = sigmoid_focal_loss(predictions.logits, one_hot)[matched != IGNORED]
    giou = generalized_box_iou_loss(predictions.boxes[image, location], targets.boxes[image, box])
    quality = F.binary_cross_entropy_with_logits(
        predictions.quality_logits[image, location], assignment.quality[image, location]
    )
    assert_close(losses["loss_cls"], focal.sum() / len(box), rtol=1e-5)
    assert_close(losses["loss_box_reg"], 2 * (giou * weights).sum() / weights.sum(), rtol=1e-5)
    assert_close(losses["loss_iou"], 0.5 * quality, rtol=1e-5)


def test_dense_criterion_balance_objects_averages_over_objects(cpu_and_accelerator):
    predictions, targets = make_random_problem(0, counts=[5, 0, 9])
    assignment = OTAAssigner()(predictions, targets)
    per_object = [
        generalized_box_iou_loss(predictions.boxes[image, matched == box], targets.boxes[image, box], reduction="mean")
        for image, matched in enumerate(assignment.matched)
        for box in matched[matched >= 0].unique()
    ]
    losses = DenseCriterion(balance_objects=True)(predictions, targets, assignment)
    assert_close(losses["loss_box_reg"], 2 * torch.stack(per_object).mean(), rtol=1e-5)
