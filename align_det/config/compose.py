"""Compose configs: add AugFPN or a teacher to a model, or inherit the architecture of a checkpoint.

Only this module depends on the key under which a teacher's config holds its detector.
"""

import math
from collections.abc import Mapping
from typing import Any

from detectron2.config import LazyCall as L
from detectron2.data.transforms import AugmentationList
from detectron2.utils.registry import locate
from omegaconf import DictConfig, OmegaConf

from align_det.config.allowlist import builds_adam, find_resolver_calls, find_untrusted_targets
from align_det.config.auto_values import derivable, is_explicit, restore_derivable_markers
from align_det.data import RandomErase, SemiSupervisedLoader, TrainLoader, ZoomAndShift, load_unlabeled
from align_det.errors import UserError
from align_det.modeling import (
    ConsistentSupervision,
    ConsistentTeacher,
    Distillation,
    FixedThreshold,
    MixtureThresholds,
    ProposalSampler,
)
from align_det.utils.text import format_truncated_list

ZOO_SCHEME = "zoo://"

# Keys outside `model` that depend on the architecture: a mask head needs masks, a DETR needs tight gradient clipping,
# and a transformer backbone needs lower learning rates.
_ARCHITECTURE_KEYS = (
    *("dataloader.masks", "train.max_gradient_norm"),
    *("optimizer.params.backbone_lr_factor", "optimizer.params.transformer_lr_factor"),
    *("optimizer.params.layer_decay", "optimizer.params.offsets_lr_factor"),
)
_MAX_LR_AFTER_SGD = 1e-4  # the usual AdamW fine-tuning rate; an SGD learning rate does not transfer to AdamW
_MAX_ZOO_IMAGE_SIZE = 512  # COCO's 800 takes 2.4 times the computation


def add_augfpn(model: DictConfig) -> None:
    """Add AugFPN's residual feature augmentation and consistent supervision to a dense detector, in place."""
    model.backbone.residual_augmentation = True
    model.auxiliary = L(ConsistentSupervision)(num_classes="${..num_classes}", channels="${..backbone.out_channels}")
    model.proposal_sampler = L(ProposalSampler)()


def add_teacher(model: DictConfig, dataloader: DictConfig, train: DictConfig) -> None:
    """Make a config semi-supervised, in place, with defaults for short schedules.

    `model` moves to `model.detector`. The teacher is the run in `train.teacher`, or else the EMA of the detector.
    """
    detector = _rewrite_interpolations(OmegaConf.to_container(model), "${model.", "${model.detector.")
    wrapper = L(ConsistentTeacher)(
        detector=detector | {"num_classes": "${..num_classes}"},
        pseudo_filter=L(MixtureThresholds)(num_classes="${..num_classes}", policy="middle", floor=0.4),
        num_classes=detector["num_classes"],
        input_format="${.detector.input_format}",
        unlabeled_weight=2.0,
        burn_in=0.5,
        ready_at=0.9,
        ema_span=0.1,
        # On easy data nearly every candidate is a true object, but the GMM would label half of them as background.
        ignore_doubtful=True,
        soft_labels=True,
        clip_teacher_boxes=True,
        predict_with="teacher",
    )
    model.clear()
    model.update(wrapper.items_ex(resolve=False))

    # The views are interpolations of the config's own augmentations, so that overrides apply to them too.
    labeled_view = L(AugmentationList)(augs="${dataloader.train.augmentations}")
    dataloader.train.update(
        _target_=_get_semi_supervised_loader(dataloader.train._target_),
        unlabeled=L(load_unlabeled)(
            source="${dataloader.unlabeled}",
            validation="${dataloader.test.dataset}",
            labeled_source="${dataloader.source}",
        ),
        unlabeled_batch_size=derivable(train.recipe.batch_size),  # scaled with the labeled batch size
        weak_augmentations="${dataloader.test.augmentations}",
        strong_augmentations=[labeled_view, L(RandomErase)()],
    )
    if dataloader.train.get("canvas"):  # the mosaic resizes the image, and is the input of both views
        strong = [L(ZoomAndShift)(max_zoom="${dataloader.train.canvas.max_zoom}"), L(RandomErase)()]
        dataloader.train.update(weak_augmentations=[], strong_augmentations=strong)
        model.update(mosaic=0.5, min_visible_share="${dataloader.train.min_visible_share}")

    if train.get("teacher"):
        _use_fixed_teacher(model, dataloader)
    elif not is_explicit(train, "ema.enabled"):
        train.ema.enabled = derivable(False)  # the teacher is already an EMA


def _use_fixed_teacher(model: DictConfig, dataloader: DictConfig) -> None:
    """Distill from the run in `train.teacher`, instead of from the EMA of the detector."""
    # Another architecture's scores are calibrated differently, and the student gains more from the pseudo-labels'
    # recall than from their precision. So every detection above one low threshold becomes a hard label.
    model.update(_target_=Distillation, burn_in=0.0, ready_at=0.0, predict_with="student")
    model.update(soft_labels=False, ignore_doubtful=False)
    model.pseudo_filter = L(FixedThreshold)(num_classes="${..num_classes}", threshold=derivable(0.25))
    if "mosaic" in model:
        model.mosaic = 0.0  # with a fixed teacher, mosaics cost 2 AP
    dataloader.train.pseudo_label_all = True


