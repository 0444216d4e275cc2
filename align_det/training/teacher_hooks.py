"""Setup and monitoring of a teacher model. The losses alone do not reveal bad pseudo-labels."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path

import torch
from detectron2.engine import HookBase
from detectron2.utils import comm
from torch import Tensor

from align_det.batch import Sample, to_device
from align_det.data import SemiSupervisedLoader, TrainLoader
from align_det.data.datasets.split import match_class_names
from align_det.engine.ema import build_teacher_hooks
from align_det.engine.hooks import is_due
from align_det.engine.precision import Precision
from align_det.errors import UserError
from align_det.inference.model_loading import TrainedModel
from align_det.modeling import ConsistentTeacher, DetectionModel
from align_det.modeling.semi_supervised.burn_in import compute_label_quality, count_matches
from align_det.modeling.semi_supervised.distillation import FrozenTeacher
from align_det.utils.file_io import write_image
from align_det.utils.logger import get_current_metrics
from align_det.utils.text import format_truncated_list
from align_det.visualization import draw_batch

logger = logging.getLogger(__name__)

_VISUALIZATIONS_PER_RUN = 4
_EVALS_PER_RUN, _NUM_EVAL_IMAGES = 10, 128


def get_burn_in_fraction(model: DetectionModel) -> float:
    """Return the fraction of the run before `model` can use pseudo-labels, or 0 if it has no teacher."""
    return model.burn_in.fraction if isinstance(model, ConsistentTeacher) else 0.0


def count_burn_in_iters(model: DetectionModel, max_iter: int) -> int:
    return model.burn_in.get_switch_iter(max_iter) if isinstance(model, ConsistentTeacher) else 0


def build_semi_supervised_hooks(
    model: DetectionModel, loader: TrainLoader, classes: Sequence[str], output_directory: Path
) -> list[HookBase]:
    """Return the teacher's EMA and monitoring hooks, or none if `model` has no teacher."""
    if not isinstance(model, ConsistentTeacher):
        return []
    monitors: list[HookBase] = []
    if comm.is_main_process():
        monitors.append(PseudoLabelMonitorHook(model, classes, output_directory))
        if isinstance(loader, SemiSupervisedLoader) and loader.num_withheld:
            monitors.append(PseudoLabelEvalHook(model, loader.load_withheld_samples(_NUM_EVAL_IMAGES)))
    return [*build_teacher_hooks(model), *monitors]


def build_fixed_teacher(
    trained: TrainedModel, classes: Sequence[str], image_size: int, precision: Precision
) -> FrozenTeacher:
    """Wrap `trained` as the teacher of a student with the given `classes` and `image_size`."""
    teacher_ids = match_class_names(classes, trained.classes)
    if unknown := [repr(name) for name, class_id in zip(classes, teacher_ids, strict=True) if class_id is None]:
        raise UserError(
            f"{trained.origin}: has no class {format_truncated_list(unknown)}, so it would label that as background. "
            "Give --teacher a run that was trained on all the data's classes."
        )
    trained.model.strip_for_inference(precision.device, precision.dtype)
    student_classes = [
        teacher_ids.index(class_id) if class_id in teacher_ids else -1 for class_id in range(len(trained.classes))
    ]
    return FrozenTeacher(trained.model, trained.cfg.dataloader.image_size / image_size, student_classes)


class PseudoLabelEvalHook(HookBase):
    """Periodically after the burn-in, evaluate the pseudo-labels of `samples` against their withheld ground truth."""

    def __init__(self, model: ConsistentTeacher, samples: Sequence[Sample]) -> None:
        self.model, self.samples = model, samples

    def after_step(self) -> None:
        trainer = self.trainer
        log_period = trainer.cfg.train.log_period
        period = log_period * math.ceil(min(trainer.max_iter / _EVALS_PER_RUN, 5000) / log_period)
        if self.model.burn_in.passed and is_due(period, trainer.iter + 1, trainer.max_iter):
            quality = compute_label_quality(self._count_matches(batch_size=max(map(len, trainer.batch.micro_batches))))
            scores = {f"pseudo/{name}": 100 * fraction.item() for name, fraction in quality.items()}
            trainer.storage.put_scalars(**scores, smoothing_hint=False)

    def _count_matches(self, batch_size: int) -> Tensor:
        model, precision = self.model, self.trainer.precision
        thresholds, counts = model.pseudo_filter.compute_thresholds(), []
        with precision.kernel_context(), precision.autocast():
            for start in range(0, len(self.samples), batch_size):
                batch = model.collate(self.samples[start : start + batch_size])
                detections = model.run_teacher(batch.images)
                is_selected = detections.is_candidate & detections.exceeds_thresholds(thresholds)
                counts.append(count_matches(detections, is_selected, batch.targets))
        return torch.stack(counts).sum(0)


class PseudoLabelMonitorHook(HookBase):
    """After the burn-in, log the per-class thresholds, draw pseudo-labels, and warn if there are none."""

    def __init__(self, model: ConsistentTeacher, classes: Sequence[str], output_directory: Path) -> None:
        self.model, self.classes, self.directory = model, classes, output_directory / "pseudo_labels"
        self._num_empty_periods = 0

    def after_step(self) -> None:
        num_iters, burn_in = self.trainer.iter + 1, self.model.burn_in.get_switch_iter(self.trainer.max_iter)
        if not self.model.burn_in.passed:
            if num_iters == self.trainer.max_iter > burn_in:
                logger.warning(
                    "The teacher never reached model.ready_at on the labeled images, so the unlabeled images were not "
                    "used. Train for more iterations."
                )
            return
        period = max(1, min((self.trainer.max_iter - burn_in) // _VISUALIZATIONS_PER_RUN, 5000))
        if num_iters - burn_in == 1 or (num_iters - burn_in) % period == 0:
            self._draw_pseudo_labels(self.directory / f"step_{num_iters:07d}.jpg")

        if (boxes_per_image := get_current_metrics(self.trainer.storage).get("pseudo/boxes_per_image")) is not None:
            thresholds = self.model.pseudo_filter.compute_thresholds().tolist()
            per_class = {
                f"pseudo/threshold-{name}": value for name, value in zip(self.classes, thresholds, strict=True)
            }
            mean = {"pseudo/mean_threshold": sum(thresholds) / len(thresholds)}
            self.trainer.storage.put_scalars(**per_class, **mean, smoothing_hint=False)
            self._num_empty_periods = 0 if boxes_per_image or self.model.soft_labels else self._num_empty_periods + 1
            if self._num_empty_periods.bit_count() == 1:  # after 1, 2, 4, ... periods
                logger.warning(
                    "No pseudo-labels at iteration %d, so the unlabeled images have no effect. The teacher's scores "
                    "are too low: train for more iterations, or raise model.burn_in.",
                    num_iters,
                )

    def _draw_pseudo_labels(self, file: Path) -> None:
        """Run the teacher on the current batch again, since a replayed iteration exposes no intermediate results."""
        model, precision = self.model, self.trainer.precision
        unlabeled = [batch.unlabeled for batch in self.trainer.batch.micro_batches if batch.unlabeled]
        if not (unlabeled and model.unlabeled_weight):
            return
        views = to_device(unlabeled[0], precision.device)
        with precision.kernel_context(), precision.autocast():
            batch = model.build_pseudo_batch(views, model.run_teacher(views.weak))
        self.directory.mkdir(exist_ok=True)
        samples = to_device(batch, torch.device("cpu")).to_labeled_samples()
        write_image(file, draw_batch(samples, model.input_format, self.classes))
