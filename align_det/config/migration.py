"""Upgrade a stored config to the current format, one version at a time.

A step names classes and arguments as its own version stored them, so a later rename never changes an earlier step.
"""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from align_det.config.compose import get_detector_config, get_detector_key
from align_det.errors import UserError

FORMAT_VERSION = 3  # of checkpoints, of a run's config.yaml and of a comparison's request.json
VERSION_KEY = "format_version"

# Format 2 to 3. The old dotted path of a module or a class, and its new one. The longest match applies. A class is
# usually stored under its package's path, but an override may have spelled out its module, so list both.
_MOVED_IN_FORMAT_3 = {
    "align_det.engine.optimizer.parameter_groups": "align_det.engine.optimizer.build_parameter_groups",
    "align_det.evaluation.evaluators_for": "align_det.evaluation.build_evaluators",
    "align_det.assignment.phased": "align_det.assignment.base",
    "align_det.losses.normalizer": "align_det.losses.dense",
    "align_det.modeling.dense_detector": "align_det.modeling.meta_arch.dense_detector",
    "align_det.modeling.class_shortcut": "align_det.modeling.meta_arch.dense_detector",
    "align_det.modeling.rank_detr": "align_det.modeling.meta_arch.rank_detr",
    "align_det.modeling.rcnn": "align_det.modeling.meta_arch.rcnn",
    "align_det.modeling.necks.fusion": "align_det.modeling.necks.fpn",
    "align_det.modeling.heads.anchors": "align_det.modeling.heads.base",
    "align_det.modeling.heads.coders": "align_det.modeling.heads.base",
    "align_det.modeling.roi.proposals": "align_det.modeling.roi.supervision",
    "align_det.modeling.transformer.ranking": "align_det.modeling.transformer.decoder",
    "align_det.modeling.transformer.proposals": "align_det.modeling.transformer.queries",
    "align_det.modeling.transformer.denoising": "align_det.modeling.transformer.queries",
    "align_det.data.semi_supervised": "align_det.data.loaders",
    "align_det.data.augmentations": "align_det.data.transforms.augmentations",
    "align_det.data.strong_augmentations": "align_det.data.transforms.strong",
    "align_det.data.canvas": "align_det.data.transforms.mosaic",
    "align_det.data.discovery": "align_det.data.datasets.discovery",
    "align_det.data.unlabeled": "align_det.data.datasets.discovery",
    "align_det.evaluation.coco": "align_det.evaluation.coco_evaluation",
    "align_det.evaluation.results": "align_det.evaluation.coco_evaluation",
    "align_det.evaluation.ranked": "align_det.evaluation.voc_crowdhuman",
    "align_det.evaluation.analysis": "align_det.evaluation.error_analysis",
    "align_det.evaluation.thresholds": "align_det.evaluation.error_analysis",
    "align_det.evaluation.pictures": "align_det.evaluation.error_analysis",
}

# Format 1 to 2.
_MOVED_IN_FORMAT_2 = {
    "align_det.modeling.resnet": "align_det.modeling.backbones.resnet",
    "align_det.modeling.swin": "align_det.modeling.backbones.swin",
    "align_det.modeling.timm_backbone": "align_det.modeling.backbones.timm_backbone",
    "align_det.modeling.channel_mapper": "align_det.modeling.necks.channel_mapper",
    "align_det.modeling.fpn": "align_det.modeling.necks.fpn",
    "align_det.modeling.BestPairs": "align_det.modeling.TopKSelector",
    "align_det.modeling.rank_detr.BestPairs": "align_det.modeling.rank_detr.TopKSelector",
}
_RENAMED_ARGUMENTS_IN_FORMAT_2 = {
    "DeformableEncoder": {"recompute": "activation_checkpointing"},
    "RankDecoder": {"recompute": "activation_checkpointing"},
}
_ADDED_TO_TRAIN: dict[str, Any] = {
    "replay": True,
    "init_detail": "",
    "minutes": None,
    "teacher": "",
    "best_mode": None,
    "ddp": {"broadcast_buffers": False},
    "hooks": [],
    "writers": [],
}
_ADDED_TO_RECIPE = {"dataset_size": None, "device": None, "small_object": 14, "max_image_size": 512}
_ADDED_TO_TEACHER = {"ready_at": 0.0, "soft_labels": False}
_ADDED_TO_DATALOADER = {"background": [], "white_level": "legacy"}
_ADDED_TO_SPLITS = {"background": "${dataloader.background}"}
_LABELED_VIEW = {"_target_": "detectron2.data.transforms.AugmentationList", "augs": "${dataloader.train.augmentations}"}
_SHIPPED_LIMITS = {("postprocessor", "max_detections"): (100, 300), ("decoder", "num_queries"): (100, 300, 900)}


