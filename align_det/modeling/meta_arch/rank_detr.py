"""Rank-DETR (Pu et al., 2023) and, with other components, its baselines H-DETR and DINO."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, build_backbone
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn

from align_det.assignment import HungarianMatcher
from align_det.batch import Batch, ImageBatch
from align_det.errors import UserError
from align_det.losses import QueryCriterion
from align_det.modeling.meta_arch.base import BaseDetector, Limits, get_yacs_detector_args, get_yacs_postprocessor_args
from align_det.modeling.necks.channel_mapper import ChannelMapper
from align_det.modeling.roles import ClassRows
from align_det.modeling.transformer import DeformableEncoder, Denoiser, Proposer, RankDecoder
from align_det.modeling.transformer.layers import TokenLayout, build_token_layout
from align_det.ops.boxes import batched_gather, cxcywh_to_xyxy
from align_det.ops.tracing import get_image_shapes, top_k
from align_det.structures import Candidates, QueryGroup


@dataclass(frozen=True)
class TopKSelector:
    """DETR's top-k selection of (query, class) pairs. One-to-one training leaves no duplicates for NMS to suppress.

    Args:
        max_detections: k. A query may be selected with several classes.
        score_threshold: minimum score of a detection, inclusive.
    """

    max_detections: int = 300
    score_threshold: float = 0.0

    def __call__(self, logits: Tensor, boxes: Tensor, size: tuple[int, int]) -> Instances:
        """Select one image's detections from (Q, K) `logits` and (Q, 4) `boxes`. `size` is (height, width)."""
        top_logits, pairs = top_k(logits.flatten(), self.max_detections)
        keep = (top_logits.sigmoid() >= self.score_threshold).nonzero().squeeze(1)
        top_logits, pairs = top_logits[keep], pairs[keep]
        queries, classes = pairs // logits.shape[1], pairs % logits.shape[1]
        boxes = _to_pixel_boxes(boxes[queries], size)
        return Instances(size, pred_boxes=Boxes(boxes), scores=top_logits.sigmoid(), pred_classes=classes)

    @staticmethod
    def get_candidates(logits: Tensor, boxes: Tensor, size: tuple[int, int]) -> Candidates:
        return Candidates(_to_pixel_boxes(boxes, size), lambda classes: batched_gather(logits, classes).sigmoid(), size)


def _to_pixel_boxes(boxes: Tensor, size: tuple[int, int]) -> Tensor:
    height, width = size
    x1, y1, x2, y2 = cxcywh_to_xyxy(boxes).unbind(-1)
    return torch.stack([x1 * width, y1 * height, x2 * width, y2 * height], dim=-1)


