"""Box regression losses. Each maps (P, 4) predicted and target boxes to (P,) losses.

torchvision's IoU losses index with boolean masks, which CUDA graphs cannot capture.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from align_det.ops.boxes import EPSILON, generalized_iou, get_box_centers, get_box_sizes, iou


@dataclass(frozen=True)
class GIoULoss:
    """1 - IoU + the fraction of the enclosing box that neither box covers (Rezatofighi et al., 2019)."""

    def __call__(self, boxes: Tensor, targets: Tensor) -> Tensor:
        return 1 - generalized_iou(boxes, targets)


@dataclass(frozen=True)
class DIoULoss:
    """1 - IoU + the squared center distance over the enclosing box's squared diagonal (Zheng et al., 2020)."""

    def __call__(self, boxes: Tensor, targets: Tensor) -> Tensor:
        enclosing_sizes = boxes[..., 2:].maximum(targets[..., 2:]) - boxes[..., :2].minimum(targets[..., :2])
        distance = (get_box_centers(boxes) - get_box_centers(targets)).square().sum(-1)
        return 1 - iou(boxes, targets) + distance / (enclosing_sizes.square().sum(-1) + EPSILON)


@dataclass(frozen=True)
class CIoULoss:
    """The DIoU loss + alpha * v, where v measures the aspect ratio difference (Zheng et al., 2020)."""

    def __call__(self, boxes: Tensor, targets: Tensor) -> Tensor:
        v = 4 / math.pi**2 * (_compute_aspect_angle(boxes) - _compute_aspect_angle(targets)).square()
        alpha = (v / (1 - iou(boxes, targets) + v + EPSILON)).detach()
        return DIoULoss()(boxes, targets) + alpha * v


@dataclass(frozen=True)
class L1Loss:
    """Smooth L1 loss on anchor deltas, as in RetinaNet. It is quadratic for errors below `beta`."""

    beta: float = 0.0
    takes_deltas: ClassVar = True  # instead of xyxy boxes

    def __call__(self, deltas: Tensor, targets: Tensor) -> Tensor:
        return F.smooth_l1_loss(deltas, targets, reduction="none", beta=self.beta).sum(-1)


def _compute_aspect_angle(boxes: Tensor) -> Tensor:
    """Compute arctan(w / h). The clamp keeps the gradient finite for the empty boxes of an untrained ReLU head."""
    width, height = get_box_sizes(boxes).clamp(min=1e-6).unbind(-1)
    return torch.atan2(width, height)
