"""The built-in hooks of a run: checkpointing, evaluation, metric writing, resuming and stopping.

`num_iters` is always the number of completed iterations. `train.py` defines the order of the hooks.
"""

import logging
import math
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from detectron2.engine import HookBase
from detectron2.utils import comm
from detectron2.utils.events import EventWriter, JSONWriter, TensorboardXWriter

from align_det.checkpoint import Checkpoint, RunDirectory, read_checkpoint
from align_det.checkpoint.safe_load import CorruptFileError
from align_det.engine.hooks import MetricsHook, is_due
from align_det.engine.launch import StopRequest
from align_det.errors import TrainingInterrupted, UserError, suggest_name
from align_det.evaluation.evaluator import MetricMonitor
from align_det.modeling import DetectionModel
from align_det.ops.distributed import use_rank0_bn_statistics
from align_det.reports.run_report import RunReport
from align_det.training.user_hooks import UserHookManager
from align_det.training.validator import Validator
from align_det.utils.file_io import write_image
from align_det.utils.logger import get_current_metrics
from align_det.visualization import draw_batch

logger = logging.getLogger(__name__)


def resolve_period(period: int | None, max_iter: int) -> int:
    """Return `period` in iterations. None means a quarter of `max_iter`, and at most 5,000."""
    return min(math.ceil(max_iter / 4), 5000) if period is None else period


def is_period_end(num_iters: int, period: int | None, max_iter: int) -> bool:
    return is_due(resolve_period(period, max_iter), num_iters, max_iter)


class CheckpointHook(HookBase):
    """Save resumable checkpoints periodically, and on request by other hooks. Every rank must make the same calls.

    Args:
        period: in iterations, as for `resolve_period`. 0 saves only after the last iteration.
        max_to_keep: the number of numbered checkpoints to keep.
        template: the fields that all checkpoints of the run have in common.
        evaluated_model: the trained model or its EMA. Inference uses these weights.
        data_ids: fingerprints of the splits, which a resume compares.
        user_hooks: their states are saved too.
    """

    def __init__(
        self,
        *,
        run: RunDirectory,
        period: int | None,
        max_to_keep: int | None,
        template: Checkpoint,
        evaluated_model: DetectionModel,
        data_ids: dict[str, str],
        user_hooks: UserHookManager,
    ) -> None:
        self.run, self.period, self.max_to_keep = run, period, max_to_keep
        self.template, self.evaluated_model = template, evaluated_model
        self.data_ids, self.user_hooks = data_ids, user_hooks
        self._last_saved_iter: int | None = None

    def after_step(self) -> None:
        num_iters = self.trainer.iter + 1
        # A checkpoint saved before this iteration's evaluation is stale if a user hook's state has changed since.
        should_save = self._last_saved_iter == num_iters or is_period_end(num_iters, self.period, self.trainer.max_iter)
        if should_save and not self.trainer.has_stopped_early:
            self.save_if_stale(num_iters)

    def save_if_stale(self, num_iters: int) -> None:
        if self._last_saved_iter != num_iters or self.user_hooks.has_state_changed():
            self.save(num_iters)

    def save(self, num_iters: int, *, final: bool = False) -> None:
        """Save a numbered checkpoint, or model_final.pth if `final` or after the last iteration."""
        weights = self.trainer.model.state_dict()
        if not torch.stack([tensor.isfinite().all() for tensor in weights.values()]).all():
            raise UserError(
                f"Training diverged: the weights overflowed by iteration {num_iters}, and were not saved. "
                "Lower optimizer.lr."
            )
        training = self.trainer.state_dict()
        metrics = self._get_unwritten_metrics(num_iters)
        training |= {"metrics": metrics, "data_ids": self.data_ids, "hooks": self.user_hooks.state_dict()}
        if comm.is_main_process():
            if self.evaluated_model is not self.trainer.model:
                training["model"] = weights
            checkpoint = replace(
                self.template, model=self.evaluated_model.state_dict(), iteration=num_iters, training=training
            )
            is_final = final or num_iters == self.trainer.max_iter
            self.run.save_resumable(checkpoint, final=is_final, max_to_keep=self.max_to_keep)
        comm.synchronize()
        self._last_saved_iter = num_iters

    def _get_unwritten_metrics(self, num_iters: int) -> dict[str, tuple[float, bool]]:
        """Return the last iteration's (value, smoothing hint) pairs, which are not yet in metrics.json."""
        storage = self.trainer.storage
        hints = storage.smoothing_hints()
        return {name: (value, hints[name]) for name, (value, i) in storage.latest().items() if i == num_iters - 1}


