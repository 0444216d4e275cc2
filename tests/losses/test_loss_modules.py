import pytest
import torch
import torch.nn.functional as F
from torchvision import ops

from align_det import losses
from align_det.assignment import ATSSAssigner
from align_det.ops.boxes import batched_gather, iou
from tests.helpers import assert_close, get_error_message, make_random_boxes, make_random_problem

TORCHVISION = {
    "GIoULoss": ops.generalized_box_iou_loss,
    "DIoULoss": ops.distance_box_iou_loss,
    "CIoULoss": ops.complete_box_iou_loss,
}


@pytest.mark.parametrize("name", TORCHVISION)
def test_box_loss_matches_torchvision(name):
    torch.manual_seed(0)
    boxes, targets = make_random_boxes(200, (100, 100)).requires_grad_(), make_random_boxes(200, (100, 100))
    results = [loss(boxes, targets) for loss in (getattr(losses, name)(), TORCHVISION[name])]
    assert_close(*results, atol=1e-5)
    assert_close(*(torch.autograd.grad(x.sum(), boxes) for x in results), atol=1e-5)


@pytest.mark.parametrize("name", TORCHVISION)
def test_box_loss_empty_box_has_finite_gradient(name):
    boxes = torch.full((1, 4), 5.0, requires_grad=True)
    getattr(losses, name)()(boxes, torch.tensor([[0.0, 0, 9, 12]])).backward()
    assert boxes.grad.isfinite().all()


def compute_quality_focal_loss(logits, targets):
    return (targets - logits.sigmoid()).square() * F.binary_cross_entropy_with_logits(logits, targets, reduction="none")


def compute_varifocal_loss(logits, targets):
    weights = targets.where(targets > 0, 0.75 * logits.sigmoid().square())
    return weights * F.binary_cross_entropy_with_logits(logits, targets, reduction="none")


@pytest.mark.parametrize(
    ("class_loss", "reference"),
    [
        (losses.FocalLoss(), lambda logits, targets: ops.sigmoid_focal_loss(logits, (targets > 0).float())),
        (losses.QualityFocalLoss(), compute_quality_focal_loss),
        (losses.VarifocalLoss(), compute_varifocal_loss),
    ],
)
def test_class_loss_matches_dense_reference(class_loss, reference, cpu_and_accelerator):
    predictions, targets = make_random_problem(0, [4, 0, 7])
    assignment = ATSSAssigner()(predictions, targets)
    gt_index = assignment.matched.clamp(min=0)
    quality = iou(predictions.boxes, batched_gather(targets.boxes, gt_index)) * assignment.positive
    dense = F.one_hot(batched_gather(targets.classes, gt_index), 5) * quality.unsqueeze(-1)
    actual = losses.DenseCriterion(class_loss=class_loss)(predictions, targets, assignment)["loss_cls"]
    assert_close(actual, reference(predictions.logits, dense).sum() / assignment.positive.sum(), rtol=1e-5)


def test_dense_criterion_unknown_box_loss_raises_user_error():
    assert "Use one of: giou, diou, ciou, l1" in get_error_message(losses.DenseCriterion, box_loss="l2")


def test_dense_criterion_string_class_loss_raises_user_error():
    assert "Use a ClassLoss" in get_error_message(losses.DenseCriterion, class_loss="focal")
