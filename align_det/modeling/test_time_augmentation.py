"""OTA's multi-scale testing: 13 sizes, each also flipped horizontally, merged by soft box voting."""

from collections.abc import Iterator
from math import inf
from typing import Any

import numpy as np
import torch
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn

from align_det.data import Resize
from align_det.data.dataset_mapper import apply_augmentations
from align_det.modeling.meta_arch.base import get_original_size
from align_det.ops.boxes import compute_box_areas, iou

MAX_DETECTIONS = 300
# Each entry is (short side, maximum long side, minimum box size, maximum box size), for a test size of 800. Box sizes
# are in original pixels. Small views detect the large objects, and large views the small objects.
_SCALES = (
    *((side, 3000, 96, inf) for side in (400, 500)),
    *((side, 3000, 64, inf) for side in (600, 640, 700)),
    *((side, 3000, 0, inf) for side in (900, 1000)),
    *((side, 3000, 0, 256) for side in (1100, 1200)),
    *((side, 3000, 0, 192) for side in (1300, 1400)),
    (1800, 3000, 0, 96),
    (800, 1333, 0, inf),
)


class MultiScale(nn.Module):
    """Run a detector on several resized and flipped views of each image, and merge the results by box voting.

    Args:
        model: any box detector that has Detectron2's interface.
        image_size: the model's test-time short side, which scales the sizes of the views.
        max_detections: number of top detections to keep per view, and in the result.
        keep_from: also keep the detections beyond `max_detections` that have at least this score.
        flip: whether to add the horizontal flip of each view.
    """

    def __init__(
        self,
        model: Any,
        image_size: int = 800,
        max_detections: int = MAX_DETECTIONS,
        keep_from: float = inf,
        flip: bool = True,
    ) -> None:
        super().__init__()
        self.model, self.input_format, self.ratio = model, model.input_format, image_size / 800
        self.max_detections, self.keep_from, self.flip = max_detections, keep_from, flip
        self.train(model.training)

    def forward(self, batch: list[dict[str, Any]]) -> list[dict[str, Instances]]:
        return [{"instances": self._detect(sample)} for sample in batch]

    def _detect(self, sample: dict[str, Any]) -> Instances:
        height, width = get_original_size(sample)
        results = []
        for image, is_flipped, min_size, max_size in self._iter_views(sample["image"].permute(1, 2, 0).cpu().numpy()):
            view = self.model([{"image": image, "height": height, "width": width}])[0]["instances"].to("cpu")
            view = self._keep_top_detections(view)
            boxes = view.pred_boxes.tensor
            if is_flipped:
                boxes = torch.stack([width - boxes[:, 2], boxes[:, 1], width - boxes[:, 0], boxes[:, 3]], dim=1)
            keep = (compute_box_areas(boxes) > min_size**2) & (compute_box_areas(boxes) < max_size**2)
            results.append((boxes[keep], view.scores[keep], view.pred_classes[keep]))
        boxes, scores, classes = map(torch.cat, zip(*results, strict=True))
        boxes, scores, classes = apply_box_voting(boxes, scores, classes)
        merged = Instances((height, width), pred_boxes=Boxes(boxes), scores=scores, pred_classes=classes)
        return self._keep_top_detections(merged)

    def _keep_top_detections(self, instances: Instances) -> Instances:
        return instances[: max(self.max_detections, int((instances.scores >= self.keep_from).sum()))]

    def _iter_views(self, pixels: np.ndarray) -> Iterator[tuple[Tensor, bool, float, float]]:
        """Yield each view's image, whether it is flipped, and the minimum and maximum size of the boxes to keep."""
        for side, max_side, min_size, max_size in _SCALES:
            image, _ = apply_augmentations(pixels, [Resize(max(1, round(side * self.ratio)), max_side / side)], "RGB")
            yield image, False, min_size, max_size
            if self.flip:
                yield image.flip(2), True, min_size, max_size


def apply_box_voting(
    boxes: Tensor, scores: Tensor, classes: Tensor, threshold: float = 0.65, min_score: float = 0.05
) -> tuple[Tensor, Tensor, Tensor]:
    """Replace each cluster's top box with the score-weighted mean box, and decay the scores of the other members.

    Args:
        boxes, scores, classes: (N, 4), (N,) and (N,) detections from all views.
        threshold: minimum IoU with a cluster's top box, of the same class, for a box to join the cluster.
        min_score: a member's score is multiplied by 1 - IoU, and the member is dropped if the result is below this.
    """
    order = scores.argsort(descending=True, stable=True)
    boxes, scores, classes = boxes[order], scores[order], classes[order]
    leaders, overlaps = torch.arange(len(scores)), torch.ones_like(scores)
    for class_id in classes.unique():
        remaining = (classes == class_id).nonzero().squeeze(1)
        while len(remaining):  # one IoU row at a time: the full matrix of a crowded image would take gigabytes
            ious = iou(boxes[remaining[0]], boxes[remaining])
            is_member = (ious >= threshold) | (remaining == remaining[0])
            leaders[remaining[is_member]], overlaps[remaining[is_member]] = remaining[0], ious[is_member]
            remaining = remaining[~is_member]

    is_leader = leaders == torch.arange(len(scores))
    weights = scores.unsqueeze(1).clamp(min=1e-30)
    weighted_sums = torch.zeros_like(boxes).index_add_(0, leaders, boxes * weights)
    total_weights = torch.zeros_like(weights).index_add_(0, leaders, weights)
    boxes = torch.where(is_leader.unsqueeze(1), weighted_sums / total_weights, boxes)
    scores = torch.where(is_leader, scores, scores * (1 - overlaps))
    keep = (is_leader | (scores >= min_score)).nonzero().squeeze(1)
    keep = keep[scores[keep].argsort(descending=True, stable=True)]
    return boxes[keep], scores[keep], classes[keep]
