"""The meta-architecture of all dense detectors. Shapes: B images, N locations, K classes."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from detectron2.structures import Instances
from torch import Tensor, nn

from align_det.assignment import Assigner
from align_det.batch import Batch, ImageBatch
from align_det.errors import UserError
from align_det.modeling.backbones import ViTBackbone
from align_det.modeling.backbones.timm_backbone import TOKENS
from align_det.modeling.backbones.vit import RES4_STRIDE
from align_det.modeling.heads import DenseHead
from align_det.modeling.layers import flatten_levels
from align_det.modeling.meta_arch.base import BaseDetector, Limits, Selection
from align_det.modeling.postprocess import PostProcessor
from align_det.modeling.roi import ConsistentSupervision, ProposalSampler
from align_det.modeling.roles import ClassRows
from align_det.ops.tracing import get_image_shapes
from align_det.structures import Assignment, Candidates, DensePredictions
from align_det.utils.capabilities import Capability
from align_det.utils.events import put_scalars


class ClassShortcut(nn.Module):
    """A linear classifier on a pretrained backbone's tokens, whose logits are added to the dense head's.

    A head's towers need thousands of iterations to separate classes that the backbone's last layer already separates.
    """

    class_layers: ClassVar = {"reading": ClassRows()}

    def __init__(self, *, num_classes: int, channels: int) -> None:
        super().__init__()
        self.reading = nn.Conv2d(channels, num_classes, 1, bias=False)
        nn.init.zeros_(self.reading.weight)

    def forward(self, features: Mapping[str, Tensor], strides: Mapping[str, int], anchors_per_cell: int) -> Tensor:
        """Return (B, N, K) logits. `strides` maps the name of each head level in `features` to its stride."""
        logits = self.reading(features[TOKENS]).float()
        maps: list[Tensor] = []
        for name, stride in strides.items():
            if stride <= RES4_STRIDE or not maps:
                maps.append(F.interpolate(logits, features[name].shape[2:], mode="bilinear"))
                finer, finer_stride = maps[-1], stride
            else:  # interpolation would skip tokens
                maps.append(F.avg_pool2d(finer, stride // finer_stride, ceil_mode=True))
        return flatten_levels(maps, logits.shape[1]).repeat_interleave(anchors_per_cell, dim=1)


class DenseDetector(BaseDetector):
    """A dense detector: a backbone with a feature pyramid, a head, an assigner, a criterion and a post-processor.

    Args:
        head: maps the pyramid levels to predictions.
        assigner: assigns ground-truth boxes to locations. Required only for training.
        criterion: maps the predictions, targets and assignment to losses. Required only for training.
        postprocessor: converts predictions to detections.
        class_shortcut: add a `ClassShortcut` if the backbone outputs tokens.
        auxiliary: AugFPN's auxiliary head, which supervises the pyramid's lateral features on RoIs.
        proposal_sampler: samples the RoIs for `auxiliary`.
        kwargs: BaseDetector's arguments.
    """

    training_only = (*BaseDetector.training_only, "assigner", "criterion", "auxiliary", "proposal_sampler")

    def __init__(
        self,
        *,
        head: DenseHead,
        assigner: Assigner | None,
        criterion: nn.Module | None,
        postprocessor: PostProcessor,
        class_shortcut: bool = True,
        auxiliary: ConsistentSupervision | None = None,
        proposal_sampler: ProposalSampler = ProposalSampler(),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.head = head
        self.assigner = assigner
        self.criterion = criterion
        self.postprocessor = postprocessor
        self.class_shortcut = None
        token_channels = getattr(getattr(self.backbone, "bottom_up", None), "token_channels", None)
        if class_shortcut and token_channels:
            self.class_shortcut = ClassShortcut(num_classes=self.num_classes, channels=token_channels)
        self.auxiliary = auxiliary
        self.proposal_sampler = proposal_sampler

        strides = tuple(shape.stride for shape in self.backbone.output_shape().values())
        if strides != head.anchors.strides:
            raise UserError(
                f"The backbone's strides are {list(strides)}, but the head's are {list(head.anchors.strides)}. "
                "Set model.head.anchors.strides to the backbone's."
            )
        if not isinstance(assigner, Assigner | None):
            raise UserError(f"{type(assigner).__name__} is not a dense Assigner. Use one such as ATSSAssigner.")
        for component in (assigner, criterion):
            if objection := getattr(component, "objection", lambda head: None)(head.traits):
                raise UserError(objection)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        if self.criterion is None:
            raise UserError("model.criterion is None, but training requires one, such as DenseCriterion.")
        features = self.extract_features(batch.images)
        predictions = self._run_head(features)
        assignment = self.assign(predictions, batch)
        targets = batch.targets if batch.class_scores is None else batch.all_boxes
        put_scalars(assignment.compute_statistics(targets))
        losses = self.criterion(predictions, targets, assignment)
        if self.auxiliary is not None:
            losses |= self.auxiliary(features, self.proposal_sampler(predictions, batch.targets))
        return losses

    def assign(self, predictions: DensePredictions, batch: Batch) -> Assignment:
        if self.assigner is None:
            raise UserError("model.assigner is None, but training requires one, such as ATSSAssigner.")
        assignment = self.assigner(predictions, batch.all_boxes)
        if batch.class_scores is not None:
            unfuse_scores = partial(self.postprocessor.unfuse_scores, predictions)
            return assignment.apply_soft_labels(batch.class_scores, unfuse_scores)
        if batch.ignored is None:
            return assignment
        is_ignored = torch.cat([torch.zeros_like(batch.targets.valid_mask), batch.ignored.valid_mask], dim=1)
        return assignment.mark_boxes_ignored(is_ignored)

    supports_soft_labels = Capability(losses)

    @property
    def accepts_soft_labels(self) -> bool:
        """Whether `losses`, the criterion and the post-processor all support a teacher's soft labels."""
        has_support = self.supports_soft_labels and getattr(self.criterion, "supports_soft_labels", False)
        return has_support and isinstance(self.postprocessor, PostProcessor)

    def outputs(self, images: ImageBatch) -> DensePredictions:
        return self._run_head(self.extract_features(images))

    def detections(self, outputs: DensePredictions, sizes: Tensor) -> list[Instances]:
        return self.postprocessor(outputs, get_image_shapes(sizes))

    supports_selection = Capability(detections)  # whether `selection` agrees with `detections`

    def selection(self, outputs: DensePredictions, sizes: Tensor) -> Selection | None:
        is_supported = self.supports_selection and isinstance(self.postprocessor, PostProcessor)
        return self.postprocessor.select(outputs, sizes) if is_supported else None

    def get_candidates(self, outputs: DensePredictions, sizes: Tensor) -> list[Candidates]:
        return self.postprocessor.get_candidates(outputs, get_image_shapes(sizes))

    @property
    def limits(self) -> Limits:
        postprocessor = self.postprocessor
        return Limits(postprocessor.max_detections, postprocessor.score_threshold, postprocessor.pairs_per_level)

    def set_limits(self, limits: Limits) -> None:
        self.postprocessor = replace(
            self.postprocessor,
            max_detections=limits.max_detections,
            score_threshold=limits.min_score,
            pairs_per_level=limits.max_candidates,
        )

    def compilable_parts(self) -> list[nn.Module]:
        return [module for module in (self.backbone, self.head, self.criterion) if isinstance(module, nn.Module)]

    def _run_head(self, features: dict[str, Tensor]) -> DensePredictions:
        levels = self.get_pyramid_levels(features)
        predictions = self.head(levels, self.head.anchors.get_grid(levels))
        if self.class_shortcut is None:
            return predictions
        strides = {name: shape.stride for name, shape in self.backbone.output_shape().items()}
        shortcut_logits = self.class_shortcut(features, strides, predictions.grid.anchors_per_cell)
        return replace(predictions, logits=predictions.logits + shortcut_logits)


def is_fully_convolutional(model: nn.Module) -> bool:
    """Return whether `model` has a local receptive field, so that it accepts larger inputs at the same scale.

    A DETR has a fixed number of queries and predicts normalized coordinates. An R-CNN has a fixed number of proposals.
    A ViT's cost is quadratic in the image area.
    """
    return isinstance(model, DenseDetector) and not any(isinstance(module, ViTBackbone) for module in model.modules())
