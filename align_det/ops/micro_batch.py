"""Loss normalizers over the whole batch, also when its gradient is accumulated over micro-batches."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

ReduceFn = Callable[[Tensor], Tensor]


@dataclass
class _MicroBatchState:
    fraction: float
    totals: dict[ReduceFn, Tensor]
    is_counting: bool = False


_state: _MicroBatchState | None = None


def reduce_over_micro_batches(counts: Tensor, reduce_fn: ReduceFn) -> Tensor:
    """Return `reduce_fn` of the sum of `counts` over all micro-batches.

    `reduce_fn` runs once per batch, so it may keep state. It also identifies the call site, so pass no new lambda.
    """
    return reduce_fn(counts) if _state is None else _accumulate_or_get_total(_state, counts, reduce_fn)


def get_micro_batch_fraction() -> float:
    """Return the weight of this micro-batch's losses, by which a whole-batch normalizer must be scaled too."""
    return 1.0 if _state is None else _state.fraction


def counting_context(sums: dict[ReduceFn, Tensor]) -> AbstractContextManager[None]:
    """Accumulate the counts of each micro-batch in `sums`. Losses computed in this context are invalid."""
    return _use_state(_MicroBatchState(1.0, sums, is_counting=True))


def micro_batch_context(fraction: float, totals: dict[ReduceFn, Tensor]) -> AbstractContextManager[None]:
    """Provide `totals`, each `reduce_fn`'s result on its summed counts. If empty, normalize by the local counts."""
    return _use_state(_MicroBatchState(fraction, totals) if totals else None)


@contextmanager
def _use_state(state: _MicroBatchState | None) -> Iterator[None]:
    global _state
    _state = state
    try:
        yield
    finally:
        _state = None


@torch.compiler.disable
def _accumulate_or_get_total(state: _MicroBatchState, counts: Tensor, reduce_fn: ReduceFn) -> Tensor:
    if not state.is_counting:
        return state.totals[reduce_fn]
    state.totals[reduce_fn] = state.totals.get(reduce_fn, 0) + counts
    return counts
