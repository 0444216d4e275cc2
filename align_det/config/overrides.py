"""Apply KEY=VALUE overrides to a config, and validate its keys and values."""

import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import yaml
from detectron2.config import LazyConfig
from detectron2.utils.registry import locate
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import InterpolationResolutionError, OmegaConfBaseException

from align_det.compat.lazyconfig_script import replace_placeholders
from align_det.config.auto_values import derivable, is_derivable_marker, is_explicit
from align_det.config.compose import add_teacher, get_detector_config, get_detector_key, has_teacher
from align_det.config.loading import SECTIONS, SHIPPED_CONFIGS
from align_det.data.image_io import validate_white_level
from align_det.errors import UserError, get_first_line, suggest_name

_PATH_LIST_KEYS = ("dataloader.source", "dataloader.unlabeled")  # a path, or a list of paths
_FLAGS = {"train.epochs": " (--epochs)", "train.minutes": " (--minutes)"}
_POSITIVE_INTEGER_KEYS = (
    *("dataloader.train.total_batch_size", "dataloader.image_size"),
    *("train.max_iter", "train.log_period", "model.num_classes"),
)
_OPTIONAL_INTEGER_KEYS = (
    *("train.eval_period", "train.checkpointer.period"),
    *("train.checkpointer.max_to_keep", "train.micro_batch_size"),
)


class _UnknownKeyError(UserError):
    pass


def apply_overrides(cfg: DictConfig, overrides: Sequence[str]) -> set[str]:
    """Apply KEY=VALUE strings in order, and return their keys. A derivable value never replaces an explicit one."""
    keys = set()
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise UserError(f"{override}: an override has the form KEY=VALUE, as in train.max_iter=1000.")
        key = _redirect_detector_key(cfg, key.replace("[", ".").replace("]", ""))
        parent, name = _locate_key(cfg, key)
        if is_derivable_marker(text) and is_explicit(cfg, key):
            continue
        current = parent[name] if isinstance(name, int) else parent.get(name)
        value = _parse_value(text, current, key)
        if isinstance(value, dict) and isinstance(current, DictConfig) and "_target_" not in value:
            current.merge_with(value)
        else:
            parent[name] = value
        if name == "_target_" and (parameters := _get_parameter_names(parent)) is not None:
            for stale_argument in set(parent) - {*parameters, "_target_"}:  # only the previous target accepts it
                del parent[stale_argument]
        keys.add(key)
    return keys


def apply_overrides_with_teacher(cfg: DictConfig, overrides: Sequence[str]) -> set[str]:
    """Apply `overrides`, and add a teacher if they leave `train.teacher` or `dataloader.unlabeled` set.

    Overrides of the teacher's own keys are deferred until it exists.
    """
    if has_teacher(cfg.model):
        had_teacher, keys = cfg.train.get("teacher"), apply_overrides(cfg, overrides)
        if bool(cfg.train.get("teacher")) != bool(had_teacher):
            raise UserError("This config already has a teacher. Use --teacher with a supervised config.")
        return keys
    keys, deferred = set(), []
    for override in overrides:
        try:
            keys |= apply_overrides(cfg, [override])
        except _UnknownKeyError:
            deferred.append(override)
    if cfg.dataloader.unlabeled or cfg.train.get("teacher"):
        add_teacher(cfg.model, cfg.dataloader, cfg.train)
    return keys | apply_overrides(cfg, deferred)


def check_config(cfg: DictConfig) -> None:
    """Raise a `UserError` for an unknown key or constructor argument, or an interpolation that does not resolve."""
    try:
        for section in SECTIONS:
            OmegaConf.to_container(cfg[section], resolve=True)
    except InterpolationResolutionError as error:
        raise UserError(f"{error.full_key}: invalid interpolation ({get_first_line(error)}). Set a value.") from None
    _check_arguments(cfg, "")
    for section, file in [("train", "common/train.py"), ("dataloader", "common/data.py")]:
        _check_keys(cfg[section], LazyConfig.load(str(SHIPPED_CONFIGS / file), section), f"{section}.")


def _redirect_detector_key(cfg: DictConfig, key: str) -> str:
    """Return the full key for `key`, so that a detector's overrides are the same with and without a teacher."""
    section, _, subkey = key.partition(".")
    if section != "model" or not has_teacher(cfg.get("model", {})):
        return key
    name, detector = subkey.partition(".")[0], get_detector_config(cfg.model)
    is_shared = name in ("_target_", "num_classes")  # the detector takes its class count from the teacher
    is_detector_key = name in detector or name in (_get_parameter_names(detector) or [])
    return get_detector_key(cfg, subkey) if is_detector_key and not is_shared else key


def _locate_key(cfg: DictConfig, key: str) -> tuple[Any, str | int]:
    """Return the node that holds `key`, and the name or index in it. The last name may be a default argument."""
    parent: Any = cfg
    names = key.split(".")
    for depth, name in enumerate(names):
        prefix = "".join(f"{ancestor}." for ancestor in names[:depth])
        if not OmegaConf.is_config(parent):
            raise UserError(f"{key}: {prefix[:-1]} is {parent!r}, which has no nested keys.")
        is_last = depth == len(names) - 1
        if isinstance(parent, ListConfig):
            valid_names = [str(index) for index in range(len(parent))]
        else:
            valid_names = [*parent, *(_get_parameter_names(parent) or [] if is_last else [])]
        if name not in valid_names:
            raise _UnknownKeyError(f"{key}: unknown config key. {_suggest_key(cfg, key, name, valid_names, prefix)}")
        subscript = int(name) if isinstance(parent, ListConfig) else name
        parent = parent if is_last else parent[subscript]
    return parent, subscript


