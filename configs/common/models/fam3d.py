"""Consistent-Teacher's detector, and the RetinaNet of its Mean-Teacher baseline.

The detector's head, assigner, criterion and post-processor are in align_det/modeling/papers.py.
"""

from detectron2.config import LazyCall as L

from align_det.assignment import MaxIoUAssigner
from align_det.config import derivable
from align_det.losses import Normalizer
from align_det.modeling import FAM3D, DeltaCoder, DenseDetector, TowerHead

from ..inputs import torchvision
from ..mmdetection import backbone

model = L(FAM3D)(backbone=backbone, **FAM3D.get_paper_components(), num_classes=derivable(80), **torchvision)


def use_tower_head(detector):
    detector._target_ = DenseDetector
    detector.head.update(_target_=TowerHead, box_coder=L(DeltaCoder)(), conv_bias=False, quality_branch=False)


def use_static_assignment(detector):
    detector.assigner = L(MaxIoUAssigner)(best_anchors_follow_box=True, ignore_batch_padding=True)
    detector.criterion.normalizer = L(Normalizer)(at_least_one_per_image=True)


def use_retinanet(detector):
    use_tower_head(detector)
    use_static_assignment(detector)
    sizes = [4 * 2 ** (index / 3) for index in range(3)]
    detector.head.anchors.update(sizes=sizes, aspect_ratios=[0.5, 1.0, 2.0], ratio_major=True)
    detector.postprocessor.clip_for_nms = True
