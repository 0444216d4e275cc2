"""A detector's top-k boxes in static shapes, and the NMS that remains to be applied to them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from align_det.batch import ImageBatch
from align_det.errors import UserError
from align_det.modeling.meta_arch.base import DetectionModel
from align_det.modeling.meta_arch.dense_detector import DenseDetector
from align_det.modeling.meta_arch.rank_detr import RankDETR
from align_det.ops.boxes import batched_gather, cxcywh_to_xyxy


@dataclass(frozen=True)
class NMSConfig:
    """The parameters of class-wise NMS."""

    iou: float  # a box suppresses a lower-scoring box of its class above this IoU
    clip: bool  # whether boxes are clipped to the image before they are compared


def get_nms_config(model: DetectionModel) -> NMSConfig | None:
    """Return the NMS to apply to the outputs of `predict_top_k`, or None for a DETR."""
    if isinstance(model, DenseDetector):
        return NMSConfig(model.postprocessor.nms_threshold, model.postprocessor.clip_for_nms)
    if isinstance(model, RankDETR):
        return None
    raise UserError(
        "Static-shape export supports only dense detectors and DETRs, but this model has data-dependent shapes. "
        "Export it without --size."
    )


def predict_top_k(model: DetectionModel, images: ImageBatch) -> tuple[Tensor, Tensor, Tensor]:
    """Return (B, M, 4) boxes, (B, M) scores and (B, M) classes by descending score. `model.limits` determines M."""
    if isinstance(model, DenseDetector):
        return model.postprocessor.select_top_k(model.outputs(images), model.limits.max_candidates)
    logits, boxes = model.outputs(images)
    num_classes, flat_logits = logits.shape[2], logits.flatten(1)
    top_logits, pairs = flat_logits.topk(min(model.limits.max_detections, flat_logits.shape[1]))
    queries = pairs // num_classes
    boxes = cxcywh_to_xyxy(batched_gather(boxes, queries)) * torch.cat([images.sizes] * 2, dim=1).unsqueeze(1).float()
    return boxes, top_logits.sigmoid(), pairs - queries * num_classes
