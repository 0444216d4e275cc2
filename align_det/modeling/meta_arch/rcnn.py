"""DetectionModel implementations for Detectron2's R-CNN, and for any model that has only Detectron2's interface."""

from collections.abc import Sequence
from typing import Any, Self

from detectron2.modeling import GeneralizedRCNN
from detectron2.structures import ImageList, Instances
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from align_det.batch import Batch, ImageBatch, Sample
from align_det.errors import UserError
from align_det.modeling.layers import replace_convolutions
from align_det.modeling.meta_arch.base import DetectionModel, Limits
from align_det.ops.tracing import get_image_shapes

# In the order of the fields of `Limits`.
_RETINANET_LIMIT_ATTRIBUTES = ("max_detections_per_image", "test_score_thresh", "test_topk_candidates")


class RCNN(DetectionModel, GeneralizedRCNN):
    """GeneralizedRCNN with channels-last input, and float32 scores and boxes under autocast. Its boxes are clipped.

    `num_classes` excludes the background. The other arguments are GeneralizedRCNN's.
    """

    training_only = (*DetectionModel.training_only, "roi_heads.auxiliary")
    optional_paths = training_only  # Detectron2's own ROI heads have no auxiliary head
    is_replayable = False  # Detectron2's proposal generation and sampling synchronize with the host
    backbone: Any
    proposal_generator: Any
    roi_heads: Any
    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(self, *, num_classes: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_classes = num_classes
        for block in list(self.modules()):
            replace_convolutions(block)
        output_layers = [self.proposal_generator.rpn_head, self.roi_heads.box_predictor]
        if self.roi_heads.mask_on:
            output_layers.append(self.roi_heads.mask_head.predictor)
        for layer in output_layers:
            layer.register_forward_hook(_cast_outputs_to_float32)
        self.proposal_generator.rpn_head.register_forward_hook(_sanitize_training_outputs)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        images = self._to_image_list(batch.images)
        gt_instances = [sample["instances"] for sample in batch.to_labeled_samples()]
        features = self.backbone(images.tensor)
        proposals, proposal_losses = self.proposal_generator(images, features, gt_instances)
        _, roi_losses = self.roi_heads(images, features, proposals, gt_instances)
        return roi_losses | proposal_losses

    def outputs(self, images: ImageBatch) -> list[Instances]:
        image_list = self._to_image_list(images)
        features = self.backbone(image_list.tensor)
        proposals, _ = self.proposal_generator(image_list, features)
        return self.roi_heads(image_list, features, proposals)[0]

    def detections(self, outputs: list[Instances], sizes: Tensor) -> list[Instances]:
        return outputs  # the ROI heads post-process before they predict masks

    @property
    def limits(self) -> Limits:
        return Limits(self.roi_heads.box_predictor.test_topk_per_image, self.roi_heads.box_predictor.test_score_thresh)

    def set_limits(self, limits: Limits) -> None:
        self.roi_heads.box_predictor.test_topk_per_image = limits.max_detections
        self.roi_heads.box_predictor.test_score_thresh = limits.min_score

    @property
    def size_divisibility(self) -> int:
        return max(self.backbone.size_divisibility, 1)

    def compilable_parts(self) -> list[nn.Module]:
        return [self.backbone]

    def _to_image_list(self, images: ImageBatch) -> ImageList:
        return ImageList(images.normalize(self.pixel_mean, self.pixel_std), get_image_shapes(images.sizes))


def _cast_outputs_to_float32(layer: nn.Module, inputs: Any, outputs: Any) -> Any:
    return tree_map_only(Tensor, Tensor.float, outputs)


def _sanitize_training_outputs(layer: nn.Module, inputs: Any, outputs: Any) -> Any:
    """Prevent Detectron2 from raising on one rank only. The gradients stay non-finite, so all ranks skip the update."""
    return tree_map_only(Tensor, lambda x: x.nan_to_num().clamp(-1e6, 1e6), outputs) if layer.training else outputs


def as_detection_model(model: nn.Module) -> DetectionModel:
    """Return `model` with its declarations checked, or an adapter if it has only Detectron2's interface."""
    if not isinstance(model, DetectionModel):
        return Detectron2ModelAdapter(model)
    model.check_training_only()
    return model


class Detectron2ModelAdapter(DetectionModel):
    """Adapt a model that takes lists of samples. It shares the model's module tables, so state-dict keys are kept."""

    is_replayable = False
    model: Any

    def __init__(self, model: Any) -> None:
        super().__init__()
        missing = [name for name in ("num_classes", "input_format") if not hasattr(model, name)]
        if missing:
            raise UserError(f"{type(model).__name__} must define the attribute {' and '.join(missing)}.")
        shared = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set", "num_classes", "input_format")
        vars(self).update({name: getattr(model, name) for name in shared}, model=model)

    def train(self, mode: bool = True) -> Self:
        self.model.train(mode)
        self.training = mode
        return self

    def forward(self, samples: Sequence[Sample]) -> Any:
        return self.model(samples)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        return getattr(self.model, "loss", self.model)(batch.to_labeled_samples())

    def outputs(self, images: ImageBatch) -> list[Instances]:
        samples = [{"image": image} for image in images.unpad()]
        if hasattr(self.model, "predict"):
            return self.model.predict(samples)
        return [result["instances"] for result in self.model(samples)]

    def detections(self, outputs: list[Instances], sizes: Tensor) -> list[Instances]:
        return outputs

    @property
    def limits(self) -> Limits:
        if not all(hasattr(self.model, name) for name in _RETINANET_LIMIT_ATTRIBUTES):
            names = ", ".join(_RETINANET_LIMIT_ATTRIBUTES)
            raise UserError(f"{type(self.model).__name__} must define the attributes {names} for this operation.")
        return Limits(*(getattr(self.model, name) for name in _RETINANET_LIMIT_ATTRIBUTES))

    def set_limits(self, limits: Limits) -> None:
        vars(self.model).update(zip(_RETINANET_LIMIT_ATTRIBUTES, vars(limits).values(), strict=True))

    @property
    def size_divisibility(self) -> int:
        return 1  # the model pads its own input

    def compilable_parts(self) -> list[nn.Module]:
        return [self.model.backbone] if hasattr(self.model, "backbone") else []
