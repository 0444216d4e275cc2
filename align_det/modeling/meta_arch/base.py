"""The interface of every detector, the base class of dense detectors and DETRs, and the terms of a training loss."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import torch
from detectron2.config import CfgNode
from detectron2.modeling import Backbone, detector_postprocess
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn

from align_det.batch import Batch, ImageBatch, PaddingPolicy, Sample, to_device
from align_det.errors import UserError, check_choice
from align_det.modeling.layers import ConvNorm, DeformableConvNorm
from align_det.modeling.roles import ClassRows, collect_class_rows, is_valid_path
from align_det.structures import Candidates, tensor_dataclass
from align_det.utils.events import collect_scalars


@dataclass(frozen=True)
class Limits:
    """The limits that a model's post-processing applies."""

    max_detections: int  # per image
    min_score: float = 0.0
    max_candidates: int = 0  # per pyramid level, before NMS; 0 if the model has no such limit


@tensor_dataclass
class Selection:
    """Detections in static shapes: M slots for each of B images, sorted by descending score."""

    boxes: Tensor  # (B, M, 4)
    scores: Tensor  # (B, M)
    classes: Tensor  # (B, M)
    valid_mask: Tensor  # (B, M): the slots that hold a detection
    is_complete: Tensor  # (B,): false if the static shapes were too small for the image

    def to_instances(self, index: int, size: tuple[int, int]) -> Instances:
        """Return the detections of image `index`, whose `size` is (height, width)."""
        keep = self.valid_mask[index].nonzero().squeeze(1)
        boxes, scores, classes = (values[index, keep] for values in (self.boxes, self.scores, self.classes))
        return Instances(size, pred_boxes=Boxes(boxes), scores=scores, pred_classes=classes)


class DetectionModel(nn.Module, ABC):
    """A detector that maps a Batch to losses and an ImageBatch to detections. It also has Detectron2's interface."""

    num_classes: int
    input_format: str  # "RGB" or "BGR"
    # The modules and settings that inference does not use. Each path is valid in both the model and its config.
    training_only: tuple[str, ...] = ("backbone.bottom_up.freeze_at",)
    # The paths in `training_only` that a replaceable component may lack. Every other path must exist.
    optional_paths: tuple[str, ...] = training_only
    # Whether a TeacherHook must still be attached, and the fraction of training that its EMA spans.
    needs_teacher_hook: bool = False
    ema_span: float
    # Whether `losses` and `outputs` synchronize with the host only through `align_det.ops.host`.
    is_replayable: bool = True
    # The (batch size, height, width) of a model that was exported with static shapes.
    static_input_shape: tuple[int, int, int] | None = None

    @abstractmethod
    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return the weighted scalar losses of `batch`, which must be on the model's device."""

    @abstractmethod
    def outputs(self, images: ImageBatch) -> Any:
        """Return the network's raw predictions, before post-processing."""

    @abstractmethod
    def detections(self, outputs: Any, sizes: Tensor) -> list[Instances]:
        """Return each image's detections by descending score, in input pixels and not necessarily clipped.

        Args:
            outputs: the result of `outputs`.
            sizes: (B, 2) width and height of each image.
        """

    def selection(self, outputs: Any, sizes: Tensor) -> Selection | None:
        """Return `detections` in static shapes without a host-device sync, or None if that is unsupported."""
        return None

    @property
    def selection_settings(self) -> Hashable:
        """A cache key that changes whenever the behavior of `selection` does."""
        return self.limits, repr(getattr(self, "postprocessor", None))

    def get_candidates(self, outputs: Any, sizes: Tensor) -> list[Candidates] | None:
        """Return each image's predictions before thresholding and NMS, or None if that is unsupported."""
        return None

    @property
    @abstractmethod
    def limits(self) -> Limits:
        """The limits that `detections` applies."""

    @abstractmethod
    def set_limits(self, limits: Limits) -> None:
        """Apply `limits` to all subsequent calls."""

    @property
    @abstractmethod
    def size_divisibility(self) -> int:
        """The number that the padded height and width must be multiples of."""

    @abstractmethod
    def compilable_parts(self) -> list[nn.Module]:
        """Return the modules that `torch.compile` can compile as a full graph and speeds up."""

    def check_training_only(self) -> None:
        """Raise UserError if a path in `training_only` does not exist, as it would after a rename."""
        for path in self.training_only:
            if path not in self.optional_paths and not is_valid_path(self, path):
                raise UserError(
                    f"{type(self).__name__}.training_only lists {path!r}, which is neither an attribute nor a "
                    "constructor argument. Correct the path, or remove it."
                )

    def get_class_rows(self) -> dict[str, ClassRows]:
        """Return the layout of each layer or tensor that has per-class rows, by path."""
        return collect_class_rows(self)

    def copies(self) -> dict[str, "DetectionModel"]:
        """Return the student and teacher by attribute name. The result is empty for a single detector."""
        return {}

    @property
    def predictor(self) -> "DetectionModel":
        """The single detector that runs inference."""
        return self

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def strip_for_inference(self, device: torch.device, dtype: torch.dtype) -> None:
        """Irreversibly remove the training-only weights, fold the norms, and cast the kernels as autocast would."""
        modules = dict(self.named_modules())
        for path in self.training_only:
            if path in modules and list(modules[path].parameters()):
                parent, _, name = path.rpartition(".")
                setattr(modules[parent], name, None)
        for module in self.modules():
            if isinstance(module, ConvNorm):
                module.fold_norm()
        self.eval().requires_grad_(False).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        for module in self.modules():
            if isinstance(module, nn.Conv2d) and not isinstance(module, DeformableConvNorm):
                module.weight.data = module.weight.data.to(dtype)

    # Detectron2's interface

    def forward(self, samples: Sequence[Sample]) -> dict[str, Tensor] | list[dict[str, Any]]:
        """Return the losses in training mode, and otherwise the detections at each image's original size."""
        if self.training:
            return self.loss(samples)
        with torch.no_grad():
            images = self.collate_images(samples)
            outputs = self.outputs(images)
            detections, candidates = self.detections(outputs, images.sizes), self.get_candidates(outputs, images.sizes)
        results = []
        for index, (sample, instances) in enumerate(zip(samples, detections, strict=True)):
            results.append({"instances": rescale_to_original(instances, sample)})
            if candidates is not None:
                results[-1]["candidates"] = candidates[index]
        return results

    def loss(self, samples: Sequence[Sample]) -> dict[str, Tensor]:
        """Return the losses of labeled samples, in training or evaluation mode."""
        return self.losses(self.collate(samples))

    @torch.no_grad()
    def predict(self, samples: Sequence[Sample]) -> list[Instances]:
        """Return the detections in the pixels of the input images, without rescaling them to the original size."""
        images = self.collate_images(samples)
        return self.detections(self.outputs(images), images.sizes)

    def collate(self, samples: Sequence[Sample]) -> Batch:
        """Collate `samples` on the model's device, with minimal padding."""
        return to_device(Batch.from_samples(samples, PaddingPolicy(self.size_divisibility)), self.device)

    def collate_images(self, samples: Sequence[Sample]) -> ImageBatch:
        """Collate the images of `samples` on the model's device, with minimal padding."""
        images = [sample["image"] for sample in samples]
        padded_size = PaddingPolicy(self.size_divisibility).get_padded_size(images)
        return to_device(ImageBatch.from_tensors(images, padded_size), self.device)


