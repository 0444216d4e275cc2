"""Isolation of the Python API from the calling program's global state."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from PIL import Image


@contextmanager
def isolate_global_state() -> Iterator[None]:
    """Enable autograd, and restore the warning filters and the NumPy and PyTorch RNG states on exit."""
    numpy_state = np.random.get_state()
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with warnings.catch_warnings(), torch.random.fork_rng(gpus), torch.enable_grad():
            warnings.filterwarnings("ignore", "torch.meshgrid: in an upcoming")  # Detectron2's anchor generator
            warnings.filterwarnings("ignore", "TypedStorage is deprecated")  # Detectron2's collectives
            warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # the image reader has a limit
            yield
    finally:
        np.random.set_state(numpy_state)
