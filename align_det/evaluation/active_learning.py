"""Rank unlabeled images for labeling, by uncertainty and diversity."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
from detectron2.structures import Instances
from torch import Tensor
from torchvision.ops import nms

MIN_SCORE_RATIO = 0.5  # a detection below this fraction of its class's threshold has no uncertainty
_SAME_OBJECT_IOU = 0.7
_THUMBNAIL_SIDE = 16
_NOVEL_RMS_DISTANCE = 12  # gray levels between two thumbnails, from which they count as entirely different
_COMPARED_IMAGES = 1000  # lower-ranked images are not compared with each other, which keeps the time linear


def compute_uncertainty(detections: Instances, thresholds: Tensor) -> float:
    """Sum the uncertainty of an image's objects: 1 at the class's threshold, and 0 at half of it and at a score of 1.

    Args:
        detections: all that score at least `MIN_SCORE_RATIO` of their class's threshold.
        thresholds: (num_classes,) score thresholds.
    """
    detections = detections[nms(detections.pred_boxes.tensor, detections.scores, _SAME_OBJECT_IOU)]
    threshold = thresholds[detections.pred_classes]
    min_score = MIN_SCORE_RATIO * threshold
    rising = (detections.scores - min_score) / (threshold - min_score).clamp(min=1e-6)
    falling = (1 - detections.scores) / (1 - threshold).clamp(min=1e-6)
    return torch.minimum(rising, falling).clamp(0, 1).sum().item()


def make_thumbnail(pixels: np.ndarray) -> np.ndarray:
    return cv2.resize(pixels, (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE), interpolation=cv2.INTER_AREA).ravel()


def rank_for_labeling(uncertainties: Sequence[float], thumbnails: Sequence[np.ndarray]) -> list[int]:
    """Return image indices by descending uncertainty, discounted by the similarity to higher-ranked images.

    The discount separates consecutive video frames, and orders images without uncertainty by diversity.
    """
    weights = torch.tensor(uncertainties, dtype=torch.float32) + 0.01
    features = torch.from_numpy(np.stack(thumbnails)).float()
    novelty, order = torch.ones_like(weights), []
    for _ in range(min(len(weights), _COMPARED_IMAGES)):
        best = int((weights * novelty).argmax())
        order.append(best)
        distances = torch.cdist(features, features[best : best + 1], compute_mode="donot_use_mm_for_euclid_dist")[:, 0]
        novelty = novelty.minimum(distances / features.shape[1] ** 0.5 / _NOVEL_RMS_DISTANCE)
        novelty[best] = -1
    remaining = (weights * novelty).argsort(descending=True, stable=True)[: len(weights) - len(order)]
    return order + remaining.tolist()
