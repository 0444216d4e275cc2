"""Derive config values from the dataset, the device and the checkpoint.

A rule is a function of the config and of `RuleInputs`. It never changes an explicit value.
The ordered lists of rules are at the end of this file.
"""

import logging
import math
import random
from collections.abc import Callable, Collection, Iterable, Sequence
from copy import deepcopy
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np
from detectron2.config import LazyCall as L
from detectron2.data import transforms as T
from detectron2.utils import comm
from omegaconf import DictConfig, OmegaConf

from align_det.config.allowlist import builds_adam, builds_subclass, find_target_class, get_default_arguments
from align_det.config.auto_values import derivable, is_explicit, restore_derivable_markers, set_derived_value
from align_det.config.compose import get_detector_config, get_detector_key
from align_det.config.overrides import apply_overrides
from align_det.data import RandomFlip, Split, TrainLoader
from align_det.data.checks.flip import find_flip_swapped_classes
from align_det.errors import UserError
from align_det.evaluation.evaluator import (
    CANDIDATES_PER_DETECTION,
    COCO_LIMIT,
    compute_max_detections,
    count_max_objects,
)
from align_det.modeling import TimmBackbone, ViTBackbone

logger = logging.getLogger(__name__)

# Each detector setting, and its multiple of the required detection count. A detector has a subset of them.
_DETECTION_LIMITS = dict.fromkeys(
    ["postprocessor.max_detections", "roi_heads.box_predictor.test_topk_per_image", "max_detections_per_image"], 1
)
_CANDIDATE_LIMITS = dict.fromkeys(["postprocessor.pairs_per_level", "test_topk_candidates"], CANDIDATES_PER_DETECTION)
# The weights depend on these, so a resumed run keeps its original values.
_TRAINED_LIMITS = {
    "decoder.num_queries": 1,
    **{f"proposal_generator.{stage}_nms_topk.{mode}": 4 for stage in ("pre", "post") for mode in (0, 1)},
}

_TIMM_SCHEME = "timm://"
_TIMM_NORMALIZATION_KEYS = {"pixel_mean": "mean", "pixel_std": "std"}
_TEACHER_THRESHOLD_RATIO = 0.7  # of the score at which the teacher's F1 was best
_SMALL_OBJECT_PERCENTILE = 10
_CROP_RATIO = 0.6  # of the target object size. Down to this ratio, whole images train better than crops
_MAX_FROZEN_TOKENS = 14  # along the short side, since the cost of attention grows with its fourth power
_DEFAULT_FLIP_PROBABILITY = 0.5
_RELATIVE_ITERATIONS = {"cpu": 1, "cuda": 4}
_ITERATION_MULTIPLE = 50


def increase_limits(cfg: DictConfig, splits: Iterable[Split], *, is_resumed: bool) -> None:
    """Increase each derivable limit to what the most crowded image of `splits` requires. No limit is decreased."""
    split = max(splits, key=compute_max_detections)
    min_limit, num_objects = compute_max_detections(split), count_max_objects(split)
    if min_limit == COCO_LIMIT:
        return
    factors = _DETECTION_LIMITS | _CANDIDATE_LIMITS | _TRAINED_LIMITS
    for name, current in _get_detector_values(cfg, factors).items():
        key = get_detector_key(cfg, name)
        is_fixed = is_explicit(cfg, key) or (is_resumed and name in _TRAINED_LIMITS)
        if not is_fixed:
            set_derived_value(cfg, key, max(current, factors[name] * min_limit), f"an image has {num_objects} objects")
        elif current < num_objects:
            logger.warning("%s=%d limits recall: an image has %d objects.", key, current, num_objects)


def restore_trained_limits(cfg: DictConfig, stored_config: dict[str, Any] | None) -> None:
    """Copy the derived values that the weights depend on from `stored_config`, unless they are explicit in `cfg`."""
    names = [*_TRAINED_LIMITS, "backbone.bottom_up.token_stride"]
    trained = _get_detector_values(DictConfig(stored_config or {}), names)
    for name, current in _get_detector_values(cfg, names).items():
        if trained.get(name, current) != current and not is_explicit(cfg, get_detector_key(cfg, name)):
            OmegaConf.update(cfg, get_detector_key(cfg, name), derivable(trained[name]))