def _suggest_key(cfg: DictConfig, key: str, unknown_name: str, valid_names: list[str], prefix: str) -> str:
    """Suggest the same name in another section, such as optimizer.lr for train.lr, or else a similar name."""
    name = key.rpartition(".")[2]
    sections = [section for section, node in cfg.items() if isinstance(node, DictConfig) and name in node]
    if len(sections) == 1:
        return f"Did you mean {sections[0]!s}.{name}?"
    return suggest_name(unknown_name, [name for name in valid_names if name != "_target_"], prefix)


def _parse_value(text: str, current: Any, key: str) -> Any:
    if text in ("None", "null"):
        return None
    takes_paths = key in _PATH_LIST_KEYS
    is_list_of_paths = takes_paths and text.startswith("[") and text.endswith("]")
    if (takes_paths or isinstance(current, str)) and not (is_list_of_paths or text.startswith(("'", '"'))):
        return text  # a directory name may look like a number, such as 2024 or 1e3
    try:
        value = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))["value"]  # type: ignore[index, call-overload]
    except (OmegaConfBaseException, yaml.YAMLError):
        raise UserError(f"{key}: cannot parse the value {text!r}. Quote it, or write a list as [1,2].") from None
    if takes_paths:
        return value
    for types, expected in [(bool, "True or False"), (int | float, "a number"), (ListConfig | list, "a list")]:
        if isinstance(current, types):
            if not isinstance(value, types) and "${" not in text:
                raise UserError(f"{key}: expected {expected}, got {text!r}.")
            break
    return value


def _get_parameter_names(node: DictConfig) -> list[str] | None:
    """Return the parameter names of a LazyCall's target, or None if `node` is no LazyCall or accepts any keyword."""
    target = node.get("_target_")
    if isinstance(target, str):
        try:
            target = locate(target)
        except ImportError:
            if target.startswith(("builtins.", "config_file.", "detectron2._cfg_loader")):
                raise UserError(
                    f"{target.rpartition('.')[2]} is defined in a config file, so it cannot be imported. Pass that "
                    "file as the config and do not make the target a dataclass, or move the target to a module."
                ) from None
            raise UserError(f"{target}: no such class or function. Check its spelling and its package.") from None
    if not callable(target):
        return None
    names = []
    # A class that takes **kwargs forwards them to its base class.
    for function in [cls.__init__ for cls in target.__mro__[:-1]] if isinstance(target, type) else [target]:  # type: ignore[misc]
        parameters = inspect.signature(function).parameters.values()
        names += [p.name for p in parameters if p.name != "self" and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            return names
    return None


def _check_arguments(node: Any, prefix: str) -> None:
    if isinstance(node, DictConfig) and (parameters := _get_parameter_names(node)) is not None:
        _reject_unknown_keys(node, [*parameters, "_target_"], prefix)
    for key, child in _get_child_nodes(node):
        _check_arguments(child, f"{prefix}{key}.")


def _check_keys(node: Any, defaults: Any, prefix: str) -> None:
    if isinstance(defaults, DictConfig) and "_target_" not in defaults:
        _reject_unknown_keys(node, list(map(str, defaults)), prefix)
        for key, child in _get_child_nodes(node):
            _check_keys(child, defaults[key], f"{prefix}{key}.")


def _reject_unknown_keys(node: DictConfig, valid_keys: list[str], prefix: str) -> None:
    for key in map(str, node):
        if key not in valid_keys:
            raise UserError(f"{prefix}{key}: unknown config key. {suggest_name(key, valid_keys, prefix)}")


def _get_child_nodes(node: DictConfig | ListConfig) -> list[tuple[Any, Any]]:
    """Return the (key, container) pairs in `node`, without resolving interpolations."""
    items = enumerate(node) if isinstance(node, ListConfig) else node.items_ex(resolve=False)
    return [(key, value) for key, value in items if OmegaConf.is_config(value)]


@dataclass
class Settings:
    """A validated config, before `resolve_config` derives its remaining values."""

    cfg: DictConfig
    overridden: set[str]  # the keys on the command line

    def __post_init__(self) -> None:
        replace_placeholders(self.cfg)
        for key in _POSITIVE_INTEGER_KEYS:
            if not (isinstance(value := self[key], int) and value > 0):
                raise UserError(f"{key} must be an integer of at least 1, got {value!r}.")
        for key in _OPTIONAL_INTEGER_KEYS:
            if not ((value := self[key]) is None or (isinstance(value, int) and value >= 0)):
                raise UserError(f"{key} must be a non-negative integer or None, got {value!r}.")
        validate_white_level(self.cfg.dataloader.get("white_level", "auto"))
        self._resolve_duration_conflict()

    def _resolve_duration_conflict(self) -> None:
        """Keep one of `train.{epochs,minutes,max_iter}`. The command line takes precedence over the config file."""
        keys = [key for key in ("train.epochs", "train.minutes") if self[key] is not None]
        for key in keys:
            if not (isinstance(value := self[key], int | float) and 0 < value < math.inf):
                raise UserError(f"{key} must be a number above 0, got {value!r}.")
        if self.is_explicit("train.max_iter"):
            keys.append("train.max_iter")
        active_keys = [key for key in keys if key in self.overridden] or keys
        if len(active_keys) > 1:
            first, second = (key + _FLAGS.get(key, "") for key in active_keys[:2])
            raise UserError(f"Both {first} and {second} set the training duration. Set only one of them.")
        for key in set(keys) - set(active_keys):
            OmegaConf.update(self.cfg, key, derivable(self[key]) if key == "train.max_iter" else None)

    def __getitem__(self, key: str) -> Any:
        return OmegaConf.select(self.cfg, key)

    def is_explicit(self, key: str) -> bool:
        return is_explicit(self.cfg, key)
