"""Classification losses of dense heads."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor

from align_det.ops.focal import background_focal_loss, focal_negative, focal_positive, quality_focal_loss


class ClassLoss(ABC):
    """Base class of classification losses. A subclass implements the element-wise `positive` and `negative`."""

    # If True, a positive's target is the assigner's soft target, or else its box's IoU. If False, it is 1.
    learns_quality: ClassVar = False

    @abstractmethod
    def positive(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Compute the loss for the logit of a positive's ground-truth class."""

    @abstractmethod
    def negative(self, logits: Tensor) -> Tensor:
        """Compute the loss for any other logit."""

    def compute_background_loss(self, logits: Tensor) -> Tensor:
        """Sum `negative` over the classes. This runs on every logit, so a faster override is worthwhile."""
        return self.negative(logits).sum(-1)

    def compute_soft_label_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Compute the loss against a teacher's scores. Its minimum is at sigmoid(logits) = targets."""
        return quality_focal_loss(logits, targets, gamma=2.0)


@dataclass(frozen=True)
class FocalLoss(ClassLoss):
    """Cross-entropy that down-weights well-classified examples (Lin et al., 2017).

    Args:
        alpha: weight of a positive's ground-truth class. Every other logit has weight 1 - alpha.
        gamma: the focusing parameter. 0 gives weighted cross-entropy.
    """

    alpha: float = 0.25
    gamma: float = 2.0

    def positive(self, logits: Tensor, targets: Tensor) -> Tensor:
        return self.alpha * focal_positive(logits, self.gamma)

    def negative(self, logits: Tensor) -> Tensor:
        return (1 - self.alpha) * focal_negative(logits, self.gamma)

    def compute_background_loss(self, logits: Tensor) -> Tensor:
        return (1 - self.alpha) * background_focal_loss(logits, self.gamma)

    def compute_soft_label_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Weight the quality focal loss so that targets of 1 and 0 reproduce `positive` and `negative`."""
        weights = targets * (1 if self.learns_quality else self.alpha) + (1 - targets) * (1 - self.alpha)
        return weights * quality_focal_loss(logits, targets, self.gamma)


@dataclass(frozen=True)
class QualityFocalLoss(FocalLoss):
    """Focal loss for targets in [0, 1] (Li et al., 2020), which is TOOD's classification loss (eq. 11).

    Args:
        alpha: negatives have weight 1 - alpha. Positives always have weight 1.
        gamma: the focusing parameter, the exponent of |target - score|.
    """

    alpha: float = 0.0
    learns_quality: ClassVar = True

    def positive(self, logits: Tensor, targets: Tensor) -> Tensor:
        return quality_focal_loss(logits, targets, self.gamma)


@dataclass(frozen=True)
class VarifocalLoss(FocalLoss):
    """Focal loss on negatives, and target-weighted cross-entropy on positives (Zhang et al., 2021).

    Args:
        alpha: negatives have weight 1 - alpha, so the paper's alpha of 0.75 is 0.25 here.
        gamma: the focusing parameter of the negatives.
    """

    learns_quality: ClassVar = True

    def positive(self, logits: Tensor, targets: Tensor) -> Tensor:
        return targets * F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
