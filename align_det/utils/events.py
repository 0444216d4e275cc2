"""Collection of scalars for the training log, without a host-device sync."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

_collectors: list[dict[str, Tensor]] = []


@contextmanager
def collect_scalars() -> Iterator[dict[str, Tensor]]:
    """Yield a dictionary that receives the values of every `put_scalars` call inside the block."""
    _collectors.append({})
    try:
        yield _collectors[-1]
    finally:
        _collectors.pop()


def put_scalars(values: dict[str, Tensor]) -> None:
    if _collectors:
        _collectors[-1].update(values)
