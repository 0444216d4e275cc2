"""Rank-DETR on H-DETR, and the functions that derive its variants."""

from detectron2.config import LazyCall as L

from align_det.assignment import HungarianMatcher
from align_det.config import derivable
from align_det.losses import QueryCriterion
from align_det.modeling import (
    ChannelMapper,
    DeformableEncoder,
    Denoiser,
    Proposer,
    RankDecoder,
    RankDETR,
    SwinTransformer,
    TopKSelector,
    build_resnet,
)

from ..inputs import torchvision

_shape = {"num_classes": "${..num_classes}", "channels": "${..backbone.out_channels}"}

model = L(RankDETR)(
    backbone=L(ChannelMapper)(bottom_up=L(build_resnet)(depth=50, freeze_at=1), out_channels=256),
    encoder=L(DeformableEncoder)(channels=_shape["channels"], num_layers=6),
    proposer=L(Proposer)(**_shape),
    decoder=L(RankDecoder)(
        **_shape,
        num_layers=6,
        num_queries=derivable(300),
        extra_queries=1500,
        rank_adaptive_head=True,
        query_rank_layer=True,
    ),
    matcher=L(HungarianMatcher)(high_order_from=0.75),
    criterion=L(QueryCriterion)(class_loss="giou_aware"),
    postprocessor=L(TopKSelector)(max_detections=derivable(300)),
    num_classes=derivable(80),
    **torchvision,
)


def remove_ranking(model):
    """Disable the paper's four components."""
    model.decoder.update(rank_adaptive_head=False, query_rank_layer=False)
    model.criterion.class_loss = "focal"
    model.matcher.high_order_from = None


def use_dino_variant(model):
    model.proposer.class_agnostic = False
    model.decoder.update(form="dino", num_queries=derivable(900), extra_queries=0)
    model.denoiser = L(Denoiser)(**_shape)
    model.criterion.class_weight = 1.0


def use_swin(model, train, size):
    width, blocks, weights = {"tiny": (96, 6, "ms_in1k"), "large": (192, 18, "ms_in22k")}[size]
    heads = [width // 32 * 2**stage for stage in range(4)]
    model.backbone.bottom_up = L(SwinTransformer)(width=width, depths=[2, 2, blocks, 2], heads=heads, drop_path=0.2)
    model.encoder.activation_checkpointing = model.decoder.activation_checkpointing = True
    train.init_checkpoint = f"timm://swin_{size}_patch4_window7_224.{weights}"
