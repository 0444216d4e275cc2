"""AugFPN's consistent supervision (Guo et al., 2020), and its RoI sampler for dense detectors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from detectron2.layers import ShapeSpec
from detectron2.modeling.roi_heads import MaskRCNNConvUpsampleHead, select_foreground_proposals
from detectron2.modeling.sampling import subsample_labels
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn

from align_det.modeling.layers import init_normal, init_xavier
from align_det.modeling.necks.fpn import get_laterals
from align_det.modeling.postprocess import PostProcessor
from align_det.modeling.roi.pooling import pool_all_levels
from align_det.modeling.roles import ClassRows
from align_det.ops.boxes import compute_anchor_deltas, iou
from align_det.ops.host import can_sync, device_constant, on_host
from align_det.ops.tracing import get_image_shapes
from align_det.structures import DensePredictions, SampledRoIs, Targets

_BOX_POOLER_RESOLUTION, _MASK_POOLER_RESOLUTION = 7, 14
_DELTA_WEIGHTS = (10, 10, 5, 5)


class ConsistentSupervision(nn.Module):
    """Supervise every unfused lateral with one shared RoI head, which narrows the semantic gap between the levels.

    It runs in training only. Each level adds lambda * (cross-entropy + smooth L1 on the positives) / R to the
    detector's loss, for R RoIs. All levels go through the head in one batch.

    Args:
        num_classes: K, the number of foreground classes.
        channels: channels of the laterals.
        hidden_size: width of the two fully connected layers.
        loss_weight: lambda, the weight of each level's losses.
        masks: add a mask head, for Mask R-CNN.
        legacy_alignment: pool with a half-cell offset, as the official code does.
    """

    class_layers: ClassVar = {"class_output": ClassRows(background=1), "box_output": ClassRows(per_class=4)}

    def __init__(
        self,
        *,
        num_classes: int,
        channels: int = 256,
        hidden_size: int = 1024,
        loss_weight: float = 0.25,
        masks: bool = False,
        legacy_alignment: bool = False,
    ) -> None:
        super().__init__()
        self.num_classes, self.loss_weight, self.legacy_alignment = num_classes, loss_weight, legacy_alignment
        self.fc1 = init_xavier(nn.Linear(channels * _BOX_POOLER_RESOLUTION**2, hidden_size))
        self.fc2 = init_xavier(nn.Linear(hidden_size, hidden_size))
        self.class_output = init_normal(nn.Linear(hidden_size, num_classes + 1))  # the background is last
        self.box_output = init_normal(nn.Linear(hidden_size, 4 * num_classes), std=0.001)
        self.mask_head = None
        if masks:
            shape = ShapeSpec(channels=channels, height=_MASK_POOLER_RESOLUTION, width=_MASK_POOLER_RESOLUTION)
            self.mask_head = MaskRCNNConvUpsampleHead(shape, num_classes=num_classes, conv_dims=[channels] * 5)

    def forward(
        self, features: Mapping[str, Tensor], rois: SampledRoIs, proposals: list[Instances] | None = None
    ) -> dict[str, Tensor]:
        """Return the weighted losses of each level.

        Args:
            features: a `FeaturePyramid`'s output, including its laterals.
            rois: the sampled RoIs, possibly empty.
            proposals: the same RoIs as labeled by Detectron2's ROI heads. Only the mask head requires them.
        """
        laterals = get_laterals(features)
        terms = self._compute_box_losses(laterals, rois)
        if self.mask_head is not None:
            positives, _ = select_foreground_proposals(proposals, self.num_classes)
            pooled = self._pool_regions(laterals, SampledRoIs.from_instances(positives), _MASK_POOLER_RESOLUTION)
            terms["loss_mask"] = _compute_mask_loss(self.mask_head.layers(pooled).float(), positives, len(laterals))
        return {
            f"{name}_level{level}": self.loss_weight * loss
            for name, per_level in terms.items()
            for level, loss in enumerate(per_level)
        }

    def predict_boxes(self, laterals: Mapping[int, Tensor], rois: SampledRoIs) -> tuple[Tensor, Tensor]:
        """Return (levels, R, K + 1) logits and (levels, R, K, 4) deltas."""
        pooled = self._pool_regions(laterals, rois, _BOX_POOLER_RESOLUTION)
        hidden = F.relu_(self.fc1(pooled.flatten(1)))
        hidden = F.relu_(self.fc2(hidden))
        shape = len(laterals), len(hidden) // len(laterals)
        logits, deltas = self.class_output(hidden).float(), self.box_output(hidden).float()
        return logits.view(*shape, self.num_classes + 1), deltas.view(*shape, self.num_classes, 4)

    def _compute_box_losses(self, laterals: Mapping[int, Tensor], rois: SampledRoIs) -> dict[str, Tensor]:
        logits, deltas = self.predict_boxes(laterals, rois)
        roi_indices = torch.arange(len(rois.classes), device=logits.device)
        class_losses = -logits.log_softmax(-1)[:, roi_indices, rois.classes]  # (levels, R)

        is_foreground = rois.valid_mask & (rois.classes < self.num_classes)
        predicted = deltas[:, roi_indices, rois.classes.where(is_foreground, 0)]  # (levels, R, 4)
        gt_deltas = compute_anchor_deltas(rois.boxes, rois.gt_boxes).where(is_foreground.unsqueeze(1), 0)
        targets = gt_deltas * device_constant(_DELTA_WEIGHTS, gt_deltas.dtype, gt_deltas.device)
        box_losses = F.smooth_l1_loss(predicted, targets.expand_as(predicted), reduction="none", beta=1.0).sum(-1)

        num_rois = rois.valid_mask.sum().clamp(min=1)
        return {
            "loss_cls": class_losses.where(rois.valid_mask, 0).sum(1) / num_rois,
            "loss_reg": box_losses.where(is_foreground, 0).sum(1) / num_rois,
        }

    def _pool_regions(self, laterals: Mapping[int, Tensor], rois: SampledRoIs, size: int) -> Tensor:
        """Return (levels * R, C, size, size) RoI features."""
        levels, strides = list(laterals.values()), list(laterals)
        pooler_boxes = torch.cat([rois.image_indices.unsqueeze(1), rois.boxes], dim=1)
        return torch.cat(pool_all_levels(levels, strides, pooler_boxes, size, legacy_alignment=self.legacy_alignment))


@dataclass(frozen=True)
class ProposalSampler:
    """Use a dense detector's detections as class-agnostic proposals, and label and sample them as Fast R-CNN does.

    Args:
        locations_per_level: number of top-scoring locations kept per level, each with all its classes.
        score_threshold: a proposal's score must exceed this.
        nms_threshold: IoU threshold of the class-wise NMS.
        max_proposals: maximum number of proposals per image after NMS.
        positive_iou: minimum IoU of a positive with a ground-truth box. The other proposals are background.
        rois_per_image: number of RoIs sampled from an image's proposals and ground-truth boxes.
        positive_share: maximum fraction of positives among them.
    """

    locations_per_level: int = 2000
    score_threshold: float = 0.01
    nms_threshold: float = 0.7
    max_proposals: int = 1000
    positive_iou: float = 0.5
    rois_per_image: int = 512
    positive_share: float = 0.25

    @on_host
    def __call__(self, predictions: DensePredictions, targets: Targets) -> SampledRoIs:
        proposals = self.generate_proposals(predictions, get_image_shapes(targets.image_sizes))
        num_classes = predictions.logits.shape[-1]
        images = zip(proposals, targets.to_instances(), strict=True)
        rois = [self.sample_rois(detections.pred_boxes, gt, num_classes) for detections, gt in images]
        fixed_length = None if can_sync(targets.boxes) else len(rois) * self.rois_per_image
        return SampledRoIs.from_instances(rois, fixed_length)

    def generate_proposals(
        self, predictions: DensePredictions, image_sizes: Sequence[tuple[int, int]]
    ) -> list[Instances]:
        """Return each image's proposals, sorted by descending score and clipped to the image."""
        postprocessor = PostProcessor(
            score_threshold=self.score_threshold,
            pairs_per_level=self.locations_per_level,
            nms_threshold=self.nms_threshold,
            max_detections=self.max_proposals,
            fusion="product",
            choose_locations=True,
            clip_for_nms=True,
            drop_empty_boxes=True,
        )
        proposals = postprocessor(predictions, image_sizes)
        for image in proposals:
            image.pred_boxes.clip(image.image_size)
        return proposals

    def sample_rois(self, proposals: Boxes, gt: Instances, num_classes: int) -> Instances:
        """Sample RoIs from the ground truth and the proposals, positives first. Background has class `num_classes`."""
        gt_boxes = gt.gt_boxes.tensor
        boxes = torch.cat([gt_boxes, proposals.tensor])
        gt_indices = torch.arange(len(gt_boxes), device=boxes.device)
        matched = torch.cat([gt_indices, self.match_proposals(gt_boxes, proposals.tensor)])

        classes = torch.cat([gt.gt_classes, gt.gt_classes.new_full((1,), num_classes)])[matched]
        targets = torch.cat([gt_boxes, gt_boxes.new_zeros(1, 4)])[matched]
        sampled = subsample_labels(classes, self.rois_per_image, self.positive_share, num_classes)
        rois = Instances(gt.image_size, proposal_boxes=Boxes(boxes), gt_boxes=Boxes(targets), gt_classes=classes)
        return rois[torch.cat([indices.sort().values for indices in sampled])]

    def match_proposals(self, gt_boxes: Tensor, proposals: Tensor) -> Tensor:
        """Return each proposal's box index, or `len(gt_boxes)` for background. IoU ties go to the lowest index."""
        ious = iou(gt_boxes.unsqueeze(1), proposals)  # (G, proposals)
        if len(proposals):
            # A box's best proposals are matched to it even if they overlap another box more. The last box wins.
            is_best_match = (ious == ious.amax(1, keepdim=True)) & (ious >= self.positive_iou)
            priority = 2.0 + torch.arange(len(gt_boxes), device=proposals.device).unsqueeze(1)
            ious = torch.where(is_best_match, priority, ious)
        # The background's row comes last, so it loses a tie.
        background = proposals.new_full((1, len(proposals)), self.positive_iou)
        return torch.cat([ious, background]).argmax(0)


def _compute_mask_loss(logits: Tensor, positives: Sequence[Instances], num_levels: int) -> Tensor:
    """Compute each level's mean cross-entropy on the ground-truth class's mask. The targets are rasterized once."""
    classes, size = torch.cat([image.gt_classes for image in positives]), logits.shape[-1]
    logits = logits.unflatten(0, (num_levels, len(classes)))[:, torch.arange(len(classes)), classes]
    if not len(classes):
        return logits.sum((1, 2, 3))  # zeros that keep every parameter in the autograd graph
    masks = [image.gt_masks.crop_and_resize(image.proposal_boxes.tensor, size) for image in positives if len(image)]
    targets = torch.cat(masks).to(logits).expand_as(logits)
    return F.binary_cross_entropy_with_logits(logits, targets, reduction="none").mean((1, 2, 3))
