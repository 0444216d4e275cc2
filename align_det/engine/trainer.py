"""The training loop, with gradient accumulation over micro-batches."""

import logging
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from detectron2.engine import TrainerBase
from detectron2.utils import comm
from detectron2.utils.events import EventStorage
from omegaconf import DictConfig
from torch import Tensor

from align_det.batch import Batch, IterationBatch, to_device
from align_det.engine.compile import EAGER_WARMUP_ITERS, CompiledModules
from align_det.engine.cuda_graphs import GraphBackend, GraphReplayer, Snapshot
from align_det.engine.ema import ModelEMA
from align_det.engine.optimizer_step import OptimizerStep
from align_det.engine.precision import Precision
from align_det.modeling import DetectionModel
from align_det.modeling.meta_arch.base import LossTerm, get_loss_plan
from align_det.ops.distributed import CollectiveDetector, broadcast_model_state
from align_det.ops.host import use_recorder
from align_det.ops.micro_batch import ReduceFn, counting_context, micro_batch_context
from align_det.ops.phases import find_phase_switches
from align_det.utils.events import collect_scalars

logger = logging.getLogger(__name__)

Normalizers = dict[ReduceFn, Tensor]
Metrics = tuple[tuple[str, ...], Tensor]  # names, and their values as one vector
# Takes a loss term, a micro-batch, its fraction of the batch and the batch's normalizers. Returns its metrics.
MicroBatchFn = Callable[[LossTerm, Batch, float, Normalizers], dict[str, Tensor]]


def accumulate_gradients(
    model: DetectionModel, micro_batches: Sequence[Batch], precision: Precision, run_micro_batch: MicroBatchFn
) -> dict[str, Tensor]:
    """Run every micro-batch so that the gradients sum to the whole batch's, and return the whole batch's metrics."""
    with precision.kernel_context(), precision.autocast(), collect_scalars() as metrics:
        plan = get_loss_plan(model, to_device(micro_batches, precision.device))
    for term, batches in plan:
        normalizers, num_images = _compute_normalizers(term, batches, precision), sum(map(len, batches))
        for batch in batches:
            fraction = len(batch) / num_images
            for name, value in run_micro_batch(term, batch, fraction, normalizers).items():
                metrics[name] = metrics.get(name, 0) + fraction * value
    return metrics


def _compute_normalizers(term: LossTerm, batches: Sequence[Batch], precision: Precision) -> Normalizers:
    """Run a forward pass without side effects on each micro-batch, since normalizers depend on the predictions."""
    sums: Normalizers = {}
    snapshot = Snapshot(list(term.detector.buffers()), precision.generator)
    with torch.no_grad(), precision.kernel_context(), precision.autocast(), counting_context(sums):
        for batch in batches:
            term.compute_losses(batch)
            if not sums:
                break  # the losses are means over images, as in R-CNN
    snapshot.restore()
    return {reduce_fn: reduce_fn(counts) for reduce_fn, counts in sums.items()}


class _EventStorage(EventStorage):
    def put_scalar(self, name: str, value: float, smoothing_hint: bool = True, **options: Any) -> None:
        # Detectron2's IterationTimer puts a smoothed "time", which would conflict with MetricsHook's mean.
        if not (name == "time" and smoothing_hint):
            super().put_scalar(name, value, smoothing_hint, **options)


