"""Collective operations for distributed training."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from detectron2.utils.comm import get_world_size
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from align_det.ops.host import on_host

_collectives_disabled = False


def mean_over_ranks(values: Tensor) -> Tensor:
    """Return the detached element-wise mean over all ranks. The result stays on the device."""
    return values.detach() if get_world_size() == 1 else _all_reduce_mean(values)


@on_host
def _all_reduce_mean(values: Tensor) -> Tensor:
    if _collectives_disabled:
        return values
    mean = values / get_world_size()
    dist.all_reduce(mean)
    return mean


@contextmanager
def disable_collectives() -> Iterator[None]:
    """Make `mean_over_ranks` return the local value, for a forward pass that only this rank runs."""
    global _collectives_disabled
    _collectives_disabled = True
    try:
        yield
    finally:
        _collectives_disabled = False


class CollectiveDetector(TorchDispatchMode):
    """Detects collectives outside `on_host` functions. Enter it, and also pass it to `use_recorder`."""

    has_unmarked_collective = _is_in_host_call = False

    def call_host_function(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        previous, self._is_in_host_call = self._is_in_host_call, True
        try:
            return function(*arguments)
        finally:
            self._is_in_host_call = previous

    def retain_constant(self, constant: Any) -> None:
        pass

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_unmarked_collective |= "c10d" in operation.namespace and not self._is_in_host_call
        return operation(*args, **kwargs or {})


def broadcast_model_state(model: nn.Module) -> None:
    if get_world_size() > 1:
        for tensor in model.state_dict().values():
            dist.broadcast(tensor, src=0)


@contextmanager
def use_rank0_bn_statistics(model: nn.Module) -> Iterator[None]:
    """Temporarily give every rank the BatchNorm statistics of rank 0, with which a checkpoint predicts."""
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d) and get_world_size() > 1]
    saved = [(buffer, buffer.clone()) for norm in norms for buffer in norm.buffers()]
    for buffer, _ in saved:
        dist.broadcast(buffer, src=0)
    yield
    for buffer, values in saved:
        buffer.copy_(values)
