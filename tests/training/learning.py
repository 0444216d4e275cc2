"""Small configs of each method that learn the digit scenes from random weights in seconds."""

import torch
from detectron2.config import LazyCall as L
from detectron2.solver import WarmupParamScheduler
from fvcore.common.param_scheduler import CosineParamScheduler

from align_det import get_config
from align_det.config import add_teacher
from align_det.data.datasets.digits import write_digit_scenes
from align_det.engine.optimizer import build_parameter_groups
from align_det.modeling import build_resnet


def write_scenes(directory):
    write_digit_scenes(directory, train_images=600, val_images=40, size=64, heights=(20, 30), num_classes=3)


def _build_small_config(name, max_iter):
    """Return the config `name` with a narrow, shallow backbone and a short schedule."""
    cfg = get_config(name)
    cfg.model.backbone.update(bottom_up=L(build_resnet)(depth=10, width=16, norm="BN", freeze_at=0), out_channels=32)
    cfg.model.pixel_std = [58.0] * 3
    cfg.dataloader.image_size = 64
    cfg.dataloader.train.update(augmentations=cfg.dataloader.test.augmentations, total_batch_size=8)
    cfg.optimizer = L(torch.optim.AdamW)(
        params=L(build_parameter_groups)(base_lr="${..lr}", backbone_lr_factor=1.0),
        lr=6e-3,
        betas=(0.8, 0.9),
        fused=True,
    )
    cosine = L(CosineParamScheduler)(start_value=1.0, end_value=0.05)
    cfg.lr_multiplier = L(WarmupParamScheduler)(scheduler=cosine, warmup_length=0.1, warmup_factor=0.01)
    cfg.train.update(init_checkpoint="", device="cpu", seed=0, max_iter=max_iter, eval_period=0, max_gradient_norm=10.0)
    cfg.train.amp.enabled, cfg.train.checkpointer.period = False, 0
    return cfg


def _build_dense_config(name, max_iter):
    cfg = _build_small_config(name, max_iter)
    cfg.model.head.update(num_convs=1, norm_groups=None)
    cfg.model.head.anchors.sizes = [3.0]
    cfg.model.criterion.box_weight = 0.5  # classification is harder than localization here
    return cfg


def build_ota_config():
    cfg = _build_dense_config("ota_fcos_R50_1x", 240)
    cfg.model.head.box_coder.activation = "exp"
    return cfg


def build_tood_config():
    cfg = _build_dense_config("tood_R50_1x", 200)
    cfg.model.head.update(norm_groups=4, score_map_bias=0.0)
    return cfg


def build_augfpn_config():
    cfg = _build_dense_config("augfpn_retinanet_R50_1x", 200)
    cfg.model.head.anchors.aspect_ratios = [1.4]
    cfg.model.auxiliary.hidden_size = 32
    cfg.model.proposal_sampler.update(locations_per_level=10, max_proposals=10, rois_per_image=4)
    return cfg


def build_rank_detr_config():
    cfg = _build_small_config("rank_detr_R50_12ep", 320)
    cfg.model.backbone.norm_groups = 4
    cfg.model.encoder.update(num_layers=1, hidden_size=32, heads=2, points=2)
    cfg.model.decoder.update(num_layers=2, hidden_size=64, heads=2, points=2, num_queries=10, extra_queries=20)
    cfg.model.one2many_copies, cfg.model.criterion.class_weight = 3, 8.0
    return cfg


def build_consistent_teacher_config():
    cfg = _build_dense_config("fam3d_R50_1x", 240)
    add_teacher(cfg.model, cfg.dataloader, cfg.train)
    cfg.model.update(burn_in=0.7, ema_span=0.05)
    cfg.dataloader.labeled_percent = 50
    cfg.dataloader.train.unlabeled_batch_size = 4
    return cfg


METHODS = [
    build_ota_config,
    build_tood_config,
    build_augfpn_config,
    build_rank_detr_config,
    build_consistent_teacher_config,
]
