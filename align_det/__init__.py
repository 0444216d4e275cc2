"""Detectors that align confidence with localization, as interchangeable Detectron2 components."""

import warnings
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from align_det.errors import UserError
from align_det.utils.memory import keep_freed_memory

if TYPE_CHECKING:
    from align_det.commands.audit import audit
    from align_det.commands.check import check
    from align_det.commands.compare import compare
    from align_det.commands.evaluate import evaluate
    from align_det.commands.export import export
    from align_det.commands.inspect import inspect
    from align_det.commands.predict import predict
    from align_det.commands.run import Run
    from align_det.commands.train import evaluate_config, train
    from align_det.commands.zoo import zoo
    from align_det.config import get_config
    from align_det.inference import Detector

__version__ = "0.2.0"  # setup.py parses this literal

__all__ = [
    "Detector",
    "Run",
    "UserError",
    "audit",
    "check",
    "compare",
    "evaluate",
    "evaluate_config",
    "export",
    "get_config",
    "inspect",
    "keep_freed_memory",
    "predict",
    "train",
    "zoo",
]

# Every other lazily imported name is a command, defined in commands/NAME.py.
_MODULES = {"Detector": "inference", "get_config": "config", "Run": "commands.run", "evaluate_config": "commands.train"}
NO_DETECTRON2 = (
    "Detectron2 is not installed, and is not on PyPI. With pip or on Colab, build it (requires a C++ compiler):\n"
    "  pip install --no-build-isolation git+https://github.com/facebookresearch/detectron2.git opencv-python-headless\n"
    "With conda, run `conda install -c conda-forge detectron2 py-opencv`. In a clone of align_det, run `make env`."
)


def __getattr__(name: str) -> Any:
    # PyTorch takes seconds to import, which would delay `align-det --help`.
    if name not in __all__:
        raise AttributeError(f"module 'align_det' has no attribute {name!r}")
    if find_spec("detectron2") is None:
        raise ModuleNotFoundError(NO_DETECTRON2, name="detectron2")
    with warnings.catch_warnings():  # some libraries add warning filters on import
        module = import_module("align_det." + _MODULES.get(name, f"commands.{name}"))
    globals()[name] = getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
