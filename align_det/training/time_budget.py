"""Conversion of `train.minutes` to `train.max_iter`, by timing a few iterations of a temporary model.

The run itself never reads the clock, so it is identical to a run that was given that `max_iter`.
"""

import gc
import logging
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from detectron2.engine import HookBase
from detectron2.utils import comm
from omegaconf import DictConfig

from align_det.data import LoaderSchedule
from align_det.engine.ema import build_teacher_hooks
from align_det.engine.trainer import Trainer
from align_det.errors import UserError
from align_det.modeling import DetectionModel
from align_det.ops.phases import find_phase_switches
from align_det.training.teacher_hooks import get_burn_in_fraction
from align_det.training.validator import Validator

logger = logging.getLogger(__name__)

_ITERS_PER_PHASE = {"cpu": 8, "cuda": 40}  # the first half is warm-up, which includes CUDA graph capture
_NUM_TIMED_IMAGES = 16
_DEFAULT_NUM_EVALS = 4
_MIN_ITERS = 20


def measure_max_iter(
    cfg: DictConfig,
    build_model: Callable[[], DetectionModel],
    build_trainer: Callable[[DetectionModel, LoaderSchedule], Trainer],
    validator: Validator,
    start_time: float,
) -> int:
    """Return the number of iterations that fit into `train.minutes`. Every rank must call it.

    Args:
        cfg: the run's config, resolved except for `train.max_iter`.
        build_model, build_trainer: build the model and the trainer to time.
        start_time: when the run started, by `time.perf_counter`.
    """
    logger.info("Timing a few iterations to fit the run into %g minutes.", cfg.train.minutes)
    with _suppress_logging():
        start, model = time.perf_counter(), build_model()
        timer = _PhaseTimer(model, validator.precision.device.type)
        trainer = build_trainer(model, LoaderSchedule(burn_in_iters=timer.burn_in_iters))
        build_time = time.perf_counter() - start
        iter_time, warmup_time = _measure_iter_time(trainer, timer)
        eval_time = _measure_eval_time(cfg, trainer, validator)
    budget = 60 * cfg.train.minutes - (time.perf_counter() - start_time) - build_time - warmup_time
    if period := cfg.train.eval_period:
        max_iter = (budget - eval_time) / (iter_time + eval_time / period)
    else:
        max_iter = (budget - eval_time * (_DEFAULT_NUM_EVALS if period is None else 1)) / iter_time
    max_iter = min(comm.all_gather(int(max_iter)))
    if max_iter < _MIN_ITERS:
        raise UserError(
            f"{cfg.train.minutes:g} minutes leave no time to train: an iteration takes {iter_time:.2g} s, and an "
            f"evaluation {eval_time:.2g} s. Raise --minutes, or lower --image-size."
        )
    del model, timer, trainer
    gc.collect()  # the temporary trainer's CUDA graphs hold device memory
    return max_iter


class _PhaseTimer(HookBase):
    """Run the model through each of its phases, and time every iteration."""

    def __init__(self, model: DetectionModel, device_type: str) -> None:
        self.switches = find_phase_switches(model)
        self.phase_starts = sorted({0.0, *(switch.fraction for switch in self.switches)} - {1.0})
        self.iters_per_phase = _ITERS_PER_PHASE[device_type]
        burn_in_end = get_burn_in_fraction(model)
        self.burn_in_iters = self.iters_per_phase * sum(start < burn_in_end for start in self.phase_starts)
        self.compute_times: list[float] = []
        self.data_times: list[float] = []

    def before_step(self) -> None:
        for switch in self.switches:
            switch.set_phase(passed=switch.fraction <= self.phase_starts[self.trainer.iter // self.iters_per_phase])
        self._start = time.perf_counter()

    def after_step(self) -> None:
        self.trainer.metrics["skipped"].item()  # synchronizes with the device
        self.compute_times.append(time.perf_counter() - self._start - self.trainer.data_time)
        self.data_times.append(self.trainer.data_time)

    def estimate_iter_time(self, phase: int) -> float:
        measured = slice(phase * self.iters_per_phase + self.iters_per_phase // 2, (phase + 1) * self.iters_per_phase)
        # The median ignores graph captures. The mean keeps loader stalls, which recur throughout a run.
        return statistics.median(self.compute_times[measured]) + statistics.mean(self.data_times[measured])


def _measure_iter_time(trainer: Trainer, timer: _PhaseTimer) -> tuple[float, float]:
    """Return the mean time per iteration over a run, and the total warm-up overhead, in seconds."""
    trainer.register_hooks([*build_teacher_hooks(trainer.model), timer])
    trainer.train(0, timer.iters_per_phase * len(timer.phase_starts))

    iter_times = [timer.estimate_iter_time(phase) for phase in range(len(timer.phase_starts))]
    fractions = [end - start for start, end in zip(timer.phase_starts, [*timer.phase_starts[1:], 1.0], strict=True)]
    warmup_time = sum(timer.compute_times) + sum(timer.data_times) - timer.iters_per_phase * sum(iter_times)
    return statistics.fmean(iter_times, fractions), max(0.0, warmup_time)


def _measure_eval_time(cfg: DictConfig, trainer: Trainer, full_validator: Validator) -> float:
    split = full_validator.split
    labeled_first = sorted(split.records, key=lambda record: not record["annotations"])
    subset = replace(split, records=labeled_first[:_NUM_TIMED_IMAGES])
    with tempfile.TemporaryDirectory() as directory:
        validator = Validator.from_config(cfg, subset, trainer.precision, Path(directory))
        validator.tiling = full_validator.tiling
        validator.evaluate_training_model(trainer.model)  # warm-up
        start = time.perf_counter()
        validator.evaluate_training_model(trainer.model)
        return (time.perf_counter() - start) * len(split.records) / len(subset.records)


@contextmanager
def _suppress_logging() -> Iterator[None]:
    package_logger = logging.getLogger("align_det")
    level = package_logger.level
    package_logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        package_logger.setLevel(level)