def find_explicit_limits(cfg: DictConfig) -> frozenset[str]:
    """Return the fields of the model's detection limits that are explicit in `cfg`, which may be a stored config."""
    marked = deepcopy(cfg)
    restore_derivable_markers(marked)
    fields = {"max_detections": _DETECTION_LIMITS, "max_candidates": _CANDIDATE_LIMITS}
    return frozenset(
        field for field, names in fields.items() if any(is_explicit(marked, get_detector_key(cfg, x)) for x in names)
    )


def _get_detector_values(cfg: DictConfig, names: Iterable[str]) -> dict[str, int]:
    """Return the value, or else the constructor's default, of each setting in `names` that the detector has."""
    values = {}
    for name in names:
        parent_key, _, argument = get_detector_key(cfg, name).rpartition(".")
        default = get_default_arguments(OmegaConf.select(cfg, parent_key)).get(argument)
        if isinstance(value := OmegaConf.select(cfg, get_detector_key(cfg, name), default=default), int):
            values[name] = value
    return values


class CheckpointMetadata(Protocol):
    """The fields of a `Checkpoint` that the rules read."""

    origin: str
    config: dict[str, Any] | None
    classes: list[str] | None


class RuleInputs(SimpleNamespace):
    """What the rules read besides the config. Pass the attributes that the rules need as keywords.

    A subclass may compute an attribute on first access, from the values that earlier rules have derived.

    Attributes:
        overridden: the config keys given on the command line.
        checkpoint: the weights that the model starts from, whether initial or resumed.
        resumed_config: the config of the run that is resumed.
        teacher_threshold: the score at which the F1 of `train.teacher` was best.
        measure_max_iter: returns the number of iterations that fit into `train.minutes`.
        device_type: "cpu" or "cuda".
        train_split, val_split: the datasets.
        loader: the training loader.
    """

    overridden: Collection[str] = ()
    checkpoint: CheckpointMetadata | None = None
    resumed_config: dict[str, Any] | None = None
    teacher_threshold: float | None = None
    measure_max_iter: Callable[[], int] | None = None
    device_type: str
    train_split: Split
    val_split: Split
    loader: TrainLoader


Rule = Callable[[DictConfig, RuleInputs], None]


def resolve_config(cfg: DictConfig, inputs: RuleInputs, rules: Sequence[Rule]) -> None:
    """Apply `rules` to `cfg` in place, in order. Resolving the result again with the same inputs changes nothing.

    Args:
        cfg: a config with its overrides applied.
        inputs: the dataset, the device and the checkpoint.
        rules: `TRAINING_RULES`, `EVALUATION_RULES` or `INFERENCE_RULES`.
    """
    for rule in rules:
        rule(cfg, inputs)


# Rules that read the command line and the checkpoint.


def derive_seed(cfg: DictConfig, inputs: RuleInputs) -> None:
    """Replace a negative seed with the resumed run's or, as Detectron2 does, with a random one."""
    if cfg.train.seed is None or cfg.train.seed < 0:
        resumed = inputs.resumed_config
        cfg.train.seed = resumed["train"]["seed"] if resumed else comm.all_gather(random.randrange(2**31))[0]


def inherit_white_level(cfg: DictConfig, inputs: RuleInputs) -> None:
    """Keep a resumed run's white level. A new run measures its own, even from the config of a format 1 run."""
    level, resumed = cfg.dataloader.get("white_level"), inputs.resumed_config
    if resumed and level == "auto":
        cfg.dataloader.white_level = resumed["dataloader"]["white_level"]
    elif not resumed and level == "legacy" and "dataloader.white_level" not in inputs.overridden:
        cfg.dataloader.white_level = "auto"


