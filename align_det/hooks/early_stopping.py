"""Early stopping on a validation metric."""

import logging
import math
from pathlib import Path

from detectron2.engine import HookBase
from detectron2.utils import comm

from align_det.checkpoint import RunDirectory
from align_det.errors import UserError, suggest_name
from align_det.evaluation.evaluator import MetricMonitor
from align_det.training.hooks import resolve_period

logger = logging.getLogger(__name__)


class EarlyStopping(HookBase):
    """Stop training after `patience` consecutive evaluations that improve on the best by at most `min_delta`.

    Earlier evaluations are read from metrics.json, so a resumed run stops where an uninterrupted one would.

    Args:
        patience: the number of evaluations without improvement.
        metric: defaults to `train.best_metric`.
        mode: "max" or "min". Defaults to the metric's own direction.
        min_delta: the largest gain, in the metric's unit, that does not count as an improvement.
    """

    allows_replay = True

    def __init__(
        self, patience: int = 5, *, metric: str | None = None, mode: str | None = None, min_delta: float = 0.0
    ) -> None:
        if not (isinstance(patience, int) and patience > 0):
            raise UserError(f"EarlyStopping's patience is {patience!r}. Set it to an integer of at least 1.")
        if not (isinstance(min_delta, int | float) and min_delta >= 0):
            raise UserError(f"EarlyStopping's min_delta is {min_delta!r}. Set it to a number of at least 0.")
        self.patience, self.metric, self.mode, self.min_delta = patience, metric, mode, min_delta

    def before_train(self) -> None:
        train_cfg = self.trainer.cfg.train
        metric = self.metric or train_cfg.best_metric
        mode = self.mode or (train_cfg.best_mode if metric == train_cfg.best_metric else None)
        self._monitor = MetricMonitor.from_config(metric, mode)
        rows = RunDirectory(Path(train_cfg.output_dir)).read_metrics() if comm.is_main_process() else []
        self._scores = {int(row["iteration"]): row[metric] for row in rows if metric in row}  # by iteration
        self._warn_if_too_few_evaluations(train_cfg.eval_period)
        self._stop_if_plateaued()

    def after_evaluation(self, metrics: dict[str, float]) -> None:
        name = self._monitor.metric
        if name not in metrics:
            raise UserError(f"EarlyStopping's metric {name} is not in the results. {suggest_name(name, metrics)}")
        self._scores[self.trainer.storage.iter] = metrics[name]
        self._stop_if_plateaued()

    def _stop_if_plateaued(self) -> None:
        sign = 1 if self._monitor.mode == "max" else -1
        best, num_bad_evals = -math.inf, 0
        for score in self._scores.values():
            if sign * score > best + self.min_delta:
                best, num_bad_evals = sign * score, 0
            else:
                num_bad_evals += 1
        if num_bad_evals >= self.patience:
            metric = self._monitor.metric
            self.trainer.stop(f"{metric} has not improved on {sign * best:.4g} in {num_bad_evals} evaluations")

    def _warn_if_too_few_evaluations(self, period: int | None) -> None:
        period = resolve_period(period, self.trainer.max_iter)
        num_evals = (self.trainer.max_iter - 1) // period if period else 0
        if num_evals <= self.patience:
            logger.warning(
                "EarlyStopping cannot end this run: it needs %d evaluations before max_iter, but only %d are due. "
                "Lower train.eval_period.",
                self.patience + 1,
                num_evals,
            )
