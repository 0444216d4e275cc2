"""The criterion of query-based detectors, with Rank-DETR's GIoU-aware classification loss.

Shapes: B images, G ground-truth boxes, Q queries, K classes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from align_det.errors import check_choice
from align_det.ops.boxes import cxcywh_to_xyxy, generalized_iou
from align_det.ops.distributed import mean_over_ranks
from align_det.ops.focal import background_focal_loss, focal_negative, focal_positive, quality_focal_loss
from align_det.ops.micro_batch import get_micro_batch_fraction, reduce_over_micro_batches
from align_det.structures import QueryGroup


@dataclass(frozen=True)
class QueryCriterion:
    """Compute classification, L1 and GIoU losses for each layer of each query group, divided by the match count.

    Args:
        class_loss: the loss of a matched decoder query. "giou_aware" (the paper's GCL) and "varifocal" have a
            GIoU-based target. "focal" has the target 1, and is always used for proposals and denoising queries.
        class_weight, l1_weight, giou_weight: weights of the three losses.
        focal_alpha, focal_gamma: parameters of the classification loss.
    """

    class_loss: str = "giou_aware"
    class_weight: float = 2.0
    l1_weight: float = 5.0
    giou_weight: float = 2.0
    focal_alpha: float = 0.25
    focal_gamma: float = 2.0

    def __post_init__(self) -> None:
        check_choice("The class_loss", self.class_loss, ["giou_aware", "varifocal", "focal"])

    def __call__(self, groups: Sequence[QueryGroup], matches: Sequence[Tensor]) -> dict[str, Tensor]:
        """Return the weighted losses under the official code's names, for the output of a `HungarianMatcher`."""
        num_gt = reduce_over_micro_batches(groups[0].targets.valid_mask.sum().float(), mean_over_ranks)
        weights = {"class": self.class_weight, "bbox": self.l1_weight, "giou": self.giou_weight}
        losses = {}
        for group, query_indices in zip(groups, matches, strict=True):
            if group.fixed_matches:
                num_matches = num_gt.clamp(min=1) * group.fixed_matches.queries_per_gt
            else:
                num_matches = (num_gt * group.queries_per_gt).clamp(min=1)
            for name, sums in self._compute_loss_sums(group, query_indices).items():
                per_layer = weights[name] / get_micro_batch_fraction() * sums / num_matches
                for suffix, loss in zip(group.layer_suffixes, per_layer.unbind(), strict=True):
                    losses[f"loss_{name}{suffix}"] = loss
        return losses

    def compute_positive_loss(self, logits: Tensor, giou: Tensor, role: str) -> Tensor:
        """Compute the loss for a matched query's logit of its ground-truth class.

        The GIoU-aware classification loss is |t - p|^gamma * BCE(p, t), with the target t = (GIoU + 1) / 2. The
        official code also multiplies it by alpha.
        """
        if self.class_loss == "focal" or role in ("enc", "dn"):
            return self.focal_alpha * focal_positive(logits, self.focal_gamma)
        target = (giou + 1) / 2
        if self.class_loss == "varifocal":
            return target * F.binary_cross_entropy_with_logits(logits, target, reduction="none")
        return self.focal_alpha * quality_focal_loss(logits, target, self.focal_gamma)

    def _compute_loss_sums(self, group: QueryGroup, query_indices: Tensor) -> dict[str, Tensor]:
        """Return each unweighted loss as (layers,) sums."""
        is_matched = query_indices >= 0  # (layers, B, queries_per_gt, G)
        logits, boxes = _gather_matched_predictions(group, query_indices.clamp(min=0))
        gt_boxes = group.targets.normalized_boxes.unsqueeze(1)
        giou = generalized_iou(cxcywh_to_xyxy(boxes), cxcywh_to_xyxy(gt_boxes), QueryGroup.IOU_SMOOTHING)

        def sum_matched(values: Tensor) -> Tensor:
            return values.where(is_matched, 0).flatten(1).sum(1)

        # Score all Q x K logits as negatives and subtract the matched ones, so no one-hot target is built.
        all_negative = background_focal_loss(group.logits, self.focal_gamma)  # (layers, B, Q)
        if group.fixed_matches:
            all_negative = all_negative * group.fixed_matches.valid_mask
        negatives = all_negative.flatten(1).sum(1) - sum_matched(focal_negative(logits, self.focal_gamma))
        negatives = (1 - self.focal_alpha) * negatives.clamp(min=0)
        positives = sum_matched(self.compute_positive_loss(logits, giou.detach(), group.role))
        return {
            "class": negatives + positives,
            "bbox": sum_matched((boxes - gt_boxes).abs().sum(-1)),
            "giou": sum_matched(1 - giou),
        }


def _gather_matched_predictions(group: QueryGroup, query_indices: Tensor) -> tuple[Tensor, Tensor]:
    """Gather the ground-truth class logit and the box of each of the (layers, B, queries_per_gt, G) matches."""
    flat_indices = query_indices * group.logits.shape[-1] + group.targets.classes.unsqueeze(1)  # into Q * K
    logits = group.logits.flatten(2).gather(2, flat_indices.flatten(2)).view_as(query_indices)
    boxes = group.boxes.gather(2, query_indices.flatten(2).unsqueeze(-1).expand(-1, -1, -1, 4))
    return logits, boxes.view(*query_indices.shape, 4)
