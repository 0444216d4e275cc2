"""Mark the config values that `resolve_config` may change. Every other value is explicit, and is never changed.

The marker is an interpolation in the value itself, so any assignment to the key removes it, even of an equal value.
"""

import json
import logging
import re
from collections.abc import Sequence
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf

logger = logging.getLogger(__name__)

Scalar = bool | int | float | None
Value = Scalar | Sequence[Scalar]

_DERIVABLE_PATTERN = re.compile(r"\$\{derivable:([\w.+-]+)\}")
# Format 1 stored these derivable values under `train.recipe`. A config may still declare them there.
_RECIPE_ENTRIES = {
    "unlabeled_batch_size": "dataloader.train.unlabeled_batch_size",
    "lr": "optimizer.lr",
    "max_iter": "train.max_iter",
    "num_classes": "model.num_classes",
    "image_size": "dataloader.image_size",
}

OmegaConf.register_new_resolver("derivable", lambda value: value, replace=True)


def derivable(value: Value) -> Any:
    """Return a config value that resolves to `value`, and that a run may adapt to its data, batch size or schedule."""
    if isinstance(value, Sequence):
        return [derivable(item) for item in value]
    return f"${{derivable:{json.dumps(value)}}}"


def is_derivable_marker(unresolved: Any) -> bool:
    return isinstance(unresolved, str) and _DERIVABLE_PATTERN.fullmatch(unresolved) is not None


def parse_derivable_marker(marker: str) -> Scalar:
    return OmegaConf.create({"value": marker}).value


def is_explicit(cfg: DictConfig, key: str) -> bool:
    """Return whether a config file or an override sets `key` to a value that is not derivable."""
    parent_key, _, name = key.rpartition(".")
    parent = OmegaConf.select(cfg, parent_key)
    if isinstance(parent, ListConfig):
        unresolved: Any = {str(index): item for index, item in enumerate(OmegaConf.to_container(parent) or [])}
    else:
        unresolved = OmegaConf.to_container(parent) if isinstance(parent, DictConfig) else {}
    if name not in unresolved:
        return False
    items = unresolved[name] if isinstance(unresolved[name], list) else [unresolved[name]]
    return not (items and all(map(is_derivable_marker, items)))


def set_derived_value(cfg: DictConfig, key: str, value: Value, reason: str) -> None:
    """Set `key` unless it is explicit, and log `reason`. The value stays derivable for runs that reuse this config."""
    if value != OmegaConf.select(cfg, key) and not is_explicit(cfg, key):
        logger.info("Derived %s=%s (%s).", key, f"{value:g}" if isinstance(value, float) else value, reason)
        OmegaConf.update(cfg, key, derivable(value))


def restore_derivable_markers(cfg: DictConfig) -> None:
    """Mark the keys that a stored config lists in `train.recipe` as derivable, unless their values were edited."""
    recipe = OmegaConf.select(cfg, "train.recipe")
    if not isinstance(recipe, DictConfig):
        return
    stored_values = {key: recipe.pop(name, None) for name, key in _RECIPE_ENTRIES.items()}
    stored_values |= recipe.pop("derivable", {})
    for key, value in stored_values.items():
        if isinstance(value, int | float) and OmegaConf.select(cfg, key) == value:
            OmegaConf.update(cfg, key, derivable(value))
