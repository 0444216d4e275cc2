"""A training or evaluation job that runs on every rank, and the options that translate to config overrides."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from os import PathLike, fsdecode
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig, ListConfig

from align_det.checkpoint import RunDirectory, read_checkpoint
from align_det.config import Settings, apply_overrides, apply_overrides_with_teacher, check_config, load_config
from align_det.config.compose import inherit_architecture
from align_det.config.loading import SECTIONS, choose_default_recipe
from align_det.data.datasets.discovery import normalize_sources
from align_det.engine.launch import OUT_OF_MEMORY_HINT, LaunchConfig, launch
from align_det.errors import UserError
from align_det.training.train import train
from align_det.training.user_hooks import UserHookManager
from align_det.training.validator import run_eval_only
from align_det.utils.env import isolate_global_state
from align_det.utils.logger import configure_logging
from align_det.utils.text import quote_override

logger = logging.getLogger(__name__)

DEFAULT_CONFIG = "finetune/best"
_GENERIC_RECIPE = "finetune/tiny"
_RECIPE_SELECTION_KEYS = ("output_dir", "device", "init_checkpoint", "trust_checkpoint")  # under `train`
_UNNAMED_CONFIG = "run"  # the default directory name for a config that is passed as an object

Paths = str | PathLike | Sequence[str | PathLike]  # one or several

_OPTION_KEYS = {
    "epochs": "train.epochs",
    "minutes": "train.minutes",
    "batch_size": "dataloader.train.total_batch_size",
    "image_size": "dataloader.image_size",
    "precision": "train.amp.precision",
    "device": "train.device",
}


@dataclass(frozen=True)
class Job:
    config: str | DictConfig | None  # None: the default recipe, with the architecture of any run that it starts from
    overrides: Sequence[str] = ()
    resume: bool = False
    eval_only: bool = False
    hooks: Sequence[Any] = ()  # in addition to `train.hooks`
    writers: Sequence[Any] = ()

    def run(self, launch_config: LaunchConfig = LaunchConfig()) -> Path:
        """Launch the job on every rank, and return the output directory."""
        with isolate_global_state():
            train_cfg = self.load_settings().cfg.train
            launch(self.run_rank, train_cfg.device, launch_config)
        return Path(train_cfg.output_dir)

    def with_overrides(self, *overrides: str) -> "Job":
        return replace(self, overrides=[*self.overrides, *overrides])

    def load_settings(self) -> Settings:
        """Load the config and apply the overrides. Each rank does so, since a config file's classes do not pickle."""
        if isinstance(self.config, DictConfig):
            cfg, file = _copy_config(self.config), Path(_UNNAMED_CONFIG)
        else:
            is_default = self.config in (None, DEFAULT_CONFIG, f"configs/{DEFAULT_CONFIG}.py")
            cfg = self._load_default_config() if is_default else load_config(str(self.config))
            file = Path(self.config or DEFAULT_CONFIG)
        if file.name == "config.yaml" and RunDirectory(file.parent).has_results():
            cfg.train.output_dir = _escape_interpolation(str(file.parent))  # the run directory may have been moved
        overridden = apply_overrides_with_teacher(cfg, self.overrides)
        check_config(cfg)
        cfg.train.output_dir = _escape_interpolation(str(_get_output_directory(cfg, file)))
        _make_paths_absolute(cfg.dataloader)
        return Settings(cfg, overridden)

    def run_rank(self, device: torch.device) -> None:
        with isolate_global_state(), configure_logging() as log, _translate_out_of_memory():
            settings = self.load_settings()
            if self.eval_only:
                run_eval_only(settings, device)
            else:
                user_hooks = UserHookManager(settings.cfg.train, self.hooks, self.writers)
                train(settings, device, log, user_hooks, resume=self.resume)

    def _load_default_config(self) -> DictConfig:
        default_cfg = load_config(DEFAULT_CONFIG)
        prefixes = tuple(f"train.{name}=" for name in _RECIPE_SELECTION_KEYS)
        keys = apply_overrides(default_cfg, [text for text in self.overrides if text.startswith((*prefixes, "train="))])
        source, trust = default_cfg.train.init_checkpoint, default_cfg.train.trust_checkpoint
        has_source = bool(keys & {"train", "train.init_checkpoint"} and source)
        run = RunDirectory(_get_output_directory(default_cfg, Path(DEFAULT_CONFIG)))
        if (self.resume or (self.eval_only and not has_source)) and run.has_run_config() and run.has_checkpoints():
            # The default differs between machines and between releases, and the initial weights may be gone.
            cfg = load_config(str(run.config_file))
            cfg.train.update(output_dir=_escape_interpolation(str(run.path)), device=default_cfg.train.device)
            return cfg

        may_store_config = self.config is None and has_source and not source.startswith("timm://")
        if may_store_config and (stored := read_checkpoint(source, trust=trust).config):
            cfg = load_config(_GENERIC_RECIPE)
            inherit_architecture(cfg, stored, source, trust=trust)
            logger.info("Using the architecture of %s with the recipe %s.", source, _GENERIC_RECIPE)
            return cfg
        return load_config(choose_default_recipe(default_cfg.train.device))