class Trainer(TrainerBase):
    """A trainer for any precision and device, without host-device syncs.

    An iteration is two replayable programs, forward-backward and the optimizer step, with a gradient all-reduce between
    them. The learning rate and the RNG seed are functions of the iteration, so neither has state to restore.

    Args:
        lr_multiplier: maps `iter / max_iter` to a factor for the learning rates.
        ema_decay: if given, `ema_model` is an exponential moving average of `model`.
        graphs: if given, iterations are captured and replayed with this backend.
        compile_mode: if given, the `torch.compile` mode for `model.compilable_parts()`.
    """

    cfg: DictConfig  # the run's config, for hooks
    iter: int

    def __init__(
        self,
        *,
        model: DetectionModel,
        loader: Iterable[IterationBatch],
        optimizer: torch.optim.Optimizer,
        lr_multiplier: Callable[[float], float],
        precision: Precision,
        seed: int = 0,
        max_gradient_norm: float | None = None,
        ema_decay: float | None = None,
        graphs: GraphBackend | None = None,
        compile_mode: str | None = None,
    ) -> None:
        super().__init__()
        self.model, self.loader, self.optimizer = model.train(), loader, optimizer
        self.lr_multiplier, self.precision, self.seed, self.ema_decay = lr_multiplier, precision, seed, ema_decay
        broadcast_model_state(model)
        self.ema_model = None if ema_decay is None else deepcopy(model).requires_grad_(False).eval()
        ema = None if self.ema_model is None else ModelEMA(model, self.ema_model)
        self.optimizer_step = OptimizerStep(model, optimizer, precision, max_gradient_norm, ema)
        self.replayer = GraphReplayer(graphs, precision.device)
        self.compiled = CompiledModules(model.compilable_parts() if compile_mode else [], compile_mode, precision)
        self._switches = find_phase_switches(model)
        self._checked_phases: set[Hashable] = set()

        self._data_iter: Iterator[IterationBatch] = iter(())
        self.batch = IterationBatch([], [])  # of the latest iteration
        self.metrics: dict[str, Tensor] = {}  # of the latest iteration, on the device
        self.data_time = 0.0
        self.stop_reason: str | None = None  # local to this rank
        self.has_stopped_early = False  # set once all ranks have agreed to stop and the checkpoint is saved

    def stop(self, reason: str = "") -> None:
        """End training after this iteration, with the final checkpoint and evaluation. Any rank may call it."""
        self.stop_reason = str(reason) or "a hook requested it"

    def train(self, start_iter: int, max_iter: int) -> None:
        """Run `TrainerBase.train`'s loop, but allow an early stop and leave logging an exception to the caller."""
        self.iter = self.start_iter = start_iter
        self.max_iter = max_iter
        with _EventStorage(start_iter) as self.storage:
            try:
                self.before_train()
                while self.iter < max_iter and not self.has_stopped_early:
                    self.before_step()
                    self.run_step()
                    self.after_step()
                    self.iter += 1
            finally:
                self._data_iter = iter(())  # stops the loader's workers, which a notebook's traceback would keep alive
                self.after_train()

    def before_train(self) -> None:
        self._data_iter = iter(self.loader)
        self.optimizer_step.save_running_statistics()
        super().before_train()

    def run_step(self) -> None:
        start = time.perf_counter()
        self.batch = next(self._data_iter)
        self.data_time = time.perf_counter() - start

        torch.manual_seed(np.random.SeedSequence([self.seed, self.iter, comm.get_rank()]).generate_state(1).item())
        if self.iter == self.start_iter + EAGER_WARMUP_ITERS:
            self.compiled.start()
        self.metrics = self._compute_gradients()
        self.optimizer_step.gradients.all_reduce()
        self.metrics["skipped"] = self._update_weights()

    def state_dict(self) -> dict[str, Any]:
        """Gather the state from all ranks, which must all call it. A resume reads hyperparameters from the config."""
        step = self.optimizer_step
        buffers = {name: buffer.cpu() for name, buffer in step.running_buffers.items()}
        return {
            "other_ranks_buffers": comm.gather(buffers)[1:],
            "optimizer": self.optimizer.state_dict()["state"],
            "skipped_steps": int(step.skipped_steps),
            "loss_scale": step.grad_scaler.state_dict() if step.grad_scaler else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state["optimizer"]})
        self.optimizer_step.skipped_steps.fill_(state["skipped_steps"])
        if 0 < comm.get_rank() <= len(state["other_ranks_buffers"]):
            self.model.load_state_dict(state["other_ranks_buffers"][comm.get_rank() - 1], strict=False)
        if self.optimizer_step.grad_scaler and state["loss_scale"]:
            self.optimizer_step.grad_scaler.load_state_dict(state["loss_scale"])

    def _compute_gradients(self) -> dict[str, Tensor]:
        if len(self.batch.micro_batches) > 1:
            return accumulate_gradients(self.model, self.batch.micro_batches, self.precision, self._run_micro_batch)
        return self._run_micro_batch(LossTerm(self.model), self.batch.micro_batches[0], 1.0, {})

    def _run_micro_batch(self, term: LossTerm, batch: Batch, fraction: float, totals: Normalizers) -> dict[str, Tensor]:
        inputs, phase = (term, batch, fraction, totals), tuple(switch.passed for switch in self._switches)
        is_verified = self.replayer.graphs is not None or self.compiled.forwards
        if is_verified and comm.get_world_size() > 1 and phase not in self._checked_phases:
            self._checked_phases.add(phase)
            names, values = self._run_with_collective_check(inputs)
        else:
            with self.compiled.patch_forwards():
                key = phase, self.compiled.has_started
                names, values = self.replayer.run(self._forward_backward, inputs, self._get_forward_backward_state, key)
        return dict(zip(names, values, strict=True))

    def _run_with_collective_check(self, inputs: tuple[Any, ...]) -> Metrics:
        # Verification repeats a forward pass on one rank only, so a collective outside `on_host` would deadlock.
        with CollectiveDetector() as detector, use_recorder(detector):
            metrics = self._forward_backward(*to_device(inputs, self.precision.device))
        if detector.has_unmarked_collective:
            logger.warning("A module such as SyncBN runs a collective, so CUDA graphs and compilation are disabled.")
            self.replayer.graphs, self.compiled.forwards = None, []
        return metrics

    def _forward_backward(self, term: LossTerm, batch: Batch, fraction: float, totals: Normalizers) -> Metrics:
        with self.precision.kernel_context():
            with self.precision.autocast(), micro_batch_context(fraction, totals), collect_scalars() as scalars:
                losses = term.compute_losses(batch)
            total_loss = torch.stack(list(losses.values())).sum()
            # A non-finite loss makes every gradient NaN, so after the all-reduce every rank skips the update.
            factor = fraction / comm.get_world_size() + 0 * total_loss.detach()
            scaler = self.optimizer_step.grad_scaler
            self.optimizer_step.gradients.accumulate(total_loss, factor if scaler is None else factor * scaler.scale)
        metrics = {"total_loss": total_loss} | losses | scalars
        return tuple(metrics), torch.stack([value.detach().float() for value in metrics.values()])

    def _get_forward_backward_state(self) -> list[Tensor]:
        return [self.optimizer_step.gradients.vector, *self.optimizer_step.running_buffers.values()]

    def _update_weights(self) -> Tensor:
        step, multiplier = self.optimizer_step, self.lr_multiplier(self.iter / self.max_iter)
        # EMA warm-up: the average spans a tenth of the iterations so far, so one `ema_decay` suits any `max_iter`.
        decay = min(self.ema_decay or 0, self.iter / (self.iter + 9))
        inputs = tuple(torch.full((), float(x), device=self.precision.device) for x in (multiplier, 1 - decay))
        skipped = self.replayer.run(step, inputs, step.get_state_tensors) if step.is_replayable else step(*inputs)
        step.set_learning_rates(multiplier)  # as floats, for hooks and the log
        return skipped