class SignalPollHook(HookBase):
    """Poll all ranks for a stop signal once per iteration, so that all later hooks see the same result."""

    def __init__(self, request: StopRequest) -> None:
        self.request = request
        self.signum = 0  # 0 until a signal arrives

    def after_step(self) -> None:
        self.signum = self.request.get_pending_signal()


class StopOnSignalHook(HookBase):
    """On SIGTERM or SIGINT, save and raise `TrainingInterrupted`. `ResumeHook` later completes the iteration."""

    def __init__(self, signals: SignalPollHook, checkpointer: CheckpointHook) -> None:
        self.signals, self.checkpointer = signals, checkpointer

    def after_step(self) -> None:
        if self.signals.signum:
            num_iters = self.trainer.iter + 1
            self.checkpointer.save_if_stale(num_iters)
            file = self.checkpointer.run.last_checkpoint
            logger.info("Saved %s after %d iterations. Pass --resume to continue.", file, num_iters)
            raise TrainingInterrupted(self.signals.signum)


class EvalHook(HookBase):
    """Evaluate periodically, and save model_best.pth. Every rank must make the same calls.

    Args:
        period: in iterations, as for `resolve_period`. 0 evaluates only after the last iteration.
        monitor: the metric that selects the best weights, and its direction.
        checkpointer: saves before each evaluation, so that a failed or interrupted one loses no training.
        report: receives the error analysis of the best weights.
        signals: a signal prevents further evaluations, and interrupts a running one.
    """

    def __init__(
        self,
        *,
        period: int | None,
        monitor: MetricMonitor,
        validator: Validator,
        checkpointer: CheckpointHook,
        report: RunReport,
        signals: SignalPollHook,
    ) -> None:
        self.period, self.monitor, self.validator = period, monitor, validator
        self.checkpointer, self.report, self.signals = checkpointer, report, signals
        self.run, self.model, self.user_hooks = checkpointer.run, checkpointer.evaluated_model, checkpointer.user_hooks
        self.best_metrics: dict[str, float] = {}
        self.last_eval_iter: int | None = None  # `num_iters` at the latest evaluation
        if monitor.is_assumed:
            logger.info("Assuming that a higher %s is better. Otherwise set train.best_mode=min.", monitor.metric)

    def after_step(self) -> None:
        num_iters = self.trainer.iter + 1
        if self.is_due(num_iters) and not self.signals.signum:
            self.checkpointer.save(num_iters)
            self.evaluate(num_iters)

    def is_due(self, num_iters: int) -> bool:
        return is_period_end(num_iters, self.period, self.trainer.max_iter)

    def evaluate(self, num_iters: int) -> None:
        logger.info("Evaluating after %d iterations.", num_iters)
        metrics = self._compute_metrics(self.model)
        if comm.is_main_process():
            self.trainer.storage.put_scalars(**metrics, smoothing_hint=False)
            name = self.monitor.metric
            if name not in metrics:
                hint = suggest_name(str(name), metrics)
                logger.warning("No model_best.pth: train.best_metric=%r is not in the results. %s", name, hint)
            elif self.monitor.is_improvement(metrics, self.best_metrics):
                self._save_best(self.model.state_dict(), num_iters, metrics)
            self.user_hooks.after_evaluation(metrics)
        comm.synchronize()
        self.last_eval_iter = num_iters

    def restore_best_metrics(self) -> None:
        """Read the metrics of model_best.pth, or recompute them if the validation data or settings have changed."""
        file = self.run.best_checkpoint
        if not file.is_file():
            return
        try:
            best = read_checkpoint(file)
        except CorruptFileError:
            logger.warning("%s is corrupt. The next evaluation replaces it.", file)
            return
        self.best_metrics = best.metrics
        if best.validation_id != self.checkpointer.template.validation_id:
            logger.info("The validation data or settings have changed, so %s is evaluated again.", file)
            model = deepcopy(self.model)
            model.load_state_dict(best.model)
            self.best_metrics = self._compute_metrics(model)
            if comm.is_main_process():
                self._save_best(best.model, best.iteration, self.best_metrics)

    def _save_best(self, weights: dict[str, Any], num_iters: int, metrics: dict[str, float]) -> None:
        self.best_metrics = metrics
        self.report.save_analysis(num_iters, metrics)
        checkpoint = replace(self.checkpointer.template, model=weights, iteration=num_iters, metrics=metrics)
        checkpoint.save(self.run.best_checkpoint)

    def _compute_metrics(self, model: DetectionModel) -> dict[str, float]:
        try:
            with self.signals.request.interrupt_immediately(), use_rank0_bn_statistics(model):
                metrics = self.validator.evaluate_training_model(model)
                return metrics | self.user_hooks.compute_validation_metrics(model, self.validator.split)
        except Exception:
            logger.warning("Evaluation failed. Pass --resume to continue from %s.", self.run.last_checkpoint)
            raise