def get_original_size(sample: Sample) -> tuple[int, int]:
    """Return the (height, width) of the sample's image before resizing."""
    return sample.get("height", sample["image"].shape[1]), sample.get("width", sample["image"].shape[2])


def rescale_to_original(instances: Instances, sample: Sample) -> Instances:
    """Rescale `instances` from the sample's input size to its original size, clip them, and drop empty boxes."""
    return detector_postprocess(instances, *get_original_size(sample))


class BaseDetector(DetectionModel):
    """A detector that normalizes its input and runs a backbone with a feature pyramid.

    Args:
        backbone: includes the neck. Its `output_shape()` lists the pyramid levels, finest first.
        num_classes: number of foreground classes.
        pixel_mean, pixel_std: per channel, in the order of `input_format`, on a scale of 0 to 255.
        input_format: "RGB" or "BGR".
    """

    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(
        self,
        *,
        backbone: Backbone,
        num_classes: int,
        pixel_mean: Sequence[float],
        pixel_std: Sequence[float],
        input_format: str,
    ) -> None:
        super().__init__()
        check_choice("model.input_format", input_format, ["RGB", "BGR"])
        self.backbone = backbone
        self.num_classes = num_classes
        self.input_format = input_format
        self.register_buffer("pixel_mean", torch.tensor(list(pixel_mean)).view(3, 1, 1).float(), persistent=False)
        self.register_buffer("pixel_std", torch.tensor(list(pixel_std)).view(3, 1, 1).float(), persistent=False)

    @property
    def size_divisibility(self) -> int:
        return max(self.backbone.size_divisibility, 1)

    def extract_features(self, images: ImageBatch) -> dict[str, Tensor]:
        """Return all backbone outputs, which may include more than the pyramid levels."""
        return self.backbone(images.normalize(self.pixel_mean, self.pixel_std))

    def get_pyramid_levels(self, features: dict[str, Tensor]) -> list[Tensor]:
        """Select the pyramid levels from `features`, finest first."""
        return [features[name] for name in self.backbone.output_shape()]


def get_yacs_detector_args(cfg: CfgNode) -> dict[str, Any]:
    """Read BaseDetector's arguments, except `backbone`, from Detectron2's standard yacs keys."""
    return {
        "num_classes": cfg.MODEL.RETINANET.NUM_CLASSES,
        "pixel_mean": cfg.MODEL.PIXEL_MEAN,
        "pixel_std": cfg.MODEL.PIXEL_STD,
        "input_format": cfg.INPUT.FORMAT,
    }


def get_yacs_postprocessor_args(cfg: CfgNode) -> dict[str, Any]:
    """Read the arguments common to all post-processors from Detectron2's standard yacs keys."""
    return {"score_threshold": cfg.MODEL.RETINANET.SCORE_THRESH_TEST, "max_detections": cfg.TEST.DETECTIONS_PER_IMAGE}


@tensor_dataclass
class LossTerm:
    """One term of the training loss: a detector's losses on one kind of data. The engine accumulates each term."""

    detector: DetectionModel
    prefix: str = ""  # of the loss names
    weight: Tensor | None = None
    is_logged: bool = True  # whether the scalars that it emits are logged

    def compute_losses(self, batch: Batch) -> dict[str, Tensor]:
        with nullcontext() if self.is_logged else collect_scalars():
            losses = self.detector.losses(batch)
        return {self.prefix + name: x if self.weight is None else self.weight * x for name, x in losses.items()}


LossPlan = list[tuple[LossTerm, Sequence[Batch]]]  # each term with the micro-batches of its batch


@runtime_checkable
class _MultiTermModel(Protocol):
    def build_loss_plan(self, micro_batches: Sequence[Batch]) -> LossPlan: ...


def get_loss_plan(model: DetectionModel, micro_batches: Sequence[Batch]) -> LossPlan:
    """Return the loss terms of one iteration. A single detector has one term."""
    if isinstance(model, _MultiTermModel):
        return model.build_loss_plan(micro_batches)
    return [(LossTerm(model), micro_batches)]
