"""Semi-supervised learning and distillation, for any detector."""

from align_det.modeling.semi_supervised.distillation import Distillation
from align_det.modeling.semi_supervised.teacher import ConsistentTeacher
from align_det.modeling.semi_supervised.thresholds import FixedThreshold, MixtureThresholds

__all__ = ["ConsistentTeacher", "Distillation", "FixedThreshold", "MixtureThresholds"]