class WriterHook(HookBase):
    """Keep the JSON and TensorBoard writers open, truncated to `start_iter`.

    They open before the user hooks start, but `write` must run after those hooks, so it is registered separately.
    """

    def __init__(self, run: RunDirectory, user_hooks: UserHookManager) -> None:
        self.run, self.user_hooks = run, user_hooks
        self.written_iters: set[float] = set()  # the iterations in metrics.json; empty except on rank 0
        self._writers: list[EventWriter] = []

    def before_train(self) -> None:
        if comm.is_main_process():
            start_iter = self.trainer.start_iter
            self.written_iters = set(self.run.truncate_metrics(start_iter))
            tensorboard_writer = TensorboardXWriter(str(self.run.path), purge_step=start_iter)
            self._writers = [JSONWriter(str(self.run.metrics_file)), tensorboard_writer]

    def write(self) -> None:
        """Pass the current iteration's metrics to the built-in and user writers, at most once."""
        storage = self.trainer.storage
        if storage.iter not in self.written_iters and get_current_metrics(storage):
            for writer in [*self._writers, *self.user_hooks.writers]:
                writer.write()
            self.written_iters.add(storage.iter)

    def after_train(self) -> None:
        for writer in self._writers:
            writer.close()


class FirstBatchVisualizationHook(HookBase):
    """Draw the first iteration's augmented images with their ground truth."""

    def __init__(self, file: Path, classes: Sequence[str]) -> None:
        self.file, self.classes = file, classes

    def after_step(self) -> None:
        if self.trainer.iter == 0 and comm.is_main_process():
            samples = [sample for batch in self.trainer.batch.micro_batches for sample in batch.to_labeled_samples()]
            write_image(self.file, draw_batch(samples, self.trainer.model.input_format, self.classes))


class ReportHook(HookBase):
    """Refresh report.html after each evaluation but the last, for which `train` writes it."""

    def __init__(self, report: RunReport, eval_hook: EvalHook) -> None:
        self.report, self.eval_hook = report, eval_hook

    def after_step(self) -> None:
        num_iters = self.trainer.iter + 1
        is_running = num_iters < self.trainer.max_iter and not self.trainer.has_stopped_early
        if is_running and self.eval_hook.last_eval_iter == num_iters and comm.is_main_process():
            self.report.refresh()


