"""Inspect the `_target_`s of a config without importing them, since importing a module runs its code."""

import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from functools import cache
from importlib import import_module
from typing import Any

from detectron2.data.transforms import Augmentation
from detectron2.utils.registry import _convert_target_to_string, locate
from torch import nn
from torch.optim import Adam

from align_det.errors import UserError
from align_det.utils.text import format_truncated_list

_ALIGN_DET_PACKAGES = ("modeling", "assignment", "losses")
_DETECTRON2_MODULES = (
    *("modeling", "modeling.anchor_generator", "modeling.backbone", "modeling.backbone.fpn"),
    *("modeling.backbone.resnet", "modeling.poolers", "modeling.proposal_generator", "modeling.roi_heads"),
    *("modeling.meta_arch.retinanet", "layers", "data.transforms"),
)
_DETECTRON2_HELPERS = (
    *("layers.ShapeSpec", "modeling.matcher.Matcher", "modeling.box_regression.Box2BoxTransform"),
    *("modeling.ResNet.make_stage", "modeling.ResNet.make_default_stages"),
)
_KEY_REFERENCE = re.compile(r"\$\{[\w.]+\}")


def check_targets(config: Any, origin: str) -> None:
    """Raise a `UserError` if `config`, a resolved primitive config, has a `_target_` outside the allowlist."""
    if untrusted := find_untrusted_targets(config):
        raise UserError(
            f"{origin}: the model config calls {format_truncated_list(untrusted)}, which is not allowlisted and "
            "could run any code. If you trust the file's author, pass --trust, or trust=True in Python."
        )


def find_untrusted_targets(config: Any) -> list[str]:
    targets = (node["_target_"] for node in _iter_nodes(config) if isinstance(node, dict) and "_target_" in node)
    return sorted({repr(target) for target in targets if str(target) not in _get_allowlist()})


def find_resolver_calls(config: Any) -> list[str]:
    """Return the interpolations that are more than a key reference. A resolver could return an unchecked `_target_`."""
    interpolations = (node for node in _iter_nodes(config) if isinstance(node, str) and "${" in node)
    return [repr(text) for text in interpolations if not _KEY_REFERENCE.fullmatch(text)]


def drop_untrusted_training_modules(detector: Any) -> Any:
    """Return a detector's primitive config with None for each untrusted `training_only` module, such as an assigner."""
    target = str(detector.get("_target_")) if isinstance(detector, dict) else ""
    if target not in _get_allowlist():
        return detector
    training_only = getattr(locate(target), "training_only", ())
    return {name: None if name in training_only and find_untrusted_targets(x) else x for name, x in detector.items()}


def find_target_class(node: Any) -> type | None:
    """Return the class of `node._target_`, or None if `node` names no class of an already imported module."""
    target = node.get("_target_") if isinstance(node, Mapping) else None
    if isinstance(target, str):
        module_name, _, class_name = target.rpartition(".")
        # Not `getattr`, since a module's `__getattr__` may import.
        target = getattr(sys.modules.get(module_name), "__dict__", {}).get(class_name)
    return target if isinstance(target, type) else None


def builds_subclass(node: Any, *bases: type) -> bool:
    """Return whether `node` is a LazyCall of one of `bases`, or of a subclass."""
    target = find_target_class(node)
    return target is not None and issubclass(target, bases)


def get_default_arguments(node: Any) -> dict[str, Any]:
    """Return the default values of the constructor that `node` calls, by parameter name."""
    target = find_target_class(node)
    parameters = inspect.signature(target.__init__).parameters.values() if target else ()  # type: ignore[misc]
    return {parameter.name: parameter.default for parameter in parameters if parameter.default is not parameter.empty}


def builds_adam(optimizer: Any) -> bool:
    """Return whether `optimizer` builds Adam or a variant. The variants share no base class, but all take `betas`."""
    return builds_subclass(optimizer, Adam) or "betas" in get_default_arguments(optimizer)


def _iter_nodes(node: Any) -> Iterator[Any]:
    yield node
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else []:
        yield from _iter_nodes(child)


@cache
def _get_allowlist() -> frozenset[str]:
    """Return every dotted path of every class and function that an untrusted config may call."""
    targets: dict[str, Any] = {}
    for package in (import_module(f"align_det.{name}") for name in _ALIGN_DET_PACKAGES):
        targets |= {f"{package.__name__}.{x}": value for x in package.__all__ if callable(value := getattr(package, x))}
    for module in map(import_module, ["align_det.data", *(f"detectron2.{name}" for name in _DETECTRON2_MODULES)]):
        targets |= {
            f"{module.__name__}.{name}": cls
            for name, cls in vars(module).items()
            if isinstance(cls, type) and issubclass(cls, nn.Module | Augmentation)
            if cls.__module__.startswith(("detectron2", "align_det"))
            if not name.startswith("MMDet")  # these wrappers instantiate an arbitrary MMDetection config
        }
    paths = (
        path
        for name, target in targets.items()
        for path in (name, _convert_target_to_string(target), f"{target.__module__}.{target.__qualname__}")
    )
    return frozenset([*paths, *(f"detectron2.{name}" for name in _DETECTRON2_HELPERS)])
