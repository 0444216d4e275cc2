"""Dataset formats, augmentation and loaders."""

from align_det.data.datasets.discovery import load_split, load_unlabeled
from align_det.data.datasets.split import Split
from align_det.data.loaders import LoaderSchedule, SemiSupervisedLoader, TrainLoader, ValidationLoader
from align_det.data.transforms.augmentations import ColorJitter, RandomFlip, Resize, ZoomAndShift
from align_det.data.transforms.mosaic import Canvas
from align_det.data.transforms.strong import RandomColorOp, RandomErase, RandomGeometricOp, RandomOrder

__all__ = [
    "Canvas",
    "ColorJitter",
    "LoaderSchedule",
    "RandomColorOp",
    "RandomErase",
    "RandomFlip",
    "RandomGeometricOp",
    "RandomOrder",
    "Resize",
    "SemiSupervisedLoader",
    "Split",
    "TrainLoader",
    "ValidationLoader",
    "ZoomAndShift",
    "load_split",
    "load_unlabeled",
]
