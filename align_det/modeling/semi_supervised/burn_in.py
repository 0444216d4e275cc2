"""The burn-in phase, which trains on labeled images only, and the pseudo-label quality metrics that end it."""

import torch
from torch import Tensor

from align_det.errors import UserError
from align_det.modeling.semi_supervised.pseudo_labels import TeacherDetections
from align_det.ops.boxes import iou
from align_det.ops.distributed import mean_over_ranks
from align_det.ops.phases import PhaseSwitch
from align_det.structures import Targets
from align_det.utils.events import put_scalars

NUM_COUNTS = 5  # the length of `count_matches`' result
_MIN_IOU = 0.5
_EMA_ITERS = 20
_MIN_RECALL = 0.6  # a teacher with 41% recall on the labeled images cost its student 3 AP
_EVAL_START_FRACTION = 0.9  # of the burn-in; each evaluation costs a forward pass of the teacher


def count_matches(detections: TeacherDetections, keep: Tensor, targets: Targets) -> Tensor:
    """Return the counts for `compute_label_quality`, over the detections in the (B, D) `keep`. They are additive."""
    ious = iou(detections.boxes.unsqueeze(2), targets.boxes.unsqueeze(1))  # (B, D, G)
    is_localized = (ious >= _MIN_IOU) & keep.unsqueeze(2) & targets.valid_mask.unsqueeze(1)
    is_true_positive = is_localized & (detections.classes.unsqueeze(2) == targets.classes.unsqueeze(1))
    masks = keep, is_localized.any(2), is_true_positive.any(2), targets.valid_mask, is_true_positive.any(1)
    return torch.stack([mask.sum() for mask in masks]).float()


def compute_label_quality(counts: Tensor) -> dict[str, Tensor]:
    """Return metrics in [0, 1]. `class_accuracy` is computed over the detections that overlap a ground-truth box."""
    num_detections, num_localized, num_true_positives, num_gt, num_recalled = counts
    precision, recall = num_true_positives / num_detections.clamp(min=1e-5), num_recalled / num_gt.clamp(min=1e-5)
    return {
        "precision": precision,
        "recall": recall,
        "class_accuracy": num_true_positives / num_localized.clamp(min=1e-5),
        "F1": 2 * precision * recall / (precision + recall).clamp(min=1e-5),
    }


class BurnIn(PhaseSwitch):
    """A phase that lasts for a fraction of training, and then until the teacher is accurate enough.

    A teacher that still misses or misclassifies its training objects lags behind its student, and would degrade it.
    The teacher is evaluated only during the burn-in, so the switch is never reverted.

    Args:
        fraction: minimum length of the burn-in, as a fraction of `max_iter`.
        ready_at: class accuracy that the teacher must reach on recent labeled images. 0 disables the condition.
    """

    running_totals: Tensor

    def __init__(self, fraction: float, ready_at: float = 0.0) -> None:
        super().__init__(fraction, "from the burn-in to pseudo-labels")
        if not 0 <= ready_at <= 1:
            raise UserError(f"model.ready_at is {ready_at}. Set it to a class accuracy in [0, 1].")
        self.ready_at, self.can_delay = ready_at, ready_at > 0
        start = _EVAL_START_FRACTION * fraction
        self.examination = PhaseSwitch(start, "to evaluating the teacher") if self.can_delay else None
        self.register_buffer("running_totals", torch.zeros(NUM_COUNTS), persistent=self.can_delay)

    @property
    def is_evaluating_teacher(self) -> bool:
        return self.examination is not None and self.examination.passed and not self.passed

    def update_teacher_quality(self, counts: Tensor) -> None:
        """Average in one iteration's `count_matches`. Every rank must call this, so that all switch together."""
        self.running_totals.lerp_(mean_over_ranks(counts), 1 / _EMA_ITERS)
        quality = compute_label_quality(self.running_totals)
        put_scalars({f"burn_in/labelled_{name}": 100 * quality[name] for name in ("class_accuracy", "recall")})

    def is_ready(self) -> bool:
        if not self.can_delay:
            return True
        quality = compute_label_quality(self.running_totals)
        return bool((quality["class_accuracy"] >= self.ready_at) & (quality["recall"] >= _MIN_RECALL))
