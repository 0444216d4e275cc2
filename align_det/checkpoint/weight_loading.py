"""Load a checkpoint's weights into a model, and report every missing, unexpected or mismatched key."""

import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce

import torch
from torch import Tensor, nn

from align_det.checkpoint.format import Checkpoint
from align_det.checkpoint.key_mapping import BOTTOM_UP_PREFIX, DETAIL_PREFIX, NON_LEARNED_SUFFIXES
from align_det.data.datasets.split import match_class_names
from align_det.errors import UserError
from align_det.modeling import DetectionModel, ViTBackbone
from align_det.modeling.roles import (
    STUDENT,
    PretrainedWrapper,
    adapt_to_copies,
    find_bottom_up_networks,
    get_copy_weights,
    get_key_prefixes,
    strip_copy_prefix,
)
from align_det.utils.text import format_truncated_list

logger = logging.getLogger(__name__)

# Of a backbone's elements. Added modules, such as deformable offsets, are far below it; a deeper network exceeds it.
_MAX_MISSING_BACKBONE_FRACTION = 0.2


def load_weights(
    model: DetectionModel,
    checkpoint: Checkpoint,
    *,
    strict: bool,
    classes: Sequence[str] | None = None,
    detail: Checkpoint | None = None,
) -> None:
    """Load the tensors of `checkpoint` whose keys and shapes match `model`.

    Args:
        model: the model to load into.
        checkpoint: the weights.
        strict: raise on any missing, unexpected or mismatched key outside `model.training_only`, as for evaluation.
        classes: the model's class names. Each class gets the rows of the checkpoint's class of the same name.
        detail: timm weights for the `detail` network of a `ViTBackbone`.
    """
    for name, expected in checkpoint.required_attributes.items():
        *path, attribute = name.split(".")
        module = reduce(getattr, path, model.predictor)
        actual = getattr(module, attribute, expected)  # a module without the attribute is not checked
        if actual != expected:
            raise UserError(
                f"{checkpoint.origin}: these weights need model.{name} to be {expected}, and the config has {actual}. "
                "Use a config made for them; docs/model_zoo.md shows how to adapt one."
            )
    model_state = _filter_learned(model.state_dict())
    backbones = find_bottom_up_networks(model)
    detail_networks = [backbone.detail for backbone in backbones if isinstance(backbone, ViTBackbone)]
    weights = adapt_to_copies(_map_timm_weights(model, backbones, checkpoint) or checkpoint.model, model.copies())
    if detail is not None:
        weights = weights | adapt_to_copies(_map_timm_weights(model, detail_networks, detail), model.copies())
    weights = _filter_learned(_add_default_norm_statistics(weights, model_state))
    if strict:
        ignored_prefixes = tuple(f"{path}." for path in model.training_only)
        model_state = {key: tensor for key, tensor in model_state.items() if not key.startswith(ignored_prefixes)}
        weights = {key: tensor for key, tensor in weights.items() if not key.startswith(ignored_prefixes)}
    if classes and checkpoint.classes and list(classes) != checkpoint.classes:
        weights |= _remap_class_rows(model, classes, weights, checkpoint.classes)
    common_keys = [key for key in model_state if key in weights]
    mismatched = [key for key in common_keys if not _is_same_shape(weights[key], model_state[key])]
    matched = {key: weights[key].reshape(model_state[key].shape) for key in common_keys if key not in mismatched}
    missing = [key for key in model_state if key not in weights]
    unexpected = [key for key in weights if key not in model_state]

    # Fine-tuning may add modules or change the classes, but never the shapes of a pretrained backbone.
    backbone_prefixes = get_key_prefixes(model, backbones)
    if key := next((key for key in mismatched if strict or key.startswith(backbone_prefixes)), ""):
        raise UserError(
            f"{checkpoint.origin}: {key} has shape {list(weights[key].shape)}, but the config's model requires "
            f"{list(model_state[key].shape)}. Use the config and the classes that these weights were trained with."
        )
    if not matched or (strict and (missing or unexpected)):
        problem = "has no weights" if missing else "has unexpected weights"
        raise UserError(
            f"{checkpoint.origin}: {problem} for {_format_module_names(missing or unexpected)}. "
            "Pass the weights of a detector that was trained with this config."
        )
    pretrained_prefixes = get_key_prefixes(model, _get_pretrained_networks(backbones)) or backbone_prefixes
    _check_backbone_coverage(model_state, pretrained_prefixes, missing, checkpoint.origin)
    if detail is not None:
        _check_backbone_coverage(model_state, get_key_prefixes(model, detail_networks), missing, detail.origin)

    model.load_state_dict(matched, strict=False)
    logger.info("Loaded %d of the model's %d tensors from %s.", len(matched), len(model_state), checkpoint.origin)
    for keys, label in [
        (missing, "Randomly initialized"),
        (mismatched, "Randomly initialized, because the class count or another size differs"),
        (unexpected, "Unused weights"),
    ]:
        if keys:
            logger.info("%s: %s.", label, _format_module_names(keys))


