"""Tiny versions of every replayable model, with batches that vary in pixels, image sizes and object counts."""

import torch

from align_det.batch import IterationBatch, PaddingPolicy
from align_det.config import apply_overrides, build_from_config, load_config
from align_det.engine.ema import TeacherHook
from align_det.engine.hooks import PeriodicCallback, PhaseHook
from align_det.engine.precision import Precision
from align_det.engine.trainer import Trainer
from tests.helpers import CPU, make_instances, make_random_boxes

_RESNET = [f"backbone.bottom_up.{x}" for x in ("depth=10", "width=8", "norm=BN", "freeze_at=0")]
_DENSE = [*_RESNET, "backbone.out_channels=16"]
_TRANSFORMER = [
    *_DENSE,
    *("backbone.norm_groups=4", "decoder.num_queries=20", "matcher.high_order_from=0.5"),
    *(f"{stack}.{x}" for stack in ("encoder", "decoder") for x in ("num_layers=2", "hidden_size=16", "heads=2")),
]
_TEACHER = [
    *(f"detector.{x}" for x in (*_DENSE, "postprocessor.score_threshold=0", "postprocessor.max_detections=6")),
    *("pseudo_filter.floor=0", "burn_in=0.5"),
]
_VIT = "name: vit_small_patch14_dinov2, layers: 1, channels: 32, options: {depth: 1, embed_dim: 16, num_heads: 1}"
_VIT_TEACHER = [
    *_TEACHER,
    f"detector.backbone.bottom_up={{_target_: align_det.modeling.ViTBackbone, {_VIT}}}",
    *("soft_labels=True", "mosaic=1.0", "ready_at=0.0"),
]
MODELS = {
    "ota": ("finetune/ota_fcos_R18", [*_DENSE, "assigner.rounds=3"]),
    "tood": ("finetune/tood_R18", [*_DENSE, "head.num_convs=1", "assigner.switch_at=0.5"]),
    "fcos": ("finetune/fcos_R18", _DENSE),
    "retinanet": ("retinanet_R50_1x", [*_DENSE, "head.num_convs=1"]),
    "augfpn": (
        "finetune/augfpn_retinanet_R18",
        [*_DENSE, "auxiliary.hidden_size=8", "proposal_sampler.rois_per_image=24"],
    ),
    "rank_detr": ("rank_detr_R50_12ep", [*_TRANSFORMER, "decoder.extra_queries=30"]),
    "rank_dino": ("finetune/rank_detr_R18", [*_TRANSFORMER, "denoiser.positives=10"]),
    "consistent_teacher": ("finetune/consistent_teacher_R18", _TEACHER),
    "vit_teacher": ("finetune/consistent_teacher_R18", _VIT_TEACHER),
}


def make_random_image(size):
    return torch.randint(256, (3, *size), dtype=torch.uint8)


def make_random_samples(wide, num_unlabeled=0):
    """Return 2 labeled and `num_unlabeled` unlabeled samples that fit 64 x 96 if `wide`, and 64 x 64 otherwise."""
    samples = []
    for index in range(2 + num_unlabeled):
        size = int(torch.randint(40, 65, ())), int(torch.randint(40, 65, ())) + 32 * wide
        count = int(torch.randint(5, ()))
        instances = make_instances(make_random_boxes(count, size, (12, 40)), torch.randint(3, (count,)), size)
        views = {
            "strong_image": make_random_image(size),
            "weak_to_strong": torch.eye(2, 3) * (1 - 0.2 * torch.rand(())),
        }
        samples.append({"image": make_random_image(size)} | ({"instances": instances} if index < 2 else views))
    return samples


def build_tiny_trainer(
    name, max_iter, *overrides, precision="fp32", micro_batch_size=None, seed=0, device=CPU, **options
):
    """Build a trainer for `MODELS[name]`. Every third batch has a different padded size."""
    config, settings = MODELS[name]
    cfg = load_config(config)
    apply_overrides(cfg, [*(f"model.{x}" for x in settings), "model.num_classes=3", *overrides])
    torch.manual_seed(0)
    model = build_from_config(cfg.model).to(device, memory_format=torch.channels_last)
    has_teacher = name.endswith("teacher")
    torch.manual_seed(seed)
    samples = [make_random_samples(wide=index % 3 > 0, num_unlabeled=2 * has_teacher) for index in range(max_iter)]
    trainer = Trainer(
        model=model,
        loader=[
            IterationBatch.from_samples(x, PaddingPolicy(model.size_divisibility, 64), micro_batch_size)
            for x in samples
        ],
        optimizer=build_from_config(cfg.optimizer, params=build_from_config(cfg.optimizer.params, model=model)),
        lr_multiplier=lambda progress: 0.1 * (1 - progress),
        precision=Precision(device, precision),
        max_gradient_norm=1.0,
        ema_decay=None if has_teacher else 0.6,
        **options,
    )
    trainer.register_hooks([PhaseHook(model), TeacherHook(model) if has_teacher else None])
    return trainer


def train_and_collect(trainer):
    """Train on all batches, and return the model, EMA and trainer states and each iteration's metrics."""
    metrics = []
    trainer.register_hooks([PeriodicCallback(1, lambda: metrics.append(trainer.metrics))])
    trainer.train(0, len(trainer.loader))
    ema_state = trainer.ema_model and trainer.ema_model.state_dict()
    return [trainer.model.state_dict(), ema_state, trainer.state_dict(), metrics]
