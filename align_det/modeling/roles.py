"""The declared roles of a model's submodules, which the optimizer and weight loading rely on.

They identify pretrained networks, offset layers, layers with per-class rows, and the student and teacher copies.
"""

import inspect
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from detectron2.modeling.meta_arch.retinanet import RetinaNetHead
from detectron2.modeling.roi_heads import FastRCNNOutputLayers, MaskRCNNConvUpsampleHead
from torch import Tensor, nn

from align_det.errors import UserError

STUDENT, TEACHER = "student", "teacher"


@runtime_checkable
class PretrainedWrapper(Protocol):
    """A backbone that adapts another library's network."""

    def get_pretrained_network(self) -> nn.Module:
        """Return the submodule that the library's pretrained weights load into."""


@runtime_checkable
class OffsetPredictor(Protocol):
    """A module that samples its input at learned offsets."""

    def get_offset_layer(self) -> nn.Module:
        """Return the layer that predicts the offsets."""


def find_bottom_up_networks(model: nn.Module) -> list[nn.Module]:
    """Return the network under each neck of `model`. A neck exposes it as `bottom_up`, as Detectron2's FPN does."""
    networks = (getattr(module, "bottom_up", None) for module in model.modules())
    return [network for network in networks if isinstance(network, nn.Module)]


def get_key_prefixes(model: nn.Module, submodules: Collection[nn.Module]) -> tuple[str, ...]:
    """Return the prefixes, with their trailing dots, of the keys of `submodules` in the state dict of `model`."""
    return tuple(f"{path}." for path, module in model.named_modules(remove_duplicate=False) if module in submodules)


def is_valid_path(module: nn.Module, path: str) -> bool:
    """Return whether the dotted `path` names an attribute or a constructor argument, starting from `module`.

    A path through a disabled component, whose value is None, is valid.
    """
    owner: object = module
    for name in path.split("."):
        if owner is None:
            return True
        if not hasattr(owner, name):
            bases: tuple[Any, ...] = type(owner).__mro__  # a subclass may pass the argument on as **kwargs
            return any(name in inspect.signature(base.__init__).parameters for base in bases)
        owner = getattr(owner, name)
    return True


@dataclass(frozen=True)
class ClassRows:
    """The layout of a per-class tensor: along `axis`, each anchor has `per_class` rows per class, then `background`."""

    axis: int = 0
    per_class: int = 1
    background: int = 0
    by_name: bool = True  # false if there is one row per class, but the rows do not correspond to classes
    is_optional: bool = False  # whether the module that declares the layer may lack it

    def remap_classes(
        self, trained: Tensor, num_trained: int, initial: Tensor, sources: Sequence[int | None]
    ) -> Tensor | None:
        """Return a copy of `initial` in which class i has the rows of class `sources[i]` of `trained`, if not None.

        `trained` has `num_trained` classes. Return None if the shapes differ in more than the number of classes.
        """
        old, new = self._to_anchor_blocks(trained, num_trained), self._to_anchor_blocks(initial.clone(), len(sources))
        if old is None or new is None or (len(old), old.shape[2]) != (len(new), new.shape[2]):
            return None
        width = self.per_class
        for class_id, source in enumerate(sources if self.by_name else range(min(num_trained, len(sources)))):
            if source is not None:
                new[:, class_id * width : (class_id + 1) * width] = old[:, source * width : (source + 1) * width]
        new[:, len(sources) * width :] = old[:, num_trained * width :]
        return new.reshape(initial.movedim(self.axis, 0).shape).movedim(0, self.axis)

    def _to_anchor_blocks(self, tensor: Tensor, num_classes: int) -> Tensor | None:
        """Reshape to (anchors, rows, values per row), or return None if the layout does not match."""
        rows, length = tensor.movedim(self.axis, 0), num_classes * self.per_class + self.background
        return None if len(rows) % length else rows.reshape(len(rows) // length, length, -1)


_DETECTRON2_LAYERS = {
    FastRCNNOutputLayers: {"cls_score": ClassRows(background=1), "bbox_pred": ClassRows(per_class=4)},
    MaskRCNNConvUpsampleHead: {"predictor": ClassRows()},
    RetinaNetHead: {"cls_score": ClassRows()},
}


def collect_class_rows(model: nn.Module) -> dict[str, ClassRows]:
    """Collect every submodule's `class_layers` by path. Detectron2's modules are recognized by type."""
    class_rows = {}
    for path, module in model.named_modules():
        builtin = next((layers for cls, layers in _DETECTRON2_LAYERS.items() if isinstance(module, cls)), {})
        for name, rows in getattr(module, "class_layers", builtin).items():
            if name not in builtin and not rows.is_optional and not is_valid_path(module, name):
                raise UserError(
                    f"{type(module).__name__}.class_layers lists {name!r}, but the module has no such attribute. "
                    "Correct the path, or remove it."
                )
            class_rows[f"{path}.{name}".removeprefix(".")] = rows
    return class_rows


def strip_copy_prefix(key: str) -> str:
    """Return the key that a single detector has for `key`, which may belong to a student or a teacher."""
    copy, _, remainder = key.partition(".")
    return remainder if copy in (STUDENT, TEACHER) else key


def get_copy_weights(weights: dict[str, Tensor], copy: str) -> dict[str, Tensor]:
    """Return the weights of `copy` under a single detector's keys. The result is empty if `weights` has none."""
    return {strip_copy_prefix(key): tensor for key, tensor in weights.items() if key.startswith(f"{copy}.")}


def adapt_to_copies(weights: dict[str, Tensor], copies: Collection[str]) -> dict[str, Tensor]:
    """Convert `weights` to the keys of a model that holds `copies`, or of a single detector if `copies` is empty.

    Every copy receives a single detector's weights. A single detector receives the teacher's, or else the student's.
    """
    has_copies = any(strip_copy_prefix(key) != key for key in weights)
    if has_copies == bool(copies):
        return weights
    if copies:
        return {f"{copy}.{key}": tensor for copy in copies for key, tensor in weights.items()}
    return get_copy_weights(weights, TEACHER) or get_copy_weights(weights, STUDENT)
