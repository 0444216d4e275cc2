"""Load, serialize and instantiate configs."""

import builtins
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import yaml
from detectron2.config import LazyConfig, instantiate
from detectron2.utils.file_io import PathManager
from detectron2.utils.registry import _convert_target_to_string
from omegaconf import DictConfig, ListConfig, OmegaConf

from align_det.compat.lazyconfig_script import replace_placeholders
from align_det.config.auto_values import Scalar, is_derivable_marker, parse_derivable_marker, restore_derivable_markers
from align_det.config.migration import FORMAT_VERSION, VERSION_KEY, migrate_config_file
from align_det.errors import UserError, suggest_name

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# Inside the package when it is installed from a wheel, and beside it in a checkout.
SHIPPED_CONFIGS = (
    _PACKAGE_DIRECTORY / "configs"
    if (_PACKAGE_DIRECTORY / "configs").is_dir()
    else _PACKAGE_DIRECTORY.parent / "configs"
)
SECTIONS = ("model", "dataloader", "optimizer", "lr_multiplier", "train")

_SIBLING_MODULES: dict[str, Path] = {}  # the modules that configs imported from their own directories

PathManager.set_logging(False)  # iopath's telemetry is broken, and prints a traceback on first use


def list_shipped_configs() -> list[str]:
    names = (file.relative_to(SHIPPED_CONFIGS).with_suffix("").as_posix() for file in SHIPPED_CONFIGS.rglob("*.py"))
    return sorted(name for name in names if not name.startswith("common/"))


def get_config(name: str) -> DictConfig:
    """Return a new copy of a shipped config, such as "ota_fcos_R50_1x" or "finetune/ota_fcos_R18"."""
    stem = name.removeprefix("configs/").removesuffix(".py")
    if stem not in (names := list_shipped_configs()):
        raise UserError(f"{name}: no such file or shipped config. {suggest_name(stem, names)}")
    return _read_config_file(SHIPPED_CONFIGS / f"{stem}.py")


def choose_default_recipe(device: str = "auto") -> str:
    """Return the name of the shipped config that finetune/best stands for on `device`."""
    return "finetune/vit" if device != "cpu" and torch.cuda.is_available() else "finetune/hybrid"


def load_config(file_or_name: str) -> DictConfig:
    """Load a Python config file, a run's config.yaml, or a shipped config by name."""
    file = Path(file_or_name)
    if file.is_file():
        with _allow_sibling_imports(file.resolve().parent):
            cfg = _read_config_file(file)
    else:
        cfg = get_config(file_or_name)
    replace_placeholders(cfg)
    return cfg


def to_primitive_config(cfg: DictConfig | ListConfig, *, resolve: bool = False) -> Any:
    """Convert `cfg` to dictionaries, lists, strings and numbers, which YAML and checkpoints can store.

    Unless `resolve` is set, interpolations stay and the derivable keys are listed in `train.recipe.derivable`.
    """
    derivable_values: dict[str, Scalar] = {}

    def convert(value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {name: convert(item, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [convert(item, f"{key}.{index}") for index, item in enumerate(value)]
        if isinstance(value, Path):
            return str(value)
        if is_derivable_marker(value):
            derivable_values[key] = parse_derivable_marker(value)
            return derivable_values[key]
        if value is None or isinstance(value, str | int | float):
            return value
        if key.endswith("_target_") and hasattr(value, "__qualname__"):
            return _get_target_path(value)
        raise UserError(f"{key} is a {type(value).__name__}, which cannot be serialized. Wrap it in LazyCall.")

    result = convert(OmegaConf.to_container(cfg, resolve=resolve), "")
    if derivable_values and "train" in result and "recipe" in result["train"]:
        result["train"]["recipe"]["derivable"] = derivable_values
    return result


def serialize_config(cfg: DictConfig) -> dict[str, Any]:
    """Return the primitive config with its format version, for a file that `migrate_config_file` reads back."""
    return {VERSION_KEY: FORMAT_VERSION} | to_primitive_config(cfg)


def build_from_config(node: DictConfig, **arguments: Any) -> Any:
    """Instantiate the LazyCall `node`. `arguments` are already built objects, which replace the node's own."""
    return instantiate({key: node[key] for key in map(str, node) if key not in arguments} | arguments)


def read_stored_config(file: Path) -> dict[str, Any]:
    """Read a run's config.yaml as a primitive config, migrated to the current format."""
    try:
        stored: Any = OmegaConf.to_container(OmegaConf.load(file))
    except yaml.YAMLError as error:
        raise UserError(f"{file}: not valid YAML ({' '.join(str(error).split())}).") from None
    return migrate_config_file(stored, str(file)) if isinstance(stored, dict) else {}


@contextmanager
def _allow_sibling_imports(directory: Path) -> Iterator[None]:
    """Make the modules in `directory` importable, and evict those that other configs imported from their own."""
    for name in [name for name, parent in _SIBLING_MODULES.items() if parent != directory]:
        del _SIBLING_MODULES[name]
        sys.modules.pop(name, None)
    original_modules, original_path = set(sys.modules), sys.path
    sys.path = [*original_path, str(directory)]  # last, so that it cannot shadow an installed package
    try:
        yield
    finally:
        sys.path = [entry for entry in sys.path if entry != str(directory) or entry in original_path]
        for name in set(sys.modules) - original_modules:
            top_level = directory / name.partition(".")[0]
            origin = Path(getattr(sys.modules[name], "__file__", None) or "")
            is_sibling = origin == top_level.with_suffix(".py") or top_level in origin.parents
            if is_sibling and top_level != _PACKAGE_DIRECTORY:
                _SIBLING_MODULES[name] = directory


def _get_target_path(target: Any) -> str:
    if target.__module__ is None:  # a function of the config file itself, which Detectron2 runs without a name
        return f"config_file.{target.__qualname__}"
    # A file that the config imports gets a new module name at each load.
    return re.sub(r"^detectron2\._cfg_loader\w*\.", "config_file.", _convert_target_to_string(target))


def _read_config_file(file: Path) -> DictConfig:
    if file.suffix not in (".py", ".yaml", ".yml"):
        raise UserError(f"{file}: a config must be a Python file, or the config.yaml of a run.")
    python_import = builtins.__import__
    try:
        cfg = LazyConfig.load(str(file)) if file.suffix == ".py" else DictConfig(read_stored_config(file))
    except UserError:
        raise
    except Exception as error:  # a config file can raise any exception
        cause = error.__cause__ if isinstance(error.__cause__, SyntaxError) else error
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        location = f"{file}, line {lines[-1]}" if lines else str(file)
        raise UserError(f"{location}: {type(cause).__name__}: {str(cause).partition(chr(10))[0]}") from None
    finally:
        builtins.__import__ = python_import  # LazyConfig does not restore it after an exception
    if missing := [section for section in SECTIONS if section not in cfg]:
        raise UserError(f"{file}: defines no {', '.join(missing)}. A config needs {', '.join(SECTIONS)}.")
    cfg = DictConfig(cfg, flags={"allow_objects": True})
    restore_derivable_markers(cfg)
    return cfg
