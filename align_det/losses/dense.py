"""The criterion of dense detectors, and its loss normalizer."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from align_det.errors import UserError, check_choice
from align_det.losses.box_losses import CIoULoss, DIoULoss, GIoULoss, L1Loss
from align_det.losses.class_losses import ClassLoss, FocalLoss, QualityFocalLoss
from align_det.ops.boxes import compute_anchor_deltas, get_covering_indices, iou
from align_det.ops.distributed import mean_over_ranks
from align_det.ops.micro_batch import get_micro_batch_fraction, reduce_over_micro_batches
from align_det.structures import BACKGROUND, IGNORED, Assignment, DensePredictions, HeadTraits, Targets
from align_det.utils.capabilities import Capability

BoxLoss = Callable[[Tensor, Tensor], Tensor]


class Normalizer(nn.Module):
    """Compute the loss divisors: by default each loss's total weight, averaged over ranks and clamped to at least 1.

    The options reproduce small differences between code bases that change the result.

    Args:
        at_least_one_per_image: count an image without positives as having one (MMDetection's anchor heads).
        across_ranks: average the totals over ranks, in one all-reduce.
        shared: "classes" divides the box loss by the classification total too, and "boxes" does the reverse.
        momentum: momentum of an EMA of the totals, initialized to 100 (Detectron2's RetinaNet).
    """

    running_totals: Tensor

    def __init__(
        self,
        *,
        at_least_one_per_image: bool = False,
        across_ranks: bool = True,
        shared: str | None = None,
        momentum: float = 0.0,
    ) -> None:
        super().__init__()
        check_choice("The normalizer's shared total", shared, [None, "classes", "boxes"])
        self.at_least_one_per_image, self.across_ranks = at_least_one_per_image, across_ranks
        self.shared, self.momentum = shared, momentum
        if momentum:
            self.register_buffer("running_totals", torch.full((3,), 100.0))

    def forward(self, assignment: Assignment) -> Tensor:
        """Return the (3,) divisors of the classification, box and quality losses."""
        per_image = assignment.positive.sum(1).clamp(min=1 if self.at_least_one_per_image else 0)
        num_positives = per_image.sum().float()
        has_hard_targets = assignment.soft_targets is None and assignment.class_targets is None
        class_total = num_positives if has_hard_targets else assignment.max_class_targets.sum()
        sums = {"classes": class_total, "boxes": assignment.box_weights.sum()}
        totals = torch.stack([sums[self.shared or "classes"], sums[self.shared or "boxes"], num_positives])
        return reduce_over_micro_batches(totals, self._compute_divisors) * get_micro_batch_fraction()

    def _compute_divisors(self, totals: Tensor) -> Tensor:
        if self.across_ranks:
            totals = mean_over_ranks(totals)
        totals = totals.clamp(min=1)
        if self.momentum:
            return self.running_totals.lerp_(totals, 1 - self.momentum).clone()
        return totals


class _Positives(NamedTuple):
    """P locations that include all positives. On an accelerator P is B * N, which avoids a host-device sync."""

    indices: tuple[Tensor, Tensor]  # (P,) each: image index and location index
    valid_mask: Tensor  # (P,): True for positives
    classes: Tensor  # (P,): ground-truth classes
    boxes: Tensor  # (P, 4): ground-truth boxes
    weights: Tensor  # (P,): weight in every loss; 0 for non-positives


class DenseCriterion(nn.Module):
    """Compute the classification loss, the box loss, and cross-entropy on the quality branch if there is one.

    The `Assignment` carries the weights and the targets, so one criterion serves every assigner.

    Args:
        class_loss: by default `FocalLoss`, or `QualityFocalLoss` if the assigner gives soft targets.
        focal_alpha, focal_gamma: parameters of the default `class_loss`. Soft targets do not use alpha.
        box_loss: a function of predicted and target boxes, or "giou", "diou", "ciou" or "l1".
        smooth_l1_beta: beta of the "l1" loss.
        box_weight: weight of the box loss. The classification loss has weight 1.
        quality_weight: weight of the IoU or centerness loss.
        balance_objects: give every ground-truth box the same total weight, whatever its number of positives.
        normalizer: computes the divisors of the three losses. By default, each loss's total weight.
    """

    def __init__(
        self,
        *,
        class_loss: ClassLoss | None = None,
        focal_alpha: float = 0.25,
        focal_gamma: float = 2.0,
        box_loss: str | BoxLoss = "giou",
        smooth_l1_beta: float = 0.0,
        box_weight: float = 2.0,
        quality_weight: float = 0.5,
        balance_objects: bool = False,
        normalizer: Normalizer | None = None,
    ) -> None:
        super().__init__()
        if not callable(box_loss):
            box_losses: dict[str, BoxLoss] = {
                "giou": GIoULoss(),
                "diou": DIoULoss(),
                "ciou": CIoULoss(),
                "l1": L1Loss(smooth_l1_beta),
            }
            check_choice("The box_loss", box_loss, box_losses)
            box_loss = box_losses[box_loss]
        if not isinstance(class_loss, ClassLoss | None):
            raise UserError(f"The class_loss is {class_loss!r}. Use a ClassLoss, such as align_det.losses.FocalLoss.")
        self.box_loss, self.takes_deltas = box_loss, getattr(box_loss, "takes_deltas", False)
        self.hard_class_loss = class_loss or FocalLoss(focal_alpha, focal_gamma)
        self.soft_class_loss = class_loss or QualityFocalLoss(gamma=focal_gamma)
        self.box_weight, self.quality_weight = box_weight, quality_weight
        self.balance_objects = balance_objects
        self.normalizer = normalizer or Normalizer()

    def objection(self, head: HeadTraits) -> str | None:
        if self.takes_deltas and not head.has_deltas:
            return 'The L1 box loss requires anchor deltas, which this head does not predict. Use box_loss="giou".'
        return None

    def forward(self, predictions: DensePredictions, targets: Targets, assignment: Assignment) -> dict[str, Tensor]:
        positives = self._gather_positives(targets, assignment)
        class_total, box_total, num_positives = self.normalizer(assignment)
        losses = {
            "loss_cls": self._compute_class_loss(predictions, assignment, positives) / class_total,
            "loss_box_reg": self.box_weight * self._compute_box_loss(predictions, assignment, positives) / box_total,
        }
        if predictions.quality_logits is not None:
            logits, quality = predictions.quality_logits[positives.indices], assignment.quality[positives.indices]
            quality_loss = F.binary_cross_entropy_with_logits(logits, quality, positives.weights, reduction="sum")
            losses[f"loss_{assignment.quality_name}"] = self.quality_weight * quality_loss / num_positives
        return losses

    def _gather_positives(self, targets: Targets, assignment: Assignment) -> _Positives:
        image, location = get_covering_indices(assignment.positive)
        gt_index = assignment.matched[image, location].clamp(min=0)
        valid_mask = assignment.positive[image, location]
        weights = valid_mask.float()
        if self.balance_objects:
            counts = assignment.count_positives_per_box(targets)  # (B, G)
            totals = torch.stack([counts.sum(), counts.count_nonzero()])
            num_positives, num_gt = reduce_over_micro_batches(totals, mean_over_ranks)
            weights = (num_positives / (num_gt * counts[image, gt_index])).where(valid_mask, 0)
        classes, boxes = targets.classes[image, gt_index], targets.boxes[image, gt_index]
        return _Positives((image, location), valid_mask, classes, boxes, weights)

    def _compute_class_loss(
        self, predictions: DensePredictions, assignment: Assignment, positives: _Positives
    ) -> Tensor:
        """Sum the loss over all classes of all non-ignored locations. With soft targets, this is TOOD's eq. 11.

        All N x K logits are scored as negatives, and each positive's ground-truth class is then corrected, so no
        one-hot target is built. Only a teacher's soft labels need a dense (B, N, K) target.
        """
        loss = self.hard_class_loss if assignment.soft_targets is None else self.soft_class_loss
        if assignment.class_targets is not None:
            losses = loss.compute_soft_label_loss(predictions.logits, assignment.class_targets).sum(-1)  # (B, N)
            background = (losses * (assignment.matched == BACKGROUND)).sum()
            return background + (losses[positives.indices] * positives.weights).sum()

        gt_class_logits = predictions.logits[*positives.indices, positives.classes]
        if not loss.learns_quality:
            targets = positives.valid_mask.float()
        elif assignment.soft_targets is not None:
            targets = assignment.soft_targets[positives.indices]
        else:
            targets = iou(predictions.boxes[positives.indices].detach(), positives.boxes).where(positives.valid_mask, 0)

        all_negative = (loss.compute_background_loss(predictions.logits) * (assignment.matched != IGNORED)).sum()
        correction = (loss.negative(gt_class_logits) * positives.valid_mask).sum()
        negatives = (all_negative - correction).clamp(min=0)
        return negatives + (loss.positive(gt_class_logits, targets) * positives.weights).sum()

    def _compute_box_loss(self, predictions: DensePredictions, assignment: Assignment, positives: _Positives) -> Tensor:
        """Sum the loss over the positives, with the assigner's weights. With TAL's weights, this is TOOD's eq. 12."""
        # Non-positives have weight 0. Substitute their anchors for their boxes, to avoid 0 * inf.
        _, locations = positives.indices
        anchors, valid_mask = predictions.grid.anchors[locations], positives.valid_mask.unsqueeze(-1)
        gt_boxes = torch.where(valid_mask, positives.boxes, anchors)
        if self.takes_deltas and predictions.deltas is not None:
            losses = self.box_loss(predictions.deltas[positives.indices], compute_anchor_deltas(anchors, gt_boxes))
        else:
            losses = self.box_loss(torch.where(valid_mask, predictions.boxes[positives.indices], anchors), gt_boxes)
        return (losses * assignment.box_weights[positives.indices] * positives.weights).sum()

    # Whether the losses use a teacher's `Assignment.class_targets` and box weights.
    supports_soft_labels = Capability(forward, _gather_positives, _compute_class_loss, _compute_box_loss)