@META_ARCH_REGISTRY.register()
class RankDETR(BaseDetector):
    """A two-stage deformable DETR. It takes built components, or a yacs config that describes the ResNet.

    Args:
        encoder: encodes the feature pyramid into the memory.
        proposer: selects the decoder's initial boxes from the memory tokens.
        decoder: refines and classifies the boxes. It implements the paper's RCH and QRL.
        matcher: matches queries to ground-truth boxes. It implements the paper's HMC.
        criterion: computes the losses. It implements the paper's GCL.
        postprocessor: selects the detections from the last layer's predictions.
        denoiser: adds DINO's denoising queries in training.
        one2many_copies: number of the decoder's extra queries that are matched to each ground-truth box.
        kwargs: BaseDetector's arguments. The backbone is a ChannelMapper.
    """

    optional_paths = (
        *BaseDetector.optional_paths,
        *("encoder.activation_checkpointing", "decoder.activation_checkpointing"),
    )
    training_only = (*optional_paths, "matcher", "criterion", "denoiser", "one2many_copies")

    @configurable
    def __init__(
        self,
        *,
        encoder: DeformableEncoder,
        proposer: Proposer,
        decoder: RankDecoder,
        matcher: HungarianMatcher,
        criterion: QueryCriterion,
        postprocessor: TopKSelector = TopKSelector(),
        denoiser: Denoiser | None = None,
        one2many_copies: int = 6,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.encoder, self.proposer, self.decoder, self.denoiser = encoder, proposer, decoder, denoiser
        self.matcher, self.criterion, self.postprocessor = matcher, criterion, postprocessor
        self.one2many_copies = one2many_copies
        levels = len(self.backbone.output_shape())
        if encoder.levels != levels or decoder.levels != levels:
            raise UserError(f"Set model.encoder.levels and model.decoder.levels to the backbone's {levels} levels.")
        if denoiser is not None and (decoder.form != "dino" or decoder.extra_queries):
            raise UserError('model.denoiser requires model.decoder.form="dino" and model.decoder.extra_queries=0.')
        proposer.head.load_state_dict(decoder.heads[0].state_dict())  # all heads have the same initial weights

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        kwargs = get_yacs_detector_args(cfg)
        return kwargs | {
            "backbone": ChannelMapper(bottom_up=build_backbone(cfg), in_features=cfg.MODEL.RESNETS.OUT_FEATURES),
            "encoder": DeformableEncoder(),
            "proposer": Proposer(num_classes=kwargs["num_classes"]),
            "decoder": RankDecoder(num_classes=kwargs["num_classes"]),
            "matcher": HungarianMatcher(),
            "criterion": QueryCriterion(),
            "postprocessor": TopKSelector(**get_yacs_postprocessor_args(cfg)),
        }

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        groups = self.predict_query_groups(batch)
        return self.criterion(groups, self.matcher(groups))

    def outputs(self, images: ImageBatch) -> tuple[Tensor, Tensor]:
        """Return the last layer's (B, Q, K) logits and (B, Q, 4) boxes."""
        memory, layout = self.encode(images)
        proposals, _, _ = self.proposer(memory, layout, self.decoder.groups[-1].stop)
        logits, boxes = self.decoder(memory, layout, proposals)
        return logits[-1, :, : self.decoder.num_queries], boxes[-1, :, : self.decoder.num_queries]

    def detections(self, outputs: tuple[Tensor, Tensor], sizes: Tensor) -> list[Instances]:
        return [self.postprocessor(*image) for image in zip(*outputs, get_image_shapes(sizes), strict=True)]

    def get_candidates(self, outputs: tuple[Tensor, Tensor], sizes: Tensor) -> list[Candidates]:
        per_image = zip(*outputs, get_image_shapes(sizes), strict=True)
        return [self.postprocessor.get_candidates(*image) for image in per_image]

    @property
    def limits(self) -> Limits:
        return Limits(self.postprocessor.max_detections, self.postprocessor.score_threshold)

    def set_limits(self, limits: Limits) -> None:
        self.postprocessor = replace(
            self.postprocessor, max_detections=limits.max_detections, score_threshold=limits.min_score
        )

    def compilable_parts(self) -> list[nn.Module]:
        return [self.backbone]

    @property
    def class_layers(self) -> dict[str, ClassRows]:
        heads = {f"decoder.heads.{layer}.class_output": ClassRows() for layer in range(len(self.decoder.heads))}
        return heads | {
            "decoder.rank_biases": ClassRows(axis=1),
            "denoiser.class_codes": ClassRows(),
            "proposer.head.class_output": ClassRows(by_name=not self.proposer.class_agnostic),
        }

    def encode(self, images: ImageBatch) -> tuple[Tensor, TokenLayout]:
        """Return the (B, S, channels) memory and its token layout."""
        maps = self.get_pyramid_levels(self.extract_features(images))
        layout = build_token_layout(maps, images.sizes, (images.pixels.shape[1], images.pixels.shape[2]))
        return self.encoder(maps, layout), layout

    def predict_query_groups(self, batch: Batch) -> list[QueryGroup]:
        """Return each group of training predictions with its targets."""
        memory, layout = self.encode(batch.images)
        targets, slices = batch.targets, self.decoder.groups
        proposals, enc_logits, enc_boxes = self.proposer(memory, layout, slices[-1].stop)
        noised = None if self.denoiser is None else self.denoiser(targets)
        logits, boxes = self.decoder(memory, layout, proposals, noised)

        def build_group(role: str, queries: slice, **options: Any) -> QueryGroup:
            return QueryGroup(role, logits[:, :, queries], boxes[:, :, queries], targets, **options)

        enc_targets = targets
        if self.proposer.class_agnostic:
            enc_targets = replace(targets, classes=torch.zeros_like(targets.classes))
        groups = [build_group("one2one", slices[0]), QueryGroup("enc", enc_logits[None], enc_boxes[None], enc_targets)]
        groups += [build_group("one2many", extra, queries_per_gt=self.one2many_copies) for extra in slices[1:]]
        if noised is not None:
            groups.append(build_group("dn", slice(slices[-1].stop, None), fixed_matches=noised.matches))
        return groups