def derive_backbone(cfg: DictConfig, inputs: RuleInputs) -> None:
    """Choose the backbone's class and pretrained weights for a timm model name given on the command line."""
    train, key = cfg.train, get_detector_key(cfg, "backbone.bottom_up")
    name = OmegaConf.select(cfg, f"{key}.name")
    if not (name and any(x.endswith(("bottom_up", "bottom_up.name")) for x in inputs.overridden)):
        return
    backbone = OmegaConf.select(cfg, key)
    is_class_given = any(x.endswith(("bottom_up", "bottom_up._target_")) for x in inputs.overridden)
    if builds_subclass(backbone, ViTBackbone) and not is_class_given and not _is_single_scale_vit(name):
        multi_scale = L(TimmBackbone)(name=name, tokens=True, options=backbone.get("options"))
        OmegaConf.update(cfg, key, multi_scale, merge=False)
        logger.info("Derived %s._target_=TimmBackbone (%s is not a single-scale ViT).", key, name)
    weights = str(train.init_checkpoint)
    is_derivable = weights.startswith(_TIMM_SCHEME) and "train.init_checkpoint" not in inputs.overridden
    if is_derivable and not weights.startswith(f"{_TIMM_SCHEME}{name}."):
        train.init_checkpoint = _TIMM_SCHEME + name
        logger.info("Derived train.init_checkpoint=%s (the backbone's pretrained weights).", train.init_checkpoint)


def _is_single_scale_vit(name: str) -> bool:
    from timm.models import is_model_in_modules  # slow to import

    return is_model_in_modules(name, ["vision_transformer", "eva", "deit"])


def derive_teacher_threshold(cfg: DictConfig, inputs: RuleInputs) -> None:
    """Set the pseudo-label threshold of a fixed teacher from its best-F1 threshold."""
    key = "model.pseudo_filter.threshold"
    if inputs.teacher_threshold is not None and OmegaConf.select(cfg, key) is not None:
        threshold = round(_TEACHER_THRESHOLD_RATIO * inputs.teacher_threshold, 3)
        set_derived_value(cfg, key, threshold, f"{_TEACHER_THRESHOLD_RATIO} times the teacher's best-F1 threshold")


def derive_normalization(cfg: DictConfig, inputs: RuleInputs) -> None:
    """Set `pixel_mean` and `pixel_std` to those of the checkpoint, if it is timm's or has an align_det config."""
    if inputs.checkpoint is None:
        return
    for name, values in _get_normalization(inputs.checkpoint).items():
        if name in get_detector_config(cfg.model):
            set_derived_value(cfg, get_detector_key(cfg, name), values, f"as {inputs.checkpoint.origin} expects")


def _get_normalization(checkpoint: CheckpointMetadata) -> dict[str, list[float]]:
    if checkpoint.config:
        detector = get_detector_config(DictConfig(checkpoint.config).model)
        lists = {x: list(detector[x]) for x in _TIMM_NORMALIZATION_KEYS if OmegaConf.is_list(detector.get(x))}
        return {name: values for name, values in lists.items() if all(isinstance(x, int | float) for x in values)}
    if not checkpoint.origin.startswith(_TIMM_SCHEME):
        return {}
    import timm  # slow to import

    pretrained = timm.get_pretrained_cfg(checkpoint.origin.removeprefix(_TIMM_SCHEME))
    return {
        name: [round(255 * fraction, 4) for fraction in getattr(pretrained, timm_name)]
        for name, timm_name in _TIMM_NORMALIZATION_KEYS.items()
    }


def inherit_image_size(cfg: DictConfig, inputs: RuleInputs) -> None:
    """Use the image size that the checkpoint was trained at."""
    stored = inputs.checkpoint and inputs.checkpoint.config
    if stored and not is_explicit(cfg, "dataloader.image_size"):
        cfg.dataloader.image_size = stored["dataloader"]["image_size"]


def inherit_limits(cfg: DictConfig, inputs: RuleInputs) -> None:
    """Use the query and proposal counts that the checkpoint was trained with."""
    restore_trained_limits(cfg, inputs.checkpoint.config if inputs.checkpoint else None)


def inherit_num_classes(cfg: DictConfig, inputs: RuleInputs) -> None:
    """Use the checkpoint's class count."""
    if inputs.checkpoint and inputs.checkpoint.classes:
        apply_overrides(cfg, [f"model.num_classes={len(inputs.checkpoint.classes)}"])


# Rules that read the dataset.