class ResumeHook(HookBase):
    """Complete an iteration that has a checkpoint but no row in metrics.json: evaluate if due, and write the row.

    Args:
        unwritten_metrics: that iteration's (value, smoothing hint) pairs, from the checkpoint.
    """

    def __init__(
        self,
        checkpointer: CheckpointHook,
        eval_hook: EvalHook,
        writer_hook: WriterHook,
        unwritten_metrics: dict[str, tuple[float, bool]],
    ) -> None:
        self.checkpointer, self.eval_hook, self.writer_hook = checkpointer, eval_hook, writer_hook
        self.unwritten_metrics = unwritten_metrics

    def before_train(self) -> None:
        num_iters = self.trainer.start_iter
        if not num_iters:
            return
        self.eval_hook.restore_best_metrics()
        has_row, has_best = num_iters - 1 in self.writer_hook.written_iters, bool(self.eval_hook.best_metrics)
        has_row, has_best = comm.all_gather((has_row, has_best))[0]  # only rank 0 reads metrics.json
        if not has_row:
            self._finish_iteration(num_iters)
        elif num_iters == self.trainer.max_iter and not has_best:  # no later evaluation would replace it
            self.eval_hook.evaluate(num_iters)

    def _finish_iteration(self, num_iters: int) -> None:
        self.trainer.storage.iter = num_iters - 1
        for name, (value, is_smoothed) in self.unwritten_metrics.items():
            self.trainer.storage.put_scalar(name, value, is_smoothed)
        if self.eval_hook.is_due(num_iters):
            self.eval_hook.evaluate(num_iters)
            if self.checkpointer.user_hooks.has_state_changed():
                self.checkpointer.save(num_iters)
        self.writer_hook.write()


class StopRequestHook(HookBase):
    """Handle `trainer.stop`: save model_final.pth, evaluate and write the metrics, as after the last iteration.

    The stop is polled with a collective in every iteration, unless the run has no user hook that could request it.
    """

    def __init__(
        self,
        checkpointer: CheckpointHook,
        eval_hook: EvalHook,
        metrics: MetricsHook,
        writer_hook: WriterHook,
        signals: SignalPollHook,
    ) -> None:
        self.checkpointer, self.eval_hook, self.metrics = checkpointer, eval_hook, metrics
        self.writer_hook, self.signals = writer_hook, signals

    def before_train(self) -> None:
        """Stop at once if a user hook finds that a resumed run has already met its stop condition."""
        num_iters = self.trainer.start_iter
        reason = self._gather_stop_reason(num_iters) if num_iters else None
        if reason:
            self.checkpointer.save(num_iters, final=True)
            self._stop_training(num_iters, reason)

    def before_step(self) -> None:
        if self.trainer.iter == self.trainer.start_iter and comm.is_main_process():
            self.checkpointer.run.write_stop_reason(None)  # a stopped run is being continued

    def after_step(self) -> None:
        num_iters = self.trainer.iter + 1
        reason = None if self.signals.signum else self._gather_stop_reason(num_iters)
        if reason:
            self.metrics.flush()
            self.checkpointer.save(num_iters, final=True)
            if self.eval_hook.last_eval_iter != num_iters:
                self.eval_hook.evaluate(num_iters)
            self.writer_hook.write()
            self._stop_training(num_iters, reason)

    def _gather_stop_reason(self, num_iters: int) -> str | None:
        """Return the stop reason of any rank. Every rank must call it."""
        if self.checkpointer.user_hooks.is_empty or num_iters == self.trainer.max_iter:
            return None
        return next(filter(None, comm.all_gather(self.trainer.stop_reason)), None)

    def _stop_training(self, num_iters: int, reason: str) -> None:
        logger.info("Stopping after %d of %d iterations: %s.", num_iters, self.trainer.max_iter, reason.rstrip("."))
        if comm.is_main_process():
            self.checkpointer.run.write_stop_reason(reason)
        self.trainer.has_stopped_early = True
