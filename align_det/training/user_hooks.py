"""User hooks and writers, from `train.hooks`, `train.writers` and the Python API."""

import io
import logging
import pickle
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from detectron2.config import instantiate
from detectron2.engine import HookBase
from detectron2.utils import comm
from detectron2.utils.events import EventWriter
from omegaconf import DictConfig, ListConfig

from align_det.data import Split
from align_det.errors import UserError
from align_det.modeling import DetectionModel

logger = logging.getLogger(__name__)


def extract_hook_entries(train_cfg: DictConfig, name: str) -> list[Any]:
    """Return the entries of `train.<name>`, and remove all but the LazyCalls, which alone can be serialized."""
    entries = train_cfg.get(name, [])
    if not isinstance(entries, ListConfig | list):
        raise UserError(f"train.{name} is {entries!r}. Give a list.")
    all_entries = list(entries)
    for index in reversed(range(len(all_entries))):
        if not isinstance(all_entries[index], DictConfig):
            del entries[index]
    return all_entries


class UserHookManager(HookBase):
    """Run user hooks on every rank, and writers on rank 0. A writer that is also a hook is called as both."""

    def __init__(self, train_cfg: DictConfig, hooks: Sequence[Any], writers: Sequence[Any]) -> None:
        self._unbuilt_hooks = [*extract_hook_entries(train_cfg, "hooks"), *_check_list(hooks, "hooks")]
        self._unbuilt_writers = [*extract_hook_entries(train_cfg, "writers"), *_check_list(writers, "writers")]
        self.is_empty = not (self._unbuilt_hooks or self._unbuilt_writers)
        self.hooks: list[Any] = []
        self.writers: list[EventWriter] = []
        self.resumed_states: dict[str, Any] = {}  # from a checkpoint; loaded in `before_train`
        self._started_hooks: list[Any] = []
        self._saved_states: dict[str, bytes] = {}

    def build_hooks(self) -> None:
        """Instantiate the hooks. The config must be resolved, since their arguments may interpolate derived keys."""
        self.hooks = [_build_entry(entry, HookBase, "hooks") for entry in self._unbuilt_hooks]

    def can_replay(self) -> bool:
        """Return whether all hooks allow replay, which skips the model's Python code that a hook may rely on."""
        unsupported = [type(hook).__name__ for hook in self.hooks if not getattr(hook, "allows_replay", False)]
        if unsupported:
            logger.info("CUDA graph replay is disabled, since %s does not set allows_replay = True.", unsupported[0])
        return not unsupported

    def before_train(self) -> None:
        """Build the writers, now that the run directory exists, then restore the hooks' states and start them."""
        for entry in self._unbuilt_writers if comm.is_main_process() else []:
            writer = _build_entry(entry, EventWriter, "writers")
            self.writers.append(writer)
            if isinstance(writer, HookBase) and writer not in self.hooks:
                self.hooks.append(writer)
        hooks_by_key, states = self._index_by_state_key(), self.resumed_states
        for key, hook in hooks_by_key.items():
            hook.trainer = self.trainer
            if key in states and hasattr(hook, "load_state_dict"):
                hook.load_state_dict(states[key])
        if comm.is_main_process() and (unused_keys := sorted(states.keys() - hooks_by_key.keys())):
            logger.warning(
                "The checkpoint's hook state %s matches no hook. Pass the hook again, or if its class was renamed, "
                "set its state_key to the stored key.",
                unused_keys,
            )
        for hook in self.hooks:
            hook.before_train()
            self._started_hooks.append(hook)

    def after_evaluation(self, metrics: dict[str, float]) -> None:
        for hook in self.hooks:
            if hasattr(hook, "after_evaluation"):
                hook.after_evaluation(dict(metrics))

    def before_step(self) -> None:
        for hook in self.hooks:
            hook.before_step()

    def after_step(self) -> None:
        for hook in self.hooks:
            hook.after_step()

    def after_train(self) -> None:
        """Finish every started hook and close every writer, even if one of them raises."""
        with ExitStack() as stack:
            for writer in self.writers:
                stack.callback(writer.close)
            for hook in reversed(self._started_hooks):
                stack.callback(setattr, hook, "trainer", None)  # keeps the hook picklable for another run
                stack.callback(hook.after_train)

    def compute_validation_metrics(self, model: DetectionModel, split: Split) -> dict[str, float]:
        metric_hooks = [hook for hook in self.hooks if hasattr(hook, "validation_metrics")]
        return {name: float(x) for hook in metric_hooks for name, x in hook.validation_metrics(model, split).items()}

    def state_dict(self) -> dict[str, Any]:
        """Return the hooks' states, omitting any that `torch.load(weights_only=True)` would reject."""
        self._saved_states, states = self._serialize_states(), {}
        for name, content in self._saved_states.items():
            try:
                states[name] = torch.load(io.BytesIO(content), "cpu", weights_only=True)
            except (pickle.UnpicklingError, EOFError):
                logger.warning(
                    "The state of %s is not saved: its state_dict may contain only tensors and primitives.", name
                )
        return states

    def has_state_changed(self) -> bool:
        """Return whether a hook's state has changed since `state_dict`. Every rank must call it."""
        return not self.is_empty and any(comm.all_gather(self._serialize_states() != self._saved_states))

    def _serialize_states(self) -> dict[str, bytes]:
        states = {name: hook.state_dict() for name, hook in self._index_by_state_key().items()}
        return {name: _serialize_state(state) for name, state in states.items() if state}

    def _index_by_state_key(self) -> dict[str, Any]:
        """Map state keys to hooks. Hooks with the same key get "KEY", "KEY 2" and so on, in order."""
        hooks_by_key, counts = {}, Counter[str]()
        for hook in self.hooks:
            key = _get_state_key(hook)
            counts[key] += 1
            hooks_by_key[key if counts[key] == 1 else f"{key} {counts[key]}"] = hook
        return hooks_by_key


def _get_state_key(hook: HookBase) -> str:
    """Return the key of the hook's state in a checkpoint: the `state_key` that its class declares, or the class name.

    The key is not inherited, since a subclass may store a different state than its base class.
    """
    key = vars(type(hook)).get("state_key", type(hook).__name__)
    if not isinstance(key, str):
        raise UserError(f"{type(hook).__name__}.state_key is {key!r}. Set it to a string, as a class attribute.")
    return key


def _serialize_state(state: Any) -> bytes:
    """Return the pickled `state`, or empty bytes if it cannot be pickled."""
    try:
        torch.save(state, stream := io.BytesIO())
    except (pickle.PicklingError, AttributeError, TypeError):
        return b""
    return stream.getvalue()


def _check_list(entries: Any, name: str) -> Sequence[Any]:
    if not isinstance(entries, list | tuple | ListConfig):
        raise UserError(f"{name} takes a list, not a {type(entries).__name__}.")
    return list(entries)


def _build_entry(entry: Any, base_class: type, name: str) -> Any:
    instance = instantiate(entry) if isinstance(entry, DictConfig) else entry
    if not isinstance(instance, base_class):
        raise UserError(
            f"{name} holds {instance!r}. Give an instance of Detectron2's {base_class.__name__}, or a LazyCall of one."
        )
    return instance
