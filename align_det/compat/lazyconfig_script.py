"""Support for running align_det configs with Detectron2's tools/lazyconfig_train_net.py.

That script needs a value for settings that align_det derives, so configs hold placeholders that resolve to one until
`replace_placeholders` runs. It accepts no hooks from a config, so they run from a forward pre-hook. Its checkpointer
reads "timm://MODEL" through a path handler.
"""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import EllipsisType, SimpleNamespace
from typing import Any

import torch
from detectron2.engine import HookBase
from detectron2.utils.events import get_event_storage
from detectron2.utils.file_io import PathHandler, PathManager
from iopath.common.file_io import get_cache_dir
from omegaconf import DictConfig, OmegaConf
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from align_det.engine.ema import build_teacher_hooks
from align_det.engine.hooks import PhaseHook
from align_det.ops.phases import find_phase_switches
from align_det.utils.file_io import atomic_write

_DEFAULT_PERIOD = 5000  # iterations, as in Detectron2's configs
_SCRIPT_VALUES: dict[str, Callable[[DictConfig], Any]] = {
    "train.output_dir": lambda cfg: "output",
    "train.device": lambda cfg: "cuda" if torch.cuda.is_available() else "cpu",
    "train.amp.enabled": lambda cfg: False,  # the script's AMP is fp16 and requires a GPU
    "train.eval_period": lambda cfg: _DEFAULT_PERIOD,
    "train.checkpointer.period": lambda cfg: _DEFAULT_PERIOD,
    "optimizer.fused": lambda cfg: False,  # fused SGD's momentum is uninitialized if fp16 skips the first step
    "optimizer.params.run": lambda cfg: {name: cfg.train[name] for name in ("max_iter", "max_gradient_norm")},
}
_PLACEHOLDER = re.compile(r"\$\{script:[\w.]+(?:,(?P<default>.*))?\}")

MAX_GRADIENT_NORM = "align_det_max_gradient_norm"  # a key in the optimizer's parameter groups
_TIMM_SCHEME = "timm://"


OmegaConf.register_new_resolver("script", lambda key, *default, _root_: _SCRIPT_VALUES[key](_root_), replace=True)


def make_placeholder(key: str, default: str | bool | EllipsisType | None = ...) -> Any:
    """Return a value for the setting `key` that Detectron2's script reads differently from our trainer.

    Args:
        key: one of the settings for which that script needs its own value.
        default: the value for our trainer. If omitted, the setting exists only under that script.
    """
    return f"${{script:{key}}}" if default is ... else f"${{script:{key},{json.dumps(default)}}}"


def replace_placeholders(cfg: DictConfig) -> None:
    """Replace the placeholders that no config or override has overwritten with their defaults, in place."""
    for key in _SCRIPT_VALUES:
        path, _, name = key.rpartition(".")
        parent = OmegaConf.select(cfg, path)
        raw_value = dict(parent.items_ex(resolve=False)).get(name) if isinstance(parent, DictConfig) else None
        placeholder = _PLACEHOLDER.fullmatch(raw_value) if isinstance(raw_value, str) else None
        if placeholder and placeholder["default"]:
            parent[name] = json.loads(placeholder["default"])
        elif placeholder:
            del parent[name]


def attach_to_detectron2_script(model: nn.Module, groups: list[dict[str, Any]], run: Mapping[str, Any]) -> None:
    """Enable phase switches, teacher updates and gradient clipping under Detectron2's own training script.

    That script passes the model to a config only as `optimizer.params.model`, so `build_parameter_groups` calls this.

    Args:
        model: receives a forward pre-hook that runs its trainer hooks.
        groups: the optimizer's parameter groups. The first receives the clipping threshold.
        run: holds `max_iter` and `max_gradient_norm`.
    """
    ForwardHookRunner(model, run["max_iter"])
    groups[0][MAX_GRADIENT_NORM] = run["max_gradient_norm"]
    register_gradient_clipping()


class ForwardHookRunner:
    """Runs the model's unregistered trainer hooks before its forward pass, once per EventStorage iteration."""

    def __init__(self, model: nn.Module, max_iter: int) -> None:
        self.trainer: Any = SimpleNamespace(iter=None, max_iter=max_iter)
        self.hooks: list[HookBase] | None = None
        model.register_forward_pre_hook(self)

    def __call__(self, model: nn.Module, inputs: Any) -> None:
        iteration = None
        with suppress(AssertionError):  # outside a Detectron2 trainer, there is no storage
            iteration = get_event_storage().iter
        if not model.training or iteration in (None, self.trainer.iter):
            return
        self.trainer.iter = iteration
        if self.hooks is None:
            self.hooks = self._build_missing_hooks(model)
        for hook in self.hooks:
            hook.trainer = self.trainer
            hook.before_step()

    @staticmethod
    def _build_missing_hooks(model: nn.Module) -> list[HookBase]:
        hooks: list[HookBase] = []
        if not any(switch.is_initialized for switch in find_phase_switches(model)):
            hooks.append(PhaseHook(model))
        return hooks + build_teacher_hooks(model)


@cache
def register_gradient_clipping() -> None:
    """Register, once per process, a hook that clips the gradients of optimizers that set MAX_GRADIENT_NORM."""

    def clip_gradients(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if max_norm := optimizer.param_groups[0].get(MAX_GRADIENT_NORM):
            nn.utils.clip_grad_norm_([x for group in optimizer.param_groups for x in group["params"]], max_norm)

    register_optimizer_step_pre_hook(clip_gradients)


class _TimmHandler(PathHandler):
    def _get_supported_prefixes(self) -> list[str]:
        return [_TIMM_SCHEME]

    def _get_local_path(self, path: str, **kwargs: Any) -> str:
        from align_det.checkpoint.key_mapping import TIMM_PREFIX
        from align_det.checkpoint.readers import read_checkpoint  # that package imports the config loader

        checkpoint = read_checkpoint(path)
        weights = checkpoint.model
        if weights is checkpoint.original_weights:  # no key mapping applies, so the backbone wraps timm's model
            weights = {TIMM_PREFIX + key: tensor for key, tensor in weights.items()}
        file = Path(get_cache_dir(), "align_det", f"{path.removeprefix(_TIMM_SCHEME)}.pth")
        file.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(file) as stream:
            torch.save({"model": weights}, stream)
        return str(file)


PathManager.register_handler(_TimmHandler())
