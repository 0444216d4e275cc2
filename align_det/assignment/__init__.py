"""Label assignment: match anchors or queries to ground-truth boxes."""

from align_det.assignment.adaptive import AdaptiveAssigner
from align_det.assignment.atss import ATSSAssigner
from align_det.assignment.base import Assigner, PhasedAssigner
from align_det.assignment.candidates import Picks
from align_det.assignment.fcos import FCOSAssigner
from align_det.assignment.hungarian import HungarianMatcher
from align_det.assignment.max_iou import MaxIoUAssigner
from align_det.assignment.ota import OTAAssigner
from align_det.assignment.paa import PAAAssigner
from align_det.assignment.task_aligned import TaskAlignedAssigner

__all__ = [
    "ATSSAssigner",
    "AdaptiveAssigner",
    "Assigner",
    "FCOSAssigner",
    "HungarianMatcher",
    "MaxIoUAssigner",
    "OTAAssigner",
    "PAAAssigner",
    "PhasedAssigner",
    "Picks",
    "TaskAlignedAssigner",
]
