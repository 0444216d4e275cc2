"""Consistent-Teacher (Wang et al., 2023) and, with a fixed threshold, its baseline Mean-Teacher."""

import logging
import warnings
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any, Self

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.structures import Instances
from torch import Tensor, nn

from align_det.batch import Batch, ImageBatch, UnlabeledViews
from align_det.errors import UserError, check_choice
from align_det.modeling.meta_arch.base import DetectionModel, Limits, LossPlan, LossTerm
from align_det.modeling.meta_arch.dense_detector import DenseDetector
from align_det.modeling.meta_arch.rcnn import as_detection_model
from align_det.modeling.papers import FAM3D
from align_det.modeling.roles import STUDENT, TEACHER, adapt_to_copies
from align_det.modeling.semi_supervised.burn_in import BurnIn, count_matches
from align_det.modeling.semi_supervised.pseudo_labels import (
    PseudoLabels,
    TeacherDetections,
    get_padded_detections,
    group_by_object,
    is_nonempty,
)
from align_det.modeling.semi_supervised.thresholds import FixedThreshold, MixtureThresholds
from align_det.ops.boxes import clip_boxes
from align_det.ops.distributed import mean_over_ranks
from align_det.ops.phases import find_phase_switches
from align_det.structures import Candidates, Targets
from align_det.utils.events import put_scalars

logger = logging.getLogger(__name__)

_SPARSE_BATCH_WEIGHT = 0.01  # applied if most unlabeled images have no pseudo-label, to avoid a background bias