@dataclass(frozen=True)
class TrainOptions:
    """The command-line flags and Python keywords that are shorthands for config overrides."""

    data: Paths | None = None
    background: Paths | None = None
    unlabeled: Paths | None = None
    epochs: float | None = None
    batch_size: int | None = None
    image_size: int | None = None
    precision: str | None = None
    device: str | None = None
    output_dir: str | PathLike | None = None
    minutes: float | None = None
    teacher: str | PathLike | None = None

    def to_overrides(self, overrides: Sequence[str]) -> list[str]:
        """Return these options as config overrides, followed by `overrides`, which take precedence."""
        items = [
            f"{key}={getattr(self, name)}" for name, key in _OPTION_KEYS.items() if getattr(self, name) is not None
        ]
        if self.precision is not None:
            items.append(f"train.amp.enabled={self.precision != 'fp32'}")
        for name in ("output_dir", "teacher"):
            for path in to_path_list(getattr(self, name), name)[:1]:
                items.append(f"train.{name}={quote_override(path)}")
        if self.data is not None:
            items.append(f"dataloader.source={_format_path_list(self.data, 'data')}")
            items.append("dataloader.train.keep_background=${derivable:true}")
        if self.background:
            items.append(f"dataloader.background={_format_path_list(self.background, 'background')}")
        if self.unlabeled is not None:
            items.append(f"dataloader.unlabeled={_format_path_list(self.unlabeled, 'unlabeled')}")
            items.append("dataloader.labeled_percent=${derivable:100}")
        return [*items, *([overrides] if isinstance(overrides, str) else map(str, overrides))]


def to_path_list(value: Paths | None, keyword: str) -> list[str]:
    """Validate the argument `keyword`. An empty path is rejected, since it would mean the working directory."""
    if value is None:
        return []
    paths = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not paths or not all(isinstance(path, str | PathLike) and path != "" for path in paths):
        raise UserError(f"{keyword} is {value!r}. Give a path, or a list of paths.")
    return [fsdecode(path) for path in paths]


def expand_user_path(path: str | PathLike) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises for an unknown user)


def _copy_config(cfg: DictConfig) -> DictConfig:
    if missing := [section for section in SECTIONS if section not in cfg]:
        raise UserError(f"The config has no {', '.join(missing)}. Start from a complete config, as get_config returns.")
    return cfg.copy()


def _get_output_directory(cfg: DictConfig, config_file: Path) -> Path:
    return Path(cfg.train.output_dir or f"output/{config_file.stem}").expanduser()


def _make_paths_absolute(dataloader: DictConfig) -> None:
    """Make the dataset paths absolute, so that the saved config works from any working directory."""
    for key in ("source", "unlabeled"):
        if sources := [_to_absolute_path(source) for source in normalize_sources(dataloader[key] or None)]:
            dataloader[key] = sources if len(sources) > 1 else sources[0]
    sources = normalize_sources(dataloader.source)
    if sources and isinstance(directories := dataloader.get("background"), ListConfig):
        dataloader.background = [_to_absolute_path(str(directory), unless_in=sources) for directory in directories]


def _to_absolute_path(name: str, unless_in: Sequence[str] = ()) -> str:
    """Make `name` absolute if it exists relative to the working directory and to none of the datasets `unless_in`."""
    path = Path(name).expanduser()
    is_local = path.exists() and not any(Path(source, name).exists() for source in unless_in)
    return _escape_interpolation(str(path.absolute()) if is_local else name)


def _escape_interpolation(text: str) -> str:
    return text.replace("${", r"\${")


@contextmanager
def _translate_out_of_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not (isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)):
            raise
        raise UserError(f"Out of memory. {OUT_OF_MEMORY_HINT}") from None


def _format_path_list(paths: Paths, keyword: str) -> str:
    return f"[{', '.join(map(quote_override, to_path_list(paths, keyword)))}]"
