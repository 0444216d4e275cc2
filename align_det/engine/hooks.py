"""Trainer hooks for phase switches, periodic callbacks, metrics and divergence detection."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from detectron2.engine import HookBase
from detectron2.utils import comm
from torch import Tensor, nn

from align_det.errors import UserError
from align_det.ops.distributed import mean_over_ranks
from align_det.ops.phases import find_phase_switches
from align_det.utils.text import format_truncated_list

logger = logging.getLogger(__name__)

_MAX_CONSECUTIVE_SKIPS = 10
_LOSS_SCALE_SEARCH_SKIPS = 20  # the fp16 loss scale starts at 2^16, and halves with each skipped iteration


class PhaseHook(HookBase):
    """Sets every PhaseSwitch in `model` from the iteration. It also works with Detectron2's trainers."""

    def __init__(self, model: nn.Module) -> None:
        self.switches = find_phase_switches(model)

    def before_train(self) -> None:
        for switch in self.switches:
            switch_iter = switch.get_switch_iter(self.trainer.max_iter)
            verb = "came" if switch_iter < self.trainer.start_iter and not switch.can_delay else "comes"
            condition = ", once the model is ready" if switch.can_delay else ""
            logger.info("The switch %s %s after %d iterations%s.", switch.description, verb, switch_iter, condition)

    def before_step(self) -> None:
        iteration, max_iter = self.trainer.iter, self.trainer.max_iter
        for switch in self.switches:
            had_passed = switch.passed if switch.is_initialized else iteration > switch.get_switch_iter(max_iter)
            switch.update_phase(iteration, max_iter)
            if switch.passed and not had_passed:
                logger.info("Switching %s, after %d iterations.", switch.description, iteration)


class PeriodicCallback(HookBase):
    """Calls `action` every `period` iterations and after the last one. With `period=0`, only after the last."""

    def __init__(self, period: int, action: Callable[[], object]) -> None:
        self.period, self.action = period, action

    def after_step(self) -> None:
        if is_due(self.period, self.trainer.iter + 1, self.trainer.max_iter):
            self.action()


def is_due(period: int, num_completed: int, max_iter: int) -> bool:
    return num_completed == max_iter or (period > 0 and num_completed % period == 0)


@dataclass(frozen=True)
class _SkippedIteration:
    iteration: int  # 1-based
    non_finite_losses: list[str]
    file_names: list[str]


class MetricsHook(PeriodicCallback):
    """Buffers metrics on the device, stores their means every `period` iterations, and raises on divergence."""

    def __init__(self, period: int) -> None:
        super().__init__(period, self.flush)
        self._metrics: list[dict[str, Tensor]] = []
        self._file_names: list[list[str]] = []
        self._seconds = self._data_seconds = self._start_time = 0.0
        self._consecutive_skips: list[_SkippedIteration] = []

    def before_step(self) -> None:
        self._start_time = time.perf_counter()

    def after_step(self) -> None:
        self._metrics.append(self.trainer.metrics)
        self._file_names.append(self.trainer.batch.file_names)
        self._data_seconds += self.trainer.data_time
        self._seconds += time.perf_counter() - self._start_time
        super().after_step()

    def flush(self) -> None:
        if not self._metrics:
            return
        names = list(dict.fromkeys(name for metrics in self._metrics for name in metrics))
        missing = torch.full_like(self._metrics[0]["total_loss"], torch.nan)  # a loss may exist in only one phase
        table = torch.stack([torch.stack([x.get(name, missing).float() for name in names]) for x in self._metrics])
        table = mean_over_ranks(table).cpu()
        was_applied = table[:, names.index("skipped")] == 0
        self._check_skipped_iterations(names, table, was_applied.tolist())

        means = zip(names, table[was_applied].nanmean(0), strict=True)
        num_skipped = int(self.trainer.optimizer_step.skipped_steps)
        self.trainer.storage.put_scalars(
            **{name: mean.item() for name, mean in means if mean.isfinite() and name != "skipped"},
            **({"skipped_steps": num_skipped} if num_skipped else {}),
            lr=self.trainer.optimizer.param_groups[0]["lr"],
            time=self._seconds / len(table),
            data_time=self._data_seconds / len(table),
            smoothing_hint=False,
        )
        self._metrics, self._file_names, self._seconds, self._data_seconds = [], [], 0.0, 0.0

    def _check_skipped_iterations(self, names: list[str], table: Tensor, was_applied: list[bool]) -> None:
        scales_loss = self.trainer.optimizer_step.grad_scaler is not None
        first_iteration, last_skip = self.trainer.iter + 2 - len(table), None
        for index, (metrics, row, file_names) in enumerate(zip(self._metrics, table, self._file_names, strict=True)):
            if was_applied[index]:
                self._consecutive_skips = []
                continue
            is_finite = dict(zip(names, row.isfinite().tolist(), strict=True))
            losses = [name for name in metrics if "loss" in name and name != "total_loss" and not is_finite[name]]
            self._consecutive_skips.append(skip := _SkippedIteration(first_iteration + index, losses, file_names))
            last_skip = skip if losses or not scales_loss else last_skip  # fp16 gradient overflows are expected

        skips, max_skips = self._consecutive_skips, min(_MAX_CONSECUTIVE_SKIPS, self.trainer.max_iter)
        if scales_loss and not any(skip.non_finite_losses for skip in skips):
            max_skips = _MAX_CONSECUTIVE_SKIPS + _LOSS_SCALE_SEARCH_SKIPS
        if len(skips) >= max_skips:
            hint = "" if self.trainer.precision.name == "fp32" else ", or try --precision fp32"
            raise UserError(
                f"Training diverged: every iteration since iteration {skips[0].iteration} was skipped. "
                f"{_describe_skip(skips[0])} Lower optimizer.lr or set train.max_gradient_norm{hint}. "
                "The checkpoints contain no skipped update."
            )
        if last_skip is not None:
            num_skipped, description = was_applied.count(False), _describe_skip(last_skip)
            logger.warning("Skipped %d of the last %d iterations. %s", num_skipped, len(table), description)


def _describe_skip(skip: _SkippedIteration) -> str:
    """Return a sentence that names the non-finite losses and the images. Every rank must call it."""
    file_names = [name for rank_names in comm.all_gather(skip.file_names) for name in rank_names]
    images = f", on {format_truncated_list(file_names, 16)}" if file_names else ""
    cause = format_truncated_list(skip.non_finite_losses) or "the gradient"
    return f"At iteration {skip.iteration}, {cause} was not finite{images}."
