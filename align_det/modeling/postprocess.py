"""Convert dense predictions to detections.

Shapes: B images, N locations, K classes, M top-k slots. A pair is one (location, class) combination.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from detectron2.structures import Boxes, Instances
from torch import Tensor
from torchvision.ops import clip_boxes_to_image

from align_det.errors import check_choice
from align_det.modeling.meta_arch.base import Selection
from align_det.ops.boxes import batched_gather, clip_boxes, get_box_sizes
from align_det.ops.nms import class_aware_nms, parallel_nms
from align_det.ops.tracing import top_k, traceable_min
from align_det.structures import Candidates, DensePredictions
from align_det.utils.capabilities import Capability

_PRE_NMS_TOP_K = 1000  # `select` computes the pairwise IoU of this many boxes


@dataclass(frozen=True)
class PostProcessor:
    """Keep each level's top (location, class) pairs, then run class-wise NMS. The returned boxes are not clipped.

    Args:
        score_threshold: minimum score of a pair, exclusive.
        pairs_per_level: maximum number of pairs that one pyramid level passes to NMS.
        nms_threshold: IoU above which a box suppresses a lower-scoring box of its class.
        max_detections: maximum number of detections per image after NMS.
        fusion: how a quality branch enters the score. "geometric_mean" is sqrt(p * quality), applied before the top-k
            selection (OTA). "product" is p * quality, applied after a top-k selection by p (FCOS, ATSS).
        cap_pairs_at_locations: limit a level's pairs to its number of locations, as in OTA's code.
        choose_locations: `pairs_per_level` counts locations, each with all its classes, as in AugFPN's code.
        clip_for_nms: clip the boxes to the image for the comparison in NMS.
        drop_empty_boxes: remove zero-area boxes before NMS, so that they do not count toward `max_detections`.
    """

    score_threshold: float = 0.05
    pairs_per_level: int = 1000
    nms_threshold: float = 0.6
    max_detections: int = 100
    fusion: str = "geometric_mean"
    cap_pairs_at_locations: bool = False
    choose_locations: bool = False
    clip_for_nms: bool = False
    drop_empty_boxes: bool = False

    def __post_init__(self) -> None:
        check_choice("The post-processor's fusion", self.fusion, ["geometric_mean", "product"])

    def __call__(self, predictions: DensePredictions, image_sizes: Sequence[tuple[int, int]]) -> list[Instances]:
        """Return each image's detections by descending score. `image_sizes` holds (height, width) pairs."""
        return [self._detect(predictions, index, size) for index, size in enumerate(image_sizes)]

    def get_candidates(self, predictions: DensePredictions, image_sizes: Sequence[tuple[int, int]]) -> list[Candidates]:
        """Return each image's predictions before thresholding and NMS."""

        def score_classes(index: int, classes: Tensor) -> Tensor:
            scores = batched_gather(predictions.logits[index], classes).sigmoid()
            if predictions.quality_logits is None:
                return scores
            return (scores * predictions.quality_logits[index].sigmoid()) ** (1 if self.fusion == "product" else 0.5)

        return [Candidates(predictions.boxes[i], partial(score_classes, i), size) for i, size in enumerate(image_sizes)]

    def unfuse_scores(self, predictions: DensePredictions, scores: Tensor) -> Tensor:
        """Invert the fusion: return the class probabilities that give the (B, N, K) final `scores`."""
        if predictions.quality_logits is None:
            return scores
        quality = predictions.quality_logits.detach().sigmoid().unsqueeze(-1).clamp(min=1e-6)
        return ((scores if self.fusion == "product" else scores.square()) / quality).clamp(max=1)

    def _detect(self, predictions: DensePredictions, index: int, size: tuple[int, int]) -> Instances:
        scores, quality = self._compute_scores(predictions, index)  # (N, K), and (N, 1) or None
        level_sizes = predictions.grid.level_sizes
        if self.choose_locations:
            max_scores = scores.amax(1, keepdim=True)
            top, _ = self._select_top_pairs(max_scores if quality is None else max_scores * quality, level_sizes, 0)
            rows, classes = (scores[top] > self.score_threshold).nonzero(as_tuple=True)
            locations = top[rows]
        else:
            locations, classes = self._select_top_pairs(scores, level_sizes, self.score_threshold)
        boxes, scores = predictions.boxes[index, locations], scores[locations, classes]
        if quality is not None:
            scores = scores * quality[locations, 0]

        nms_boxes = clip_boxes_to_image(boxes, size) if self.clip_for_nms else boxes
        if self.drop_empty_boxes:
            keep = (get_box_sizes(nms_boxes) > 0).all(1).nonzero().squeeze(1)
            boxes, nms_boxes, scores, classes = boxes[keep], nms_boxes[keep], scores[keep], classes[keep]
        keep = class_aware_nms(
            nms_boxes, scores, classes, predictions.logits.shape[2], self.nms_threshold, self.max_detections
        )
        return Instances(size, pred_boxes=Boxes(boxes[keep]), scores=scores[keep], pred_classes=classes[keep])

    def _compute_scores(self, predictions: DensePredictions, images: int | slice) -> tuple[Tensor, Tensor | None]:
        """Return the scores that rank the pairs, and the quality that multiplies them afterward, or None."""
        scores = predictions.logits[images].sigmoid()
        if predictions.quality_logits is None:
            return scores, None
        quality = predictions.quality_logits[images].sigmoid().unsqueeze(-1)
        return ((scores * quality).sqrt_(), None) if self.fusion == "geometric_mean" else (scores, quality)

    def _select_top_pairs(self, scores: Tensor, level_sizes: Sequence[int], threshold: float) -> tuple[Tensor, Tensor]:
        """Return the locations and classes of each level's top pairs above `threshold`."""
        num_classes = scores.shape[1]
        pairs, start = [], 0
        for level in scores.split(list(level_sizes)):
            flat = level.flatten()
            above = (flat > threshold).nonzero().squeeze(1)
            pairs.append(above[top_k(flat[above], self._get_level_limit(level.shape[0]))[1]] + start)
            start = start + flat.shape[0]
        index = torch.cat(pairs)
        return index // num_classes, index % num_classes

    def _get_level_limit(self, level_size: int) -> int:
        return traceable_min(self.pairs_per_level, level_size) if self.cap_pairs_at_locations else self.pairs_per_level

    # The same post-processing in static shapes, for CUDA graphs and for runtimes without control flow

    def select(self, predictions: DensePredictions, image_sizes: Tensor) -> Selection | None:
        """Return `__call__`'s detections for (B, 2) widths and heights, or None unless `supports_selection`."""
        if not self.supports_selection:
            return None
        boxes, scores, classes = self.select_top_k(predictions, _PRE_NMS_TOP_K)
        nms_boxes = clip_boxes(boxes, image_sizes.unsqueeze(1)) if self.clip_for_nms else boxes
        valid_mask = scores > 0
        if self.drop_empty_boxes:
            valid_mask = valid_mask & (get_box_sizes(nms_boxes) > 0).all(2)
        keep, has_converged = parallel_nms(nms_boxes, classes, valid_mask, self.nms_threshold)
        ranks = keep.cumsum(1)
        is_k_sufficient = (scores[:, -1] == 0) | (ranks[:, -1] >= self.max_detections)
        valid_mask = keep & (ranks <= self.max_detections)
        return Selection(boxes, scores, classes, valid_mask, is_complete=has_converged & is_k_sufficient)

    def select_top_k(self, predictions: DensePredictions, k: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the top `k` NMS inputs by descending score: (B, M, 4) boxes, (B, M) scores and (B, M) classes.

        An unused slot has a score of 0. M is less than `k` only if the grid has fewer pairs.
        """
        scores, quality = self._compute_scores(predictions, slice(None))  # (B, N, K), and (B, N, 1) or None
        fused = scores if quality is None else scores * quality
        level_sizes = list(predictions.grid.level_sizes)
        # With a single ranking, a per-level limit of at least k has no effect.
        has_two_rankings = quality is not None or self.choose_locations
        if has_two_rankings or not all(self._get_level_limit(size) >= k for size in level_sizes):
            ranked = fused.amax(2, keepdim=True) if self.choose_locations else scores
            within_limits = [self._compute_top_k_mask(level) for level in ranked.split(level_sizes, dim=1)]
            fused = fused * torch.cat(within_limits, dim=1)
        fused = (fused * (scores > self.score_threshold)).flatten(1)

        top_scores, pairs = fused.topk(min(k, fused.shape[1]))
        num_classes = scores.shape[2]
        locations = pairs // num_classes
        return batched_gather(predictions.boxes, locations), top_scores, pairs - locations * num_classes

    def _compute_top_k_mask(self, level: Tensor) -> Tensor:
        """Mask the (B, locations, K or 1) scores within the level's limit, as floats: OpenCV cannot load booleans."""
        limit = self._get_level_limit(level.shape[1])
        if limit >= level.shape[1] * level.shape[2]:
            return torch.ones_like(level)
        return (level >= level.flatten(1).topk(limit).values[:, -1:, None]).float()

    # Whether `select` agrees with `__call__`.
    supports_selection = Capability(
        __call__, _detect, _compute_scores, _select_top_pairs, _get_level_limit, select_top_k, _compute_top_k_mask
    )
