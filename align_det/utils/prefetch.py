"""Thread pools with bounded queues, which decode, resize and save images while the model runs."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Generic, TypeVar

Result = TypeVar("Result")

MAX_PENDING_PIXELS = 100_000_000  # per queue, unless a single image is larger


class BoundedExecutor(Generic[Result]):
    """A thread pool that returns results in submission order and limits the number of images in memory.

    Args:
        num_threads: with 1, the tasks also run in submission order.
        max_pending: the maximum number of tasks whose results have not been returned.
    """

    def __init__(self, num_threads: int, max_pending: int) -> None:
        self._pool, self._max_pending = ThreadPoolExecutor(num_threads), max_pending
        self._pending: deque[tuple[Future[Result], int]] = deque()

    def submit(self, task: Callable[[], Result], num_pixels: int) -> list[Result]:
        """Queue `task`, wait for the oldest tasks until the queue is within its limits, and return their results."""
        self._pending.append((self._pool.submit(task), num_pixels))
        results = []
        while len(self._pending) > self._max_pending or sum(size for _, size in self._pending) > MAX_PENDING_PIXELS:
            results.append(self._pending.popleft()[0].result())
        return results

    def drain(self) -> Iterator[Result]:
        while self._pending:
            yield self._pending.popleft()[0].result()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def prefetch(tasks: Iterable[tuple[Callable[[], Result], int]], num_threads: int) -> Iterator[Result]:
    """Yield the results of (task, num_pixels) pairs in order, while background threads run the next tasks."""
    with closing(BoundedExecutor[Result](num_threads, max_pending=2 * num_threads)) as executor:
        for task, num_pixels in tasks:
            yield from executor.submit(task, num_pixels)
        yield from executor.drain()
