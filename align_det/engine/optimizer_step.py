"""The optimizer step as a capturable tensor program: loss scaling, gradient clipping, the update and the EMA."""

from typing import Any

import torch
import torch.distributed as dist
from detectron2.layers import FrozenBatchNorm2d
from detectron2.utils import comm
from torch import Tensor, nn

from align_det.engine.cuda_graphs import flatten_tensors
from align_det.engine.ema import ModelEMA
from align_det.engine.precision import Precision

_ALIGNMENT = 64  # elements; the fused kernels are fastest on aligned memory
_INITIAL_LOSS_SCALE, _GROWTH_INTERVAL = 2.0**16, 2000  # as in torch.amp.GradScaler


class FlatGradientBuffer:
    """All gradients in one vector at a static address, which every graph adds to and one all-reduce sums."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        self.parameters = parameters
        aligned_sizes = [parameter.numel() + -parameter.numel() % _ALIGNMENT for parameter in parameters]
        self.vector = parameters[0].new_zeros(sum(aligned_sizes))
        chunks = zip(self.vector.split(aligned_sizes), parameters, strict=True)
        self.views = [chunk.as_strided(parameter.shape, parameter.stride()) for chunk, parameter in chunks]

    def accumulate(self, loss: Tensor, factor: Tensor) -> None:
        """Add the gradient of `factor * loss`."""
        for parameter in self.parameters:
            parameter.grad = None  # so that one foreach call accumulates them, instead of one kernel each
        loss.backward(factor)
        pairs = [(view, x.grad) for view, x in zip(self.views, self.parameters, strict=True) if x.grad is not None]
        torch._foreach_add_(*zip(*pairs, strict=True))
        self.attach()

    def attach(self) -> None:
        for parameter, view in zip(self.parameters, self.views, strict=True):
            parameter.grad = view if parameter.requires_grad else None

    def all_reduce(self) -> None:
        if comm.get_world_size() > 1:
            dist.all_reduce(self.vector)


class GradScaler:
    """Dynamic fp16 loss scaling with the rule and state keys of `torch.amp.GradScaler`, without a host-device sync."""

    def __init__(self, device: torch.device) -> None:
        self.scale = torch.full((), _INITIAL_LOSS_SCALE, device=device)
        self.growth_tracker = torch.zeros((), dtype=torch.int64, device=device)

    def update(self, overflowed: Tensor) -> None:
        growth_tracker = (self.growth_tracker + 1) * ~overflowed
        should_grow = growth_tracker == _GROWTH_INTERVAL
        self.scale *= torch.where(overflowed, 0.5, 1.0 + should_grow)
        self.growth_tracker.copy_(growth_tracker * ~should_grow)

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.scale.item(), "_growth_tracker": self.growth_tracker.item()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scale.fill_(state["scale"])
        self.growth_tracker.fill_(state["_growth_tracker"])


class OptimizerStep:
    """Clips gradients, steps the optimizer and updates the EMA.

    With non-finite gradients, it skips the optimizer, restores the running statistics and halves the loss scale.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        precision: Precision,
        max_gradient_norm: float | None,
        ema: ModelEMA | None,
    ) -> None:
        self.optimizer, self.max_gradient_norm, self.ema = optimizer, max_gradient_norm, ema
        self.base_lrs = [group["lr"] for group in optimizer.param_groups]
        self.gradients = FlatGradientBuffer([x for group in optimizer.param_groups for x in group["params"]])
        self.grad_scaler = GradScaler(precision.device) if precision.name == "fp16" else None
        self.skipped_steps = torch.zeros((), dtype=torch.int64, device=precision.device)
        # Only fused optimizers read the learning rate and `found_inf` on the device.
        self.is_replayable = all(group.get("fused") for group in optimizer.param_groups)

        self.running_buffers = _find_running_buffers(model)
        training_ids = {id(x) for module in model.modules() if module.training for x in module.buffers(recurse=False)}
        self._statistics = [
            x.view(-1) for x in self.running_buffers.values() if x.is_floating_point() and id(x) in training_ids
        ]
        self._saved_statistics = [torch.cat(self._statistics)] if self._statistics else []
        _init_momentum_buffers(optimizer)

    def __call__(self, lr_multiplier: Tensor, ema_weight: Tensor) -> Tensor:
        """Apply and then zero the gradients. Return whether the step was skipped."""
        gradients = self.gradients
        gradients.attach()
        skipped = ~gradients.vector.sum().isfinite()
        if self.grad_scaler is not None:
            gradients.vector /= self.grad_scaler.scale
            self.grad_scaler.update(skipped)
        if self.max_gradient_norm:
            nn.utils.clip_grad_norm_(gradients.parameters, self.max_gradient_norm)
        self._step(lr_multiplier, skipped)
        gradients.vector.zero_()

        self.skipped_steps += skipped
        for saved in self._saved_statistics:
            saved.copy_(saved.where(skipped, torch.cat(self._statistics)))
            torch._foreach_copy_(self._statistics, saved.split([len(vector) for vector in self._statistics]))
        if self.ema is not None:
            self.ema.update(ema_weight)
        return skipped

    def save_running_statistics(self) -> None:
        """Save the current running statistics as the ones that a skipped step restores."""
        for saved in self._saved_statistics:
            torch.cat(self._statistics, out=saved)

    def get_state_tensors(self) -> list[Tensor]:
        """Return every tensor that a step modifies."""
        return [
            self.gradients.vector,
            self.skipped_steps,
            *self.gradients.parameters,
            *flatten_tensors(list(self.optimizer.state.values())),
            *self._statistics,
            *self._saved_statistics,
            *([self.grad_scaler.scale, self.grad_scaler.growth_tracker] if self.grad_scaler else []),
            *(self.ema.targets if self.ema else []),
        ]

    def set_learning_rates(self, multiplier: Tensor | float) -> None:
        for group, base_lr in zip(self.optimizer.param_groups, self.base_lrs, strict=True):
            group["lr"] = base_lr * multiplier

    def _step(self, lr_multiplier: Tensor, skipped: Tensor) -> None:
        if not self.is_replayable:
            self.set_learning_rates(lr_multiplier.item())
            if not skipped:
                self.optimizer.step()
            return
        self.set_learning_rates(lr_multiplier)
        for group in self.optimizer.param_groups:
            if "capturable" in group:  # Adam requires it during capture, and warns about it in eager mode
                group["capturable"] = skipped.is_cuda and torch.cuda.is_current_stream_capturing()
        vars(self.optimizer)["found_inf"] = skipped.float()  # torch.amp's protocol for skipping a fused step
        self.optimizer.step()
        del vars(self.optimizer)["found_inf"]


def _find_running_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Return the per-rank buffers that a forward pass updates: BatchNorm statistics, queues and EMA normalizers."""
    persistent_names = model.state_dict().keys()
    return {
        name: buffer
        for name, buffer in model.named_buffers()
        if name in persistent_names and not isinstance(model.get_submodule(name.rpartition(".")[0]), FrozenBatchNorm2d)
    }


def _init_momentum_buffers(optimizer: torch.optim.Optimizer) -> None:
    # Fused SGD leaves its momentum uninitialized if its first step is skipped, which is usual under fp16.
    if isinstance(optimizer, torch.optim.SGD):
        for group in optimizer.param_groups:
            for parameter in group["params"] if group["momentum"] else []:
                optimizer.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))
