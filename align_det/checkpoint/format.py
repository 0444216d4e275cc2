"""The checkpoint format: only tensors and primitive values, so that a file loads with `weights_only=True`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from omegaconf import DictConfig
from torch import Tensor

from align_det.config import to_primitive_config
from align_det.config.compose import get_detector_config, strip_teacher_prefix
from align_det.config.migration import FORMAT_VERSION, VERSION_KEY, check_format_version, migrate_config
from align_det.errors import UserError
from align_det.utils.file_io import atomic_write

_STORED_FIELDS = (
    *("model", "config", "classes", "category_ids", "iteration"),
    *("metrics", "validation_id", "training", "sizes"),
)
_FORMAT_2_DATA_ID_KEYS = {
    "the training images or their labels": "train",
    "the validation images or their labels": "val",
    "the unlabelled images": "unlabeled",
}
POSTPROCESSING_PREFIXES = (
    *("model.predict_with", "model.postprocessor.", "model.roi_heads.box_predictor.test_"),
    *("model.max_detections_per_image", "model.test_"),  # of Detectron2's RetinaNet
)


@dataclass
class Checkpoint:
    """Weights under align_det's keys, with their metadata. Other projects' files have no config or training state."""

    model: dict[str, Tensor]  # the inference weights: the EMA weights, if EMA is enabled
    config: dict[str, Any] | None = None  # describes the model and its preprocessing
    classes: list[str] | None = None
    category_ids: dict[str, Any] = field(default_factory=dict)  # by class name, if the dataset has its own
    iteration: int = 0  # the number of completed iterations
    metrics: dict[str, float] = field(default_factory=dict)
    validation_id: str = ""  # a hash of the data and the settings that the metrics come from
    training: dict[str, Any] | None = None  # the additional state for resuming
    sizes: dict[str, float] | None = None  # statistics of the object and image sizes in the training set

    origin: str = ""  # the path or URL, for messages
    original_weights: dict[str, Tensor] = field(default_factory=dict)  # before key mapping
    required_attributes: dict[str, Any] = field(default_factory=dict)  # model attributes that no shape implies

    def save(self, file: Path) -> None:
        with atomic_write(file) as stream:
            torch.save({VERSION_KEY: FORMAT_VERSION} | {name: getattr(self, name) for name in _STORED_FIELDS}, stream)

    @classmethod
    def from_dict(cls, content: dict[str, Any], origin: str) -> Self:
        """Build a checkpoint from the result of `torch.load` on the file `origin`, migrated to the current format."""
        version = content[VERSION_KEY]
        check_format_version(version, origin)
        stored = {name: content[name] for name in _STORED_FIELDS if name in content}
        try:
            stored["config"] = migrate_config(stored["config"], version)
            attributes = {"input_format": get_detector_config(stored["config"]["model"])["input_format"]}
        except (AttributeError, IndexError, KeyError, TypeError):
            raise UserError(f"{origin}: has no valid model config, which an align_det checkpoint requires.") from None
        if version < 3 and (training := stored.get("training")):
            data_ids = training.get("data_ids", {})  # format 1 has none
            renamed = {new: data_ids[old] for old, new in _FORMAT_2_DATA_ID_KEYS.items() if old in data_ids}
            stored["training"] = training | {"data_ids": renamed}
        return cls(**stored, origin=origin, required_attributes=attributes)


@dataclass(frozen=True)
class ConfigChange:
    key: str
    description: str

    def has_prefix(self, prefixes: tuple[str, ...]) -> bool:
        return strip_teacher_prefix(self.key).startswith(prefixes)


def diff_configs(old_cfg: DictConfig, new_cfg: DictConfig) -> list[ConfigChange]:
    """Return the leaves whose resolved values differ, sorted by key."""
    old, new = (dict(_flatten_config(to_primitive_config(cfg, resolve=True))) for cfg in (old_cfg, new_cfg))
    return [
        ConfigChange(key, f"{key} was {old.get(key, 'unset')} and is now {new.get(key, 'unset')}")
        for key in sorted(old.keys() | new.keys())
        if old.get(key, ...) != new.get(key, ...)
    ]


def check_same_model(checkpoint: Checkpoint, cfg: DictConfig, training_only: Sequence[str]) -> None:
    """Raise a `UserError` if the detector in `cfg` is not the checkpoint's, post-processing and `training_only` aside.

    A shape check is not enough: settings such as the box coder change the meaning of the weights but not their shapes.
    """
    if not checkpoint.config:
        return
    detectors = (
        to_primitive_config(get_detector_config(x.model), resolve=True) for x in (DictConfig(checkpoint.config), cfg)
    )
    changes = diff_configs(*(DictConfig({"model": detector}) for detector in detectors))
    ignored_prefixes = (*POSTPROCESSING_PREFIXES, *(f"model.{path}" for path in training_only))
    descriptions = [change.description for change in changes if not change.has_prefix(ignored_prefixes)]
    if descriptions:
        raise UserError(
            f"{checkpoint.origin}: was trained with a different model config: {'; '.join(descriptions[:3])}. "
            "Pass its run's config.yaml as --config-file."
        )


def _flatten_config(node: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in node.items():
        if isinstance(value, dict):
            yield from _flatten_config(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
