"""TOOD's task-aligned sample assignment (Feng et al., 2021, section 3.2.1).

Shapes: B images, G ground-truth boxes, N locations, k = `topk`.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from align_det.assignment.base import Assigner
from align_det.assignment.candidates import Picks
from align_det.ops import boxes as box_ops
from align_det.ops.boxes import batched_gather
from align_det.structures import Assignment, DensePredictions, Targets


@dataclass(frozen=True)
class TaskAlignedAssigner(Assigner, display_name="TAL"):
    """Assign each ground-truth box the locations with the highest alignment metric t, with soft class targets.

    A location selected by several boxes is assigned to the one with the highest IoU; ties go to the lowest box index.
    Ties at a box's k-th metric are broken arbitrarily, as in the official code.

    Args:
        topk: the paper's m, the number of locations per box over all levels.
        alpha: exponent of the classification score s.
        beta: exponent of the IoU u.
    """

    topk: int = 13
    alpha: float = 1.0
    beta: float = 6.0

    @torch.no_grad()
    def __call__(self, predictions: DensePredictions, targets: Targets) -> Assignment:
        grid = predictions.grid
        padding = grid.get_padding_mask(targets.padded_sizes)  # (B, N)

        # 1. Select each box's top-k locations by t. Chunking the boxes bounds the peak memory.
        chunks = [self.select_topk(predictions, chunk, padding) for _, chunk in targets.iter_chunks(len(grid))]
        alignment, iou, locations = (torch.cat(values, dim=1) for values in zip(*chunks, strict=True))  # (B, G, k)

        # 2. Drop those outside the box after the top-k, as in the official code. YOLO variants filter first.
        picks = Picks(grid, locations, active=targets.valid_mask.unsqueeze(-1) & (alignment > 0))
        picks = picks.inside(targets.boxes)

        # 3. Resolve conflicts by u, not by t.
        positives = picks.resolve_conflicts(by=iou)

        # 4. The normalized t is both the class target (eq. 11) and the weight of the box loss (eq. 12).
        soft_targets = positives.per_location(self.normalize_alignment_metric(alignment, iou, positives.active))
        assignment = Assignment(
            matched=positives.matched(),
            ambiguous=picks.contested(),
            quality=positives.per_location(iou),
            quality_name="iou",
            box_weights=soft_targets,
            soft_targets=soft_targets,
        )
        return assignment.mark_ignored(padding)

    def select_topk(
        self, predictions: DensePredictions, targets: Targets, padding: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return each box's k largest t, their u and their locations: (B, G, k) each, unsorted."""
        iou = box_ops.iou(targets.boxes.unsqueeze(2), predictions.boxes.unsqueeze(1))  # u: (B, G, N)
        scores = batched_gather(predictions.logits.mT, targets.classes).sigmoid_()  # s: (B, G, N)
        alignment = self.compute_alignment_metric(scores, iou)
        alignment *= ~padding.unsqueeze(1)
        alignment, locations = alignment.topk(min(self.topk, len(predictions.grid)), sorted=False)
        return alignment, iou.gather(-1, locations), locations

    def compute_alignment_metric(self, scores: Tensor, iou: Tensor) -> Tensor:
        """Compute t = s^alpha * u^beta (eq. 9) from (B, G, N) tensors, overwriting `scores`."""
        scores **= self.alpha
        # Use (u^2)^(beta / 2): PyTorch has fast paths for exponents 2 and 3, but not for 6.
        iou_term = iou.square()
        iou_term **= self.beta / 2
        scores *= iou_term
        return scores

    @staticmethod
    def normalize_alignment_metric(alignment: Tensor, iou: Tensor, is_positive: Tensor) -> Tensor:
        """Compute the paper's t-hat = t / max t * max u, with maxima over each box's positives. All are (B, G, k)."""
        max_alignment = alignment.where(is_positive, 0).amax(-1, keepdim=True)
        max_iou = iou.where(is_positive, 0).amax(-1, keepdim=True)
        return alignment / (max_alignment + 1e-7) * max_iou  # the official epsilon, which matters while t is tiny