def check_format_version(version: Any, origin: str) -> None:
    if version not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{origin}: has format version {version}, and this align_det reads up to {FORMAT_VERSION}. "
            "Upgrade align_det."
        )


def migrate_config(stored: dict[str, Any], version: int) -> dict[str, Any]:
    """Return `stored`, a config of primitive values in format `version`, in the current format."""
    config = stored
    if version < 2:
        config = _migrate_calls(config, _MOVED_IN_FORMAT_2, _RENAMED_ARGUMENTS_IN_FORMAT_2)
        _add_format_2_settings(config)
    if version < 3:
        config = _migrate_calls(config, _MOVED_IN_FORMAT_3, {})
    return config


def migrate_config_file(content: dict[str, Any], origin: str) -> dict[str, Any]:
    """Return the config that a config.yaml or a request.json holds, in the current format and without its version."""
    # Files record their version since format 3. Of the earlier two, only format 2 has `dataloader.white_level`.
    dataloader = content.get("dataloader")
    version = content.get(VERSION_KEY, 2 if isinstance(dataloader, dict) and "white_level" in dataloader else 1)
    check_format_version(version, origin)
    return migrate_config({key: value for key, value in content.items() if key != VERSION_KEY}, version)


def _add_format_2_settings(config: dict[str, Any]) -> None:
    if isinstance(config.get("train"), dict):
        config["train"] = deepcopy(_ADDED_TO_TRAIN) | config["train"]
        if isinstance(recipe := config["train"].get("recipe"), dict):
            recipe.update(_ADDED_TO_RECIPE | recipe)
        _mark_shipped_limits(config)
    if _get_target_name(model := config.get("model", {})) == "ConsistentTeacher":
        model.update(_ADDED_TO_TEACHER | model)
    if isinstance(dataloader := config.get("dataloader"), dict):
        config["dataloader"] = deepcopy(_ADDED_TO_DATALOADER) | dataloader
        for loader_name in ("train", "test"):
            if _get_target_name(split := _get_node(dataloader, (loader_name, "dataset"))) == "load_split":
                split.update(_ADDED_TO_SPLITS | split)
        _link_views(dataloader)


def _link_views(dataloader: dict[str, Any]) -> None:
    """Replace the copy of the augmentations in the strong view with an interpolation, so that overrides apply."""
    strong = _get_node(dataloader, ("train", "strong_augmentations"))
    if isinstance(strong, list) and strong and strong[:-1] == dataloader["train"].get("augmentations"):
        strong[:-1] = [dict(_LABELED_VIEW)]


def _mark_shipped_limits(config: dict[str, Any]) -> None:
    """Mark the shipped configs' detection limits as derivable. Only a format 1 recipe has `num_classes`."""
    recipe, model = config["train"].get("recipe"), config.get("model")
    if not (isinstance(recipe, dict) and "num_classes" in recipe and isinstance(model, dict)):
        return
    for path, shipped in _SHIPPED_LIMITS.items():
        if (value := _get_node(get_detector_config(model), path)) in shipped:
            recipe.setdefault("derivable", {})[get_detector_key(config, ".".join(path))] = value


def _migrate_calls(node: Any, moved: Mapping[str, str], renamed_arguments: Mapping[str, Mapping[str, str]]) -> Any:
    """Return a copy of `node` with the `_target_` paths in `moved` and the argument names in `renamed_arguments`."""
    if isinstance(node, list):
        return [_migrate_calls(child, moved, renamed_arguments) for child in node]
    if not isinstance(node, dict):
        return node
    new_names = renamed_arguments.get(_get_target_name(node), {})
    node = {new_names.get(name, name): _migrate_calls(child, moved, renamed_arguments) for name, child in node.items()}
    target = node.get("_target_")
    if isinstance(target, str) and (prefixes := [old for old in moved if f"{target}.".startswith(f"{old}.")]):
        prefix = max(prefixes, key=len)
        node["_target_"] = moved[prefix] + target.removeprefix(prefix)
    return node


def _get_target_name(node: Any) -> str:
    """Return the unqualified name of `node`'s `_target_` if that is in align_det, and otherwise ""."""
    target = str(node.get("_target_")) if isinstance(node, dict) else ""
    return target.rpartition(".")[2] if target.startswith("align_det.") else ""


def _get_node(node: Any, path: tuple[str, ...]) -> Any:
    for name in path:
        node = node.get(name) if isinstance(node, dict) else None
    return node