def has_detail_weights(checkpoint: Checkpoint) -> bool:
    """Return whether `checkpoint` has weights for a `ViTBackbone`'s `detail` network, as a run's checkpoint does."""
    return any(strip_copy_prefix(key).startswith(DETAIL_PREFIX) for key in checkpoint.model)


def _remap_class_rows(
    model: DetectionModel, classes: Sequence[str], weights: dict[str, Tensor], trained_classes: Sequence[str]
) -> dict[str, Tensor]:
    """Return the model's per-class tensors, with the rows of each trained class copied from `weights` by name."""
    source_ids, num_trained, remapped = match_class_names(classes, trained_classes), len(trained_classes), {}
    layers = model.get_class_rows()
    class_tensors = {
        key: (tensor.cpu(), rows)
        for key, tensor in model.state_dict().items()
        for path, rows in layers.items()
        if key == path or key.startswith(f"{path}.")
    }
    if not class_tensors:
        logger.warning("The model declares no `class_layers`, so the checkpoint's classes are matched by index.")
    for key, (initial, rows) in class_tensors.items():
        if key in weights and (new := rows.remap_classes(weights[key], num_trained, initial, source_ids)) is not None:
            remapped[key] = new
    if remapped:
        new_classes = [name for name, source_id in zip(classes, source_ids, strict=True) if source_id is None]
        logger.info("Matched %d of %d classes by name.", len(classes) - len(new_classes), len(classes))
        if new_classes:
            logger.info("New classes, randomly initialized: %s.", format_truncated_list(new_classes, 12))
    return remapped


def _check_backbone_coverage(
    model_state: dict[str, Tensor], prefixes: tuple[str, ...], missing: Sequence[str], origin: str
) -> None:
    """Reject a largely missing backbone: most recipes freeze some stages, and none is long enough to train one."""
    sizes = {key: tensor.numel() for key, tensor in model_state.items() if key.startswith(prefixes)}
    num_missing, num_total = sum(sizes.get(key, 0) for key in missing), sum(sizes.values())
    if num_missing > _MAX_MISSING_BACKBONE_FRACTION * num_total:
        raise UserError(
            f"{origin}: does not match the config's backbone, {num_missing / num_total:.0%} of which has no weights. "
            "Pass a config with the checkpoint's backbone or, to fine-tune a run, pass no config."
        )


def _get_pretrained_networks(backbones: Sequence[nn.Module]) -> list[nn.Module]:
    return [backbone.get_pretrained_network() for backbone in backbones if isinstance(backbone, PretrainedWrapper)]


def _map_timm_weights(model: nn.Module, backbones: Sequence[nn.Module], checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Return a timm checkpoint's weights under a single detector's keys for the network that `backbones` wrap.

    The result is empty if no key matches. The network keeps timm's names, except that timm's feature extractor joins
    the first two components of a key with an underscore.
    """
    prefixes = {strip_copy_prefix(prefix) for prefix in get_key_prefixes(model, _get_pretrained_networks(backbones))}
    model_keys = {key.replace("_", "."): key for key in map(strip_copy_prefix, _filter_learned(model.state_dict()))}
    weights = {prefix + key: tensor for prefix in prefixes for key, tensor in checkpoint.original_weights.items()}
    if not any(key.replace("_", ".") in model_keys for key in weights):
        return {}
    return {model_keys.get(key.replace("_", "."), key): tensor for key, tensor in weights.items()}


def extract_student_checkpoint(checkpoint: Checkpoint) -> Checkpoint:
    """Return a semi-supervised run's checkpoint with only the student's weights, under a single detector's keys."""
    weights = get_copy_weights(checkpoint.model, STUDENT)
    if not weights:
        raise UserError(f"{checkpoint.origin}: has no student, since it was not trained on unlabeled images.")
    return replace(checkpoint, model=weights)


def _filter_learned(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key: tensor for key, tensor in weights.items() if not key.endswith(NON_LEARNED_SUFFIXES)}


def _add_default_norm_statistics(weights: dict[str, Tensor], model_state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Add identity BatchNorm statistics: Caffe2's ImageNet files fold them into the scale and bias, and omit them."""
    if any(key.endswith("running_mean") for key in weights):
        return weights
    defaults = {"running_mean": torch.zeros_like, "running_var": torch.ones_like}
    norms = [key.removesuffix("running_mean") for key in model_state if key.endswith("running_mean")]
    norms = [norm for norm in norms if f"{norm}weight" in weights]
    return weights | {norm + name: fill(weights[f"{norm}weight"]) for norm in norms for name, fill in defaults.items()}


def _is_same_shape(a: Tensor, b: Tensor) -> bool:
    """Compare shapes without singleton dimensions, on which projects differ for scalars and 1x1 kernels."""
    return a.squeeze().shape == b.squeeze().shape


def _format_module_names(keys: Iterable[str]) -> str:
    names = (re.sub(r"\.\d+(?=\.|$)", ".*", strip_copy_prefix(key)) for key in keys)
    names = (".".join(name.split(".")[: 5 if name.startswith(BOTTOM_UP_PREFIX) else 2]) for name in names)
    return format_truncated_list(dict.fromkeys(re.sub(r"\.(weight|bias)$", "", name) for name in names), 20)