@META_ARCH_REGISTRY.register()
class ConsistentTeacher(DetectionModel):
    """A student and a teacher copy of a detector. The student learns the teacher's weak-view labels on strong views.

    The loss is L = L_labeled + unlabeled_weight * L_pseudo. The teacher is the student's EMA, which a TeacherHook
    updates. The paper's FAM-3D and adaptive assignment are in `detector`, and its GMM is `pseudo_filter`.

    Args:
        detector: any box detector. It becomes the student.
        pseudo_filter: selects the teacher's detections that become pseudo-labels.
        num_classes, input_format: those of `detector`.
        unlabeled_weight: weight of the losses on the pseudo-labeled images.
        burn_in: fraction of `max_iter` that trains on labeled images only.
        ready_at: extend the burn-in until the teacher reaches this class accuracy on the labeled images.
        ema_span: the teacher's EMA momentum is 1 - 1 / (ema_span * max_iter).
        predict_with: "teacher" or "student".
        ignore_doubtful: treat a candidate below its threshold as an ignore region instead of background.
        soft_labels: instead, train a dense detector on such a candidate's box and per-class scores.
        clip_teacher_boxes: clip the boxes to the weak view before they are transformed to the strong view.
        mosaic: fraction of the strong views that are mixed into mosaics. The views must have equal sizes.
        min_visible_share: drop a pseudo-label if a smaller fraction of its area is inside the strong view.
        keep_collapsed_boxes: keep pseudo-labels that lie outside the strong view, as the official code does.
        weigh_by_image_count: weight each rank by its number of images, as the official `collect_keys` does.
    """

    needs_teacher_hook = True

    @configurable
    def __init__(
        self,
        *,
        detector: nn.Module,
        pseudo_filter: MixtureThresholds | FixedThreshold,
        num_classes: int,
        input_format: str,
        unlabeled_weight: float = 2.0,
        burn_in: float = 10_000 / 180_000,
        ready_at: float = 0.0,
        ema_span: float = 2_000 / 180_000,
        predict_with: str = TEACHER,
        ignore_doubtful: bool = False,
        soft_labels: bool = False,
        clip_teacher_boxes: bool = False,
        mosaic: float = 0.0,
        min_visible_share: float = 0.0,
        keep_collapsed_boxes: bool = False,
        weigh_by_image_count: bool = False,
    ) -> None:
        super().__init__()
        check_choice("model.predict_with", predict_with, [TEACHER, STUDENT])
        if not 0 < ema_span <= 1:
            raise UserError(f"model.ema_span is {ema_span}. Set it to a fraction of train.max_iter in (0, 1].")
        self.student = as_detection_model(detector)
        self.teacher = self._build_teacher()
        self.is_replayable = self.student.is_replayable
        copy_paths = [f"{copy}.{path}" for copy in self.copies() for path in self.student.training_only]
        self.training_only = ("pseudo_filter", *copy_paths)
        self.optional_paths = tuple(copy_paths)  # `as_detection_model` has checked them on the student
        self.pseudo_filter, self.num_classes, self.input_format = pseudo_filter, num_classes, input_format
        self.unlabeled_weight, self.ema_span, self.predict_with = unlabeled_weight, ema_span, predict_with
        self.clip_teacher_boxes, self.keep_collapsed_boxes = clip_teacher_boxes, keep_collapsed_boxes
        self.ignore_doubtful, self.weigh_by_image_count = ignore_doubtful, weigh_by_image_count
        self.mosaic, self.min_visible_share = mosaic, min_visible_share
        self.soft_labels = soft_labels and isinstance(detector, DenseDetector) and _check_soft_label_support(detector)
        self.burn_in = BurnIn(burn_in, ready_at)
        self.register_load_state_dict_pre_hook(_duplicate_backbone_weights)

    def _build_teacher(self) -> Any:
        # The teacher shares the student's PhaseSwitch objects, so that each switch occurs once in the model.
        switches = {id(switch): switch for switch in find_phase_switches(self.student)}
        return deepcopy(self.student, memo=switches).requires_grad_(False).eval()

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        detector = FAM3D(cfg)
        shared = {"num_classes": detector.num_classes, "input_format": detector.input_format}
        return shared | {"detector": detector, "pseudo_filter": MixtureThresholds(num_classes=detector.num_classes)}

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        plan = self.build_loss_plan([batch])
        return {name: loss for term, (term_batch,) in plan for name, loss in term.compute_losses(term_batch).items()}

    def build_loss_plan(self, micro_batches: Sequence[Batch]) -> LossPlan:
        """Return the supervised loss term and, after the burn-in, the pseudo-label term."""
        if self.needs_teacher_hook:
            warnings.warn(
                "This model is training without a TeacherHook, so its teacher will never be updated. "
                "Register align_det.engine.ema.TeacherHook(model) with the trainer.",
                stacklevel=2,
            )
        views = [batch.unlabeled for batch in micro_batches if batch.unlabeled is not None]
        labeled = [replace(batch, unlabeled=None) for batch in micro_batches if len(batch.images)]
        any_images = views[0].weak if views else micro_batches[0].images
        supervised = LossTerm(self.student, "sup_", self._compute_rank_weight(labeled))
        plan: LossPlan = [(supervised, labeled or self._build_dummy_batch(any_images))]
        if self.burn_in.is_evaluating_teacher:
            self._evaluate_teacher(labeled)
        if self.burn_in.can_delay and not self.burn_in.passed:
            return plan

        detections = [self.run_teacher(view.weak) for view in views]
        for result in detections:  # also during a fixed-length burn-in, so that the score queues are full at its end
            self.pseudo_filter.update_score_queue(result.scores, result.classes, result.is_candidate)
        if not (self.burn_in.passed and self.unlabeled_weight):
            return plan

        pseudo = [self.build_pseudo_batch(*pair) for pair in zip(views, detections, strict=True)]
        counts = torch.cat([any_images.sizes.new_zeros(0), *(batch.targets.valid_mask.sum(1) for batch in pseudo)])
        num_boxes, num_images = mean_over_ranks(torch.stack([counts.sum(), counts.new_full((), len(counts))]).float())
        put_scalars({"pseudo/boxes_per_image": num_boxes / num_images.clamp(min=1e-5)})
        is_sparse = 2 * (counts > 0).sum() < len(counts)
        weight = self.unlabeled_weight * self._compute_rank_weight(pseudo)
        if not self.soft_labels:
            weight = torch.where(is_sparse, _SPARSE_BATCH_WEIGHT * weight, weight)
        unsupervised = LossTerm(self.student, "unsup_", weight, is_logged=False)  # log only the labeled assignment
        return [*plan, (unsupervised, pseudo or self._build_dummy_batch(any_images))]

    @torch.no_grad()
    def run_teacher(self, weak: ImageBatch, *, by_object: bool = False) -> TeacherDetections:
        """Detect objects in the weak views. With soft labels or `by_object`, merge each object's detections."""
        boxes, scores, classes = self._detect(weak)
        class_scores = None
        if self.soft_labels or by_object:
            boxes, class_scores = group_by_object(boxes, scores, classes, self.num_classes)
            scores, classes = class_scores.max(-1)
        if self.clip_teacher_boxes:
            boxes = clip_boxes(boxes, weak.sizes.unsqueeze(1))
        is_candidate = self.pseudo_filter.select_candidates(scores) & is_nonempty(boxes)
        return TeacherDetections(boxes, scores, classes, is_candidate, class_scores)

    def build_pseudo_batch(self, views: UnlabeledViews, detections: TeacherDetections) -> Batch:
        """Label the strong views with the detections that exceed their class threshold."""
        strong, matrices = views.strong, views.weak_to_strong
        if strong is None or matrices is None:
            raise UserError('After the burn-in, an unlabeled sample requires "strong_image" and "weak_to_strong".')
        labels = PseudoLabels.from_detections(detections, self.pseudo_filter.compute_thresholds(), strong, matrices)
        labels = labels.apply_mosaic(self.mosaic)
        keep = labels.valid_mask
        if not self.keep_collapsed_boxes:
            keep = keep & labels.compute_visibility_mask(self.min_visible_share)
        num_slots = max(detections.scores.shape[1], self.limits.max_detections if self.mosaic else 0)
        return labels.to_batch(keep, self.size_divisibility, num_slots, ignore_low_confidence=self.ignore_doubtful)

    def _detect(self, images: ImageBatch) -> tuple[Tensor, ...]:
        return get_padded_detections(self.teacher, self.teacher.outputs(images), images.sizes)

    def _evaluate_teacher(self, labeled: Sequence[Batch]) -> None:
        counts = torch.zeros_like(self.burn_in.running_totals)
        for batch in labeled:
            detections = self.run_teacher(batch.images, by_object=True)
            counts = counts + count_matches(detections, detections.is_candidate, batch.targets)
        self.burn_in.update_teacher_quality(counts)

    def _compute_rank_weight(self, batches: Sequence[Batch]) -> Tensor:
        count = torch.full((), sum(map(len, batches)), dtype=torch.float32, device=self.device)
        return count / mean_over_ranks(count).clamp(min=1e-5) if self.weigh_by_image_count else count.clamp(max=1)

    def _build_dummy_batch(self, images: ImageBatch) -> list[Batch]:
        """Build a batch for a zero-weight term. Every rank must compute the loss, because it contains collectives."""
        first = ImageBatch(images.pixels[:1], images.sizes[:1])
        return [Batch(first, Targets.from_image_sizes(first.sizes, self.size_divisibility))]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if isinstance(self.teacher, nn.Module):
            self.teacher.eval()
        return self

    def copies(self) -> dict[str, DetectionModel]:
        return {STUDENT: self.student, TEACHER: self.teacher}

    @property
    def predictor(self) -> DetectionModel:
        return self.copies()[self.predict_with]

    def outputs(self, images: ImageBatch) -> Any:
        return self.predictor.outputs(images)

    def detections(self, outputs: Any, sizes: Tensor) -> list[Instances]:
        return self.predictor.detections(outputs, sizes)

    def get_candidates(self, outputs: Any, sizes: Tensor) -> list[Candidates] | None:
        return self.predictor.get_candidates(outputs, sizes)

    @property
    def limits(self) -> Limits:
        return self.predictor.limits

    def set_limits(self, limits: Limits) -> None:
        self.predictor.set_limits(limits)

    @property
    def size_divisibility(self) -> int:
        return self.student.size_divisibility

    def compilable_parts(self) -> list[nn.Module]:
        return self.student.compilable_parts()


def _check_soft_label_support(detector: DenseDetector) -> bool:
    """Return whether `detector` can train on soft labels, and log the remedy if it cannot."""
    if not detector.accepts_soft_labels and detector.criterion is not None:  # without a criterion, it cannot train
        logger.warning(
            "model.soft_labels is disabled, because %s with %s does not declare support for it. If your own `losses` "
            "or criterion handles `Assignment.class_targets`, set `supports_soft_labels = True` in its class.",
            type(detector).__name__,
            type(detector.criterion).__name__,
        )
    return detector.accepts_soft_labels


def _duplicate_backbone_weights(model: ConsistentTeacher, weights: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Load a single backbone's weights, such as ImageNet's, into both copies. Detectron2's checkpointer needs this."""
    for key in [key for key in weights if key.startswith(f"{prefix}backbone.")]:
        copied = adapt_to_copies({key.removeprefix(prefix): weights.pop(key)}, model.copies())
        weights.update({prefix + name: tensor for name, tensor in copied.items()})