def derive_white_level(cfg: DictConfig, inputs: RuleInputs) -> None:
    """Replace a white level of "auto" with the one measured on the training images."""
    key, level = "dataloader.white_level", inputs.train_split.image_reader.white_level
    if not isinstance(level, str) and level != OmegaConf.select(cfg, key):
        logger.info("Derived %s=%g (measured on the high-bit-depth images).", key, level)
        OmegaConf.update(cfg, key, level)


def derive_num_classes(cfg: DictConfig, inputs: RuleInputs) -> None:
    """Use the training split's class count."""
    _set_num_classes(cfg, len(inputs.train_split.classes), inputs.train_split.origin)


def derive_evaluated_num_classes(cfg: DictConfig, inputs: RuleInputs) -> None:
    """Use the checkpoint's class count or, if it names no classes, the validation split's."""
    source = inputs.checkpoint if inputs.checkpoint and inputs.checkpoint.classes else inputs.val_split
    _set_num_classes(cfg, len(source.classes or ()), source.origin)


def _set_num_classes(cfg: DictConfig, num_classes: int, origin: str) -> None:
    if num_classes != cfg.model.num_classes and is_explicit(cfg, "model.num_classes"):
        raise UserError(
            f"model.num_classes is {cfg.model.num_classes}, but {origin} has {num_classes} classes. "
            "Remove that setting: it is derived from the dataset."
        )
    set_derived_value(cfg, "model.num_classes", num_classes, f"from {origin}")


def derive_image_size(cfg: DictConfig, inputs: RuleInputs) -> None:
    """Raise the image size until small objects reach `recipe.small_object` pixels, but not above the native size."""
    split, recipe = inputs.train_split, cfg.train.recipe
    if not split.num_boxes or is_explicit(cfg, "dataloader.image_size"):
        return
    object_sides, image_sides = _measure_sides(split)
    required_size = recipe.small_object / np.percentile(object_sides / image_sides, _SMALL_OBJECT_PERCENTILE)
    native_size = np.median([min(record["width"], record["height"]) for record in split.records])
    size = max(cfg.dataloader.image_size, 32 * round(min(required_size, native_size, recipe.max_image_size) / 32))
    set_derived_value(cfg, "dataloader.image_size", size, "the objects are small; --image-size overrides it")
    cfg.dataloader.image_size = size  # no longer derivable, so that the run's own config keeps it


def derive_min_scale(cfg: DictConfig, inputs: RuleInputs) -> None:
    """Train on crops if resizing whole images would still leave the objects too small."""
    key = "dataloader.train.canvas.min_scale"
    if not inputs.train_split.num_boxes or OmegaConf.select(cfg, key) is None:
        return
    object_sides, image_sides = _measure_sides(inputs.train_split)
    resized_side = np.percentile(object_sides * (cfg.dataloader.image_size / image_sides), _SMALL_OBJECT_PERCENTILE)
    native_side = np.percentile(object_sides, _SMALL_OBJECT_PERCENTILE)
    target_side = min(cfg.train.recipe.small_object, native_side)
    scale = round(float(target_side / native_side), 3) if resized_side < _CROP_RATIO * target_side else 0.0
    set_derived_value(cfg, key, scale, "above 0, large images are cropped so that objects stay large enough")


def _measure_sides(split: Split) -> tuple[np.ndarray, np.ndarray]:
    """Return the square root of each object's area, and the short side of its image. Both are (num_boxes,)."""
    pairs = [
        (math.sqrt((x2 - x1) * (y2 - y1)), min(record["width"], record["height"]))
        for record in split.records
        for x1, y1, x2, y2 in (label["bbox"] for label in record["annotations"])
    ]
    object_sides, image_sides = np.array(pairs).T
    return object_sides.clip(min=1), image_sides


def derive_token_stride(cfg: DictConfig, inputs: RuleInputs) -> None:
    """Bound the token count of a frozen transformer at large image sizes."""
    key = get_detector_key(cfg, "backbone.bottom_up.token_stride")
    if OmegaConf.select(cfg, key) is not None:
        stride = max(16, math.ceil(cfg.dataloader.image_size / _MAX_FROZEN_TOKENS))
        set_derived_value(cfg, key, stride, "large images are downscaled for the transformer")


