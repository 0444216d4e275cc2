"""Host-side work that is compatible with CUDA graph capture.

A CUDA graph contains only device kernels. Code that reads tensor values or runs a collective must be an `on_host`
function, and tensors built on the host from shapes must come from a `constant_of_shapes` function.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, wraps
from typing import Any, Protocol, TypeVar, cast

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])


class Recorder(Protocol):
    def call_host_function(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """Intercept a call of an `on_host` function, and return its result."""

    def retain_constant(self, constant: Any) -> None:
        """Keep a reference to `constant`, which its LRU cache may evict."""


_recorder: Recorder | None = None


@contextmanager
def use_recorder(recorder: Recorder | None) -> Iterator[None]:
    global _recorder
    previous, _recorder = _recorder, recorder
    try:
        yield
    finally:
        _recorder = previous


def on_host(function: Function) -> Function:
    """Mark a function that runs eagerly, without gradients, between two captured graph segments in every iteration.

    It must have no side effects, and take every varying input as a tensor or a pytree of tensors. On an accelerator,
    its output shapes must depend only on its input shapes.
    """
    no_grad_function = torch.no_grad()(function)

    @wraps(function)
    def wrapper(*args: Any) -> Any:
        return no_grad_function(*args) if _recorder is None else _recorder.call_host_function(no_grad_function, args)

    return cast(Function, torch.compiler.disable(wrapper))


def constant_of_shapes(function: Function) -> Function:
    """Cache a function that builds tensors from hashable arguments, except under tracing, where sizes are tensors."""
    cached = lru_cache(128)(torch.inference_mode(False)(function))  # training cannot use inference-mode tensors

    @wraps(function)
    def wrapper(*args: Any) -> Any:
        if torch.jit.is_tracing():
            return function(*args)
        constant = cached(*args)
        if _recorder is not None:
            _recorder.retain_constant(constant)
        return constant

    return cast(Function, wrapper)


@constant_of_shapes
def device_constant(values: tuple[Any, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return the nested tuples `values` as a cached tensor on `device`. Do not modify it in place."""
    return torch.tensor(values, dtype=dtype).to(device)


def can_sync(tensor: Tensor) -> bool:
    """Return whether a shape or a branch may depend on the values of `tensor`: on a CPU, outside `torch.compile`."""
    return _is_in_host_memory(tensor) and not torch.compiler.is_compiling()


def get_buffer_size(count: Tensor, max_size: int) -> int:
    """Return the scalar `count` if reading it needs no host-device sync, and otherwise its upper bound `max_size`."""
    return int(count) if can_sync(count) else max_size


def _is_in_host_memory(tensor: Tensor) -> bool:
    return tensor.is_cpu
