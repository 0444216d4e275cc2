"""RetinaNet's assignment (Lin et al., 2017)."""

from dataclasses import dataclass

import torch

from align_det.assignment.base import Assigner
from align_det.ops import boxes as box_ops
from align_det.ops.boxes import batched_gather
from align_det.structures import BACKGROUND, IGNORED, Assignment, DensePredictions, HeadTraits, Targets


@dataclass(frozen=True)
class MaxIoUAssigner(Assigner):
    """Assign each anchor to its highest-IoU box, by IoU thresholds. Each box's best anchors are always positive.

    The defaults are Detectron2's; MMDetection's RetinaNet enables both flags. IoU ties go to the lowest box index.

    Args:
        positive_iou: minimum IoU of a positive.
        negative_iou: an anchor below this IoU is background. Anchors between the two thresholds are ignored.
        best_anchors_follow_box: assign a box's best anchors to that box instead of to their highest-IoU box. An anchor
            that is best for several boxes is assigned to the last.
        ignore_batch_padding: ignore anchors in the padding that a larger image in the batch causes.
    """

    positive_iou: float = 0.5
    negative_iou: float = 0.4
    best_anchors_follow_box: bool = False
    ignore_batch_padding: bool = False

    @torch.no_grad()
    def __call__(self, predictions: DensePredictions, targets: Targets) -> Assignment:
        grid = predictions.grid
        padding = grid.get_padding_mask(targets.padded_sizes) if self.ignore_batch_padding else None  # (B, N)
        best_iou = grid.points.new_full((len(targets.boxes), len(grid)), -1.0)
        gt_index = torch.zeros_like(best_iou, dtype=torch.int32)  # each anchor's highest-IoU box
        forced_gt = torch.zeros_like(gt_index)  # 1-based index of the last box whose best anchor this is, or 0
        num_matches = torch.zeros_like(gt_index)
        for start, chunk in targets.iter_chunks(len(grid)):
            iou = box_ops.iou((chunk.boxes * chunk.valid_mask.unsqueeze(-1)).unsqueeze(2), grid.anchors)  # (B, G, N)
            if padding is not None:
                iou.masked_fill_(padding.unsqueeze(1), 0)
            chunk_iou, chunk_gt = iou.max(1)
            gt_index = torch.where(chunk_iou > best_iou, start + chunk_gt, gt_index)
            best_iou = best_iou.maximum(chunk_iou)

            is_best_anchor = iou == iou.amax(-1, keepdim=True).clamp(min=torch.finfo(iou.dtype).tiny)
            gt_ids = torch.arange(start + 1, start + 1 + iou.shape[1], dtype=torch.int32, device=iou.device)
            forced_gt = forced_gt.maximum((is_best_anchor * gt_ids.unsqueeze(1)).amax(1))
            num_matches += (is_best_anchor | (iou >= self.positive_iou)).sum(1, dtype=torch.int32)

        if self.best_anchors_follow_box:
            gt_index = torch.where(forced_gt > 0, forced_gt - 1, gt_index)
        is_positive = (forced_gt > 0) | (best_iou >= self.positive_iou)
        negative_label = torch.where(best_iou < self.negative_iou, BACKGROUND, IGNORED)
        assignment = Assignment(
            matched=torch.where(is_positive, gt_index, negative_label),
            ambiguous=num_matches > 1,
            quality=box_ops.iou(predictions.boxes, batched_gather(targets.boxes, gt_index)).where(is_positive, 0),
            quality_name="iou",
            box_weights=is_positive.float(),
        )
        return assignment if padding is None else assignment.mark_ignored(padding)

    def objection(self, head: HeadTraits) -> str | None:
        if not head.regresses_anchors:
            return (
                "MaxIoUAssigner selects anchors whose center may lie outside the box, which an anchor-free head "
                "cannot regress. Use an anchor-based head, or another assigner."
            )
        return None