def derive_limits(cfg: DictConfig, inputs: RuleInputs) -> None:
    """Raise the detection, query and proposal limits for the most crowded image."""
    restore_trained_limits(cfg, inputs.resumed_config)
    increase_limits(cfg, [inputs.train_split, inputs.val_split], is_resumed=inputs.resumed_config is not None)


def derive_flip_probability(cfg: DictConfig, inputs: RuleInputs) -> None:
    """Disable horizontal flips if a flip turns one class into another. COCO's published recipes keep theirs."""
    # A subclass, or Detectron2's class, is the user's choice and may not take `prob`.
    keys = [f"{key}.prob" for key, flip in find_horizontal_flips(cfg).items() if find_target_class(flip) is RandomFlip]
    keys = [key for key in keys if not is_explicit(cfg, key)]
    if not keys or cfg.dataloader.source is None:
        return
    swapped = find_flip_swapped_classes(inputs.train_split)
    for key in keys:
        if swapped:
            set_derived_value(cfg, key, 0.0, "a horizontal flip turns {!r} into {!r}".format(*swapped))
        elif OmegaConf.select(cfg, key) == 0:  # as derived for an earlier run's data
            set_derived_value(cfg, key, _DEFAULT_FLIP_PROBABILITY, "no class changes under a horizontal flip")


def find_horizontal_flips(cfg: DictConfig) -> dict[str, DictConfig]:
    """Return each horizontal `RandomFlip` of the training augmentations, ours or Detectron2's, by its config key."""
    return {
        f"dataloader.train.{name}.{index}": augmentation
        for name in ("augmentations", "weak_augmentations", "strong_augmentations")
        for index, augmentation in enumerate(OmegaConf.select(cfg, f"dataloader.train.{name}") or [])
        if builds_subclass(augmentation, RandomFlip, T.RandomFlip) and augmentation.get("horizontal", True)
    }


# Rules for the batch size and the schedule. Warm-up, milestones and phases are fractions of `train.max_iter`.


def derive_unlabeled_batch_size(cfg: DictConfig, inputs: RuleInputs) -> None:
    """Keep the recipe's ratio of unlabeled to labeled images."""
    key = "dataloader.train.unlabeled_batch_size"
    if (unlabeled := OmegaConf.select(cfg, key)) is None:
        return
    labeled, recipe_labeled = cfg.dataloader.train.total_batch_size, cfg.train.recipe.batch_size
    if 2 * labeled < recipe_labeled:
        logger.warning(
            "The recipe has %d labeled images per iteration, and this run only %d. The pseudo-labels then outweigh "
            "the ground truth, and the teacher is known to degrade or diverge. To save memory, keep the batch size "
            "and set train.micro_batch_size instead.",
            recipe_labeled,
            labeled,
        )
    reason = f"the recipe's ratio of {unlabeled} unlabeled to {recipe_labeled} labeled images"
    set_derived_value(cfg, key, math.ceil(unlabeled * labeled / recipe_labeled), reason)


def scale_max_iter_to_dataset(cfg: DictConfig, inputs: RuleInputs) -> None:
    """Scale `train.max_iter` by the square root of the image count, and by the device.

    It applies to a recipe that sets `recipe.dataset_size` and `recipe.device`. A resumed run keeps its own two values.
    """
    train, recipe = cfg.train, cfg.train.recipe
    if not (recipe.get("dataset_size") and recipe.get("device")):
        return
    resumed_recipe = inputs.resumed_config["train"]["recipe"] if inputs.resumed_config else {}
    if resumed_recipe.get("dataset_size"):
        num_images, device_type = resumed_recipe["dataset_size"], resumed_recipe["device"]
    else:
        num_images, device_type = inputs.loader.dataset_size, inputs.device_type
    factor = math.sqrt(num_images / recipe.dataset_size)
    factor = factor * _RELATIVE_ITERATIONS[device_type] / _RELATIVE_ITERATIONS[recipe.device]
    if factor != 1 and train.get("epochs") is None and train.get("minutes") is None:
        max_iter = _ITERATION_MULTIPLE * math.ceil(train.max_iter * factor / _ITERATION_MULTIPLE)
        reason = f"for {num_images} images on {device_type}; --minutes overrides it"
        set_derived_value(cfg, "train.max_iter", max_iter, reason)
    recipe.update(dataset_size=num_images, device=device_type)  # so that the run's own config is not scaled twice


