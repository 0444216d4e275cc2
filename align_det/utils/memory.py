"""Performance tuning of the memory allocator and the garbage collector."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """Stop glibc from returning large freed blocks to the OS, since reusing them costs one page fault per 4 kB.

    The setting is permanent for the process, so the CLI applies it and the Python API does not.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


@contextmanager
def disable_gc() -> Iterator[None]:
    """Disable the garbage collector, whose repeated scans double the time to allocate millions of acyclic objects."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # objects that the caller froze must stay frozen
            gc.freeze()  # with unfreeze, moves all objects to the oldest generation without a scan
            gc.unfreeze()
        if was_enabled:
            gc.enable()
