"""Dense heads, which map pyramid features to `DensePredictions`."""

from align_det.modeling.heads.base import DENSE_HEAD_REGISTRY, Anchors, DeltaCoder, DenseHead, DistanceCoder
from align_det.modeling.heads.fam3d import FAM3DHead
from align_det.modeling.heads.task_aligned import TaskAlignedHead
from align_det.modeling.heads.tower import TowerHead

__all__ = [
    "DENSE_HEAD_REGISTRY",
    "Anchors",
    "DeltaCoder",
    "DenseHead",
    "DistanceCoder",
    "FAM3DHead",
    "TaskAlignedHead",
    "TowerHead",
]
