"""Non-maximum suppression."""

from typing import Any

import torch
from torch import Tensor
from torchvision.ops import batched_nms, nms

from align_det.ops.boxes import iou
from align_det.ops.tracing import top_k

_MAX_BOXES_PER_CALL = 30_000  # NMS is quadratic. Above this, torchvision runs it per class
_PARALLEL_NMS_ITERS = 16


def class_aware_nms(
    boxes: Tensor, scores: Tensor, classes: Tensor, num_classes: int, threshold: float, limit: int
) -> Tensor:
    """Return the indices of the top `limit` boxes that per-class NMS keeps, by descending score.

    No box affects a higher-scoring one, so NMS runs on the top-k boxes, and k grows only if too few are kept.

    Args:
        boxes: (N, 4).
        scores: (N,).
        classes: (N,), each less than `num_classes`. A box suppresses only its own class.
        threshold: the IoU above which a box suppresses a lower-scoring one.
        limit: the maximum number of boxes to keep.
    """
    if torch.jit.is_tracing():
        per_class = (classes == torch.arange(num_classes).unsqueeze(1)) * scores
        kept = _OnnxNMS.apply(boxes[None], per_class[None], threshold, torch.as_tensor(limit).view(1))[:, 2]
        return kept[top_k(scores[kept], limit)[1]]
    if not len(boxes):
        return classes.new_empty(0)
    count = 4 * limit
    while True:
        top_scores, top_indices = scores.topk(min(count, len(scores)))
        # Offset each class to a disjoint region, in float64, since float32 would lose subpixel precision.
        offset_boxes = boxes[top_indices].double()
        offset_boxes += classes[top_indices].unsqueeze(1) * (offset_boxes.max() - offset_boxes.min() + 1)
        if len(top_indices) > _MAX_BOXES_PER_CALL:
            kept = top_indices[batched_nms(offset_boxes, top_scores.double(), classes[top_indices], threshold)]
        else:
            kept = top_indices[nms(offset_boxes, top_scores.double(), threshold)]
        if len(kept) >= limit or count >= len(scores):
            return kept[:limit]
        count *= 4


def parallel_nms(boxes: Tensor, classes: Tensor, valid_mask: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
    """Run batched greedy NMS with static shapes, using the iteration of Cluster-NMS (Zheng et al., 2021).

    A box is kept if no kept box with a higher score overlaps it. Each iteration applies that rule to all boxes, and
    resolves one more link of every overlap chain. The rule's only fixed point is the result of greedy NMS.

    Args:
        boxes: (B, M, 4), sorted by descending score.
        classes: (B, M). A box suppresses only its own class.
        valid_mask: (B, M), False on padding.
        threshold: the IoU above which a box suppresses a lower-scoring one.

    Returns:
        A (B, M) mask of the kept boxes, and a (B,) mask of the images that reached the fixed point.
    """
    boxes_fp64 = boxes.double()  # as in `class_aware_nms`
    overlaps = iou(boxes_fp64.unsqueeze(2), boxes_fp64.unsqueeze(1)) > threshold
    suppressors = (overlaps & (classes.unsqueeze(2) == classes.unsqueeze(1))).tril(-1)  # (B, box, higher-scoring box)
    keep = previous_keep = valid_mask
    for _ in range(_PARALLEL_NMS_ITERS):
        is_suppressed = (suppressors & keep.unsqueeze(1)).any(2)
        previous_keep, keep = keep, valid_mask & ~is_suppressed
    return keep, (keep == previous_keep).all(1)


class _OnnxNMS(torch.autograd.Function):
    """ONNX's operator: maps (1, N, 4) boxes and (1, K, N) scores to one (image, class, box) row per kept box."""

    @staticmethod
    def forward(ctx: Any, boxes: Tensor, scores: Tensor, threshold: float, limit: Tensor) -> Tensor:
        rows = scores.nonzero()
        return rows[batched_nms(boxes[0, rows[:, 2]], scores[scores != 0], rows[:, 1], threshold)]

    @staticmethod
    def symbolic(graph: Any, boxes: Any, scores: Any, threshold: float, limit: Any) -> Any:
        thresholds = (graph.op("Constant", value_t=torch.tensor([value])) for value in (threshold, 0.0))
        return graph.op("NonMaxSuppression", boxes, scores, limit, *thresholds)
