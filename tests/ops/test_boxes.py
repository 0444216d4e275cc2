import torch
from torchvision import ops

from align_det.ops.boxes import generalized_iou, iou
from tests.helpers import assert_close, make_random_boxes


def test_iou_and_giou_on_random_boxes_match_torchvision():
    torch.manual_seed(0)
    a, b = make_random_boxes(30, (200, 200)), make_random_boxes(20, (200, 200))
    assert_close(iou(a[:, None], b), ops.box_iou(a, b), atol=1e-6)
    assert_close(generalized_iou(a[:, None], b), ops.generalized_box_iou(a, b), atol=1e-6)


def test_giou_of_zero_area_boxes_is_zero_with_finite_gradient():
    point = torch.full((4,), 5.0, requires_grad=True)
    overlap = generalized_iou(point, point.detach())
    assert overlap == 0
    assert torch.autograd.grad(overlap, point)[0].isfinite().all()