def has_teacher(model: Mapping[Any, Any]) -> bool:
    """Return whether a model's config is a teacher that wraps a detector."""
    return "detector" in model


def get_detector_config(model: Any) -> Any:
    """Return the detector's node of a model config, with or without a teacher."""
    return model["detector"] if has_teacher(model) else model


def get_detector_key(cfg: Mapping[Any, Any], name: str) -> str:
    """Return the full key of a detector setting such as "head.num_convs", with or without a teacher."""
    return f"model.detector.{name}" if has_teacher(cfg.get("model", {})) else f"model.{name}"


def strip_teacher_prefix(key: str) -> str:
    """Return the key that a detector's setting has when no teacher wraps the detector."""
    return key.replace("model.detector.", "model.")


def unwrap_detector(model: dict[str, Any]) -> dict[str, Any]:
    """Invert `add_teacher` for a primitive model config."""
    return _rewrite_interpolations(model["detector"], "${model.detector.", "${model.") if has_teacher(model) else model


def _get_semi_supervised_loader(target: Any) -> Any:
    """Return the semi-supervised counterpart of the loader class `target`. A custom class is never replaced."""
    loader = locate(target) if isinstance(target, str) else target
    if loader is TrainLoader:
        return SemiSupervisedLoader
    if isinstance(loader, type) and issubclass(loader, SemiSupervisedLoader):
        return target
    raise UserError(
        f"dataloader.train._target_ is {getattr(loader, '__name__', loader)}, which loads no unlabeled images. "
        "Subclass align_det.data.SemiSupervisedLoader."
    )


def _rewrite_interpolations(node: Any, old: str, new: str) -> Any:
    if isinstance(node, dict):
        return {key: _rewrite_interpolations(value, old, new) for key, value in node.items()}
    if isinstance(node, list):
        return [_rewrite_interpolations(value, old, new) for value in node]
    return node.replace(old, new) if isinstance(node, str) else node


def inherit_architecture(cfg: DictConfig, stored: dict[str, Any], origin: str, *, trust: bool) -> None:
    """Replace the model of `cfg` with the detector of a checkpoint, for fine-tuning.

    Args:
        cfg: the recipe, which is modified in place.
        stored: the checkpoint's primitive config. It may be untrusted, so only numbers are copied besides the detector.
        origin: the checkpoint's path or URL.
        trust: allow any `_target_` and any resolver in `stored`.
    """
    if not isinstance(stored.get("model"), dict):
        raise UserError(f"{origin}: has no model config. Pass one with --config-file.")
    if not trust and (unsafe := [*find_untrusted_targets(stored["model"]), *find_resolver_calls(stored["model"])]):
        raise UserError(
            f"{origin}: the model config calls {format_truncated_list(unsafe)}, which could run any code. "
            "Pass a config with --config-file or, if you trust the file's author, pass train.trust_checkpoint=True."
        )
    trained_cfg = DictConfig(stored)
    restore_derivable_markers(trained_cfg)
    model: Any = OmegaConf.to_container(trained_cfg.model)
    cfg.model = unwrap_detector(model) | {"num_classes": derivable(cfg.model.num_classes)}

    for key in _ARCHITECTURE_KEYS:
        if isinstance(value := OmegaConf.select(trained_cfg, key), bool | int | float):
            OmegaConf.update(cfg, key, value)
    if isinstance(size := OmegaConf.select(trained_cfg, "dataloader.image_size"), int):  # the anchors assume it
        size = min(size, _MAX_ZOO_IMAGE_SIZE) if origin.startswith(ZOO_SCHEME) else size
        cfg.dataloader.image_size = size if is_explicit(cfg, "dataloader.image_size") else derivable(size)
    if origin.startswith(ZOO_SCHEME) and OmegaConf.select(cfg, "model.assigner.switch_at"):
        cfg.model.assigner.switch_at = 0.0  # a trained head needs no warm-up assigner
    cfg.optimizer.lr = derivable(min(cfg.optimizer.lr, _compute_max_lr(trained_cfg, cfg.train.recipe.batch_size)))


def _compute_max_lr(trained_cfg: DictConfig, batch_size: int) -> float:
    """Return the highest AdamW rate at `batch_size`. The recipe's rate is for a new head, and harms a trained one."""
    if not builds_adam(trained_cfg.get("optimizer")):
        return _MAX_LR_AFTER_SGD
    lr, base_batch_size = (OmegaConf.select(trained_cfg, key) for key in ("optimizer.lr", "train.recipe.batch_size"))
    if not all(isinstance(value, int | float) and value > 0 for value in (lr, base_batch_size)):
        return math.inf
    scaled_lr = lr * math.sqrt(batch_size / base_batch_size)
    return float(f"{scaled_lr:.6g}")  # rounded, so that a resumed run derives exactly the same value