def derive_max_iter_from_epochs(cfg: DictConfig, inputs: RuleInputs) -> None:
    """Convert `train.epochs` to iterations. On a custom dataset, it defaults to the recipe's epochs."""
    train = cfg.train
    if train.get("minutes"):
        train.recipe.epochs = None
    if is_explicit(cfg, "train.max_iter"):
        train.epochs = train.recipe.epochs = None
    if train.epochs is None and cfg.dataloader.source is not None:
        train.epochs = train.recipe.epochs  # the recipe's iterations were counted for COCO
    if train.epochs is not None:
        iters_per_epoch = inputs.loader.iters_per_epoch
        reason = f"{train.epochs:g} epochs of {iters_per_epoch} iterations"
        set_derived_value(cfg, "train.max_iter", math.ceil(train.epochs * iters_per_epoch), reason)


def scale_to_batch_size(cfg: DictConfig, inputs: RuleInputs) -> None:
    """Scale `train.max_iter` and `optimizer.lr` from the recipe's batch size to the run's."""
    train, batch_size = cfg.train, cfg.dataloader.train.total_batch_size
    ratio = batch_size / train.recipe.batch_size
    change = f"batch size {batch_size} instead of {train.recipe.batch_size}"
    if train.epochs is None:
        set_derived_value(
            cfg, "train.max_iter", math.ceil(train.max_iter / ratio), f"the same image count, with {change}"
        )
    if (learning_rate := cfg.optimizer.get("lr")) is not None:
        # Adam's updates do not grow with the gradient, so its learning rate follows the gradient's noise instead.
        scaling, power = ("square-root", 0.5) if builds_adam(cfg.optimizer) else ("linear", 1)
        set_derived_value(cfg, "optimizer.lr", learning_rate * ratio**power, f"{scaling} scaling, for {change}")
    train.recipe.batch_size = batch_size  # so that the run's own config is not scaled twice


def derive_max_iter_from_minutes(cfg: DictConfig, inputs: RuleInputs) -> None:
    """Convert `train.minutes` to iterations. A resumed run scales its own iterations, and is not timed again."""
    minutes = cfg.train.get("minutes")
    if minutes is None or inputs.measure_max_iter is None:
        return
    if inputs.resumed_config is None:
        max_iter = inputs.measure_max_iter()
    elif (resumed := inputs.resumed_config["train"]).get("minutes"):
        max_iter = round(resumed["max_iter"] * minutes / resumed["minutes"])
    else:
        origin = inputs.checkpoint and inputs.checkpoint.origin
        raise UserError(f"{origin}: the run was not started with --minutes. Set train.max_iter instead.")
    set_derived_value(cfg, "train.max_iter", max_iter, f"the iterations that fit into {minutes:g} minutes")


# For `train` and `compare`. Each input is built on first use, from the values that the rules above have derived.
TRAINING_RULES: Sequence[Rule] = (
    derive_seed,
    inherit_white_level,
    derive_backbone,
    # These read the teacher and the checkpoint.
    derive_teacher_threshold,
    derive_normalization,
    # These read the splits.
    derive_white_level,
    derive_num_classes,
    derive_image_size,
    derive_min_scale,
    derive_token_stride,
    derive_limits,
    derive_flip_probability,
    derive_unlabeled_batch_size,
    # These read the loader.
    scale_max_iter_to_dataset,
    derive_max_iter_from_epochs,
    scale_to_batch_size,
    # This one times the model that all the others describe.
    derive_max_iter_from_minutes,
)
# For a trained model that is loaded with a config other than its stored one.
INFERENCE_RULES: Sequence[Rule] = (inherit_image_size, inherit_limits, derive_normalization, inherit_num_classes)
# For `--eval-only`, which then loads the model with `INFERENCE_RULES`.
EVALUATION_RULES: Sequence[Rule] = (derive_evaluated_num_classes,)
