"""Classification and box regression losses, and the criteria of dense and query-based detectors."""

from align_det.losses.box_losses import CIoULoss, DIoULoss, GIoULoss, L1Loss
from align_det.losses.class_losses import ClassLoss, FocalLoss, QualityFocalLoss, VarifocalLoss
from align_det.losses.dense import DenseCriterion, Normalizer
from align_det.losses.query import QueryCriterion

__all__ = [
    "CIoULoss",
    "ClassLoss",
    "DIoULoss",
    "DenseCriterion",
    "FocalLoss",
    "GIoULoss",
    "L1Loss",
    "Normalizer",
    "QualityFocalLoss",
    "QueryCriterion",
    "VarifocalLoss",
]
