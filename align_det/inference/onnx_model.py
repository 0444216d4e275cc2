"""Exported ONNX files: their metadata, and the models that run them in ONNX Runtime on the CPU.

The settings (thresholds and limits) of a dynamic-shape graph are inputs while it runs here, and constants in the file.
"""

import json
import logging
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx
import onnxruntime
import torch
from detectron2.data import transforms as T
from detectron2.structures import Boxes, Instances
from omegaconf import DictConfig
from torch import Tensor
from torchvision.ops import clip_boxes_to_image

from align_det.batch import Batch, ImageBatch, Sample
from align_det.data import Resize
from align_det.data.image_io import WhiteLevel, validate_white_level
from align_det.errors import UserError, get_first_line
from align_det.evaluation.evaluator import NO_LIMIT
from align_det.inference.model_loading import TrainedModel
from align_det.inference.tiling import TrainedSizes
from align_det.modeling.meta_arch.base import DetectionModel, Limits, rescale_to_original
from align_det.modeling.meta_arch.static_outputs import NMSConfig
from align_det.ops.nms import class_aware_nms

METADATA_VERSION = 1
_PRIVATE_KEY = "align_det"  # metadata that only this package reads
# Maps each stored key to its field of `Limits`.
_LIMIT_FIELDS = {"max_detections": "max_detections", "min_score": "min_score", "max_candidates": "max_candidates"}

# Exported files store these names. The last ones are in the order of the fields of `Limits`.
SETTING_NAMES = ["class_thresholds", "max_outputs", "max_detections", "min_score", "max_candidates"]

logger = logging.getLogger(__name__)

Feed = dict[str, np.ndarray]  # a graph's inputs, by name
Session = Callable[[Feed], Sequence[np.ndarray]]  # returns the graph's outputs, in order
Runtime = Callable[[bytes], Session]


@dataclass(frozen=True)
class OnnxMetadata:
    """An exported file's metadata. The first five fields are public entries, which docs/export.md specifies.

    Args:
        classes: the class names, which the output `classes` indexes.
        class_thresholds: the minimum score of each class's detections.
        resizing: the `Resize` arguments of a dynamic-shape export; or the letterbox `height`, `width`, `antialias`
            and RGB `padding` of a static-shape export.
        nms: the NMS that the caller must apply to a static-shape export's outputs, if any.
        precision: the network's precision.
        white_level: the value of white in images of more than 8 bits.
        category_ids: each class's id in the training data.
        has_class_names: False if `classes` holds default names.
        limits: the model's post-processing limits, for evaluation.
        chosen_limits: the fields of `limits` that the user set.
        sizes: the training size statistics, which control tiling.
    """

    classes: list[str]
    class_thresholds: list[float]
    resizing: dict[str, Any]
    nms: NMSConfig | None
    precision: str
    white_level: WhiteLevel
    category_ids: list[Any]
    has_class_names: bool
    limits: Limits
    chosen_limits: list[str]
    sizes: TrainedSizes | None

    @property
    def has_static_shape(self) -> bool:
        return "height" in self.resizing

    def to_properties(self) -> dict[str, str]:
        """Return the ONNX metadata. Its keys are part of the file format, and independent of the field names."""
        entries = {
            "classes": self.classes,
            "class_thresholds": self.class_thresholds,
            "score_threshold": min(self.class_thresholds),
            "resizing": self.resizing,
            "nms": self.nms and {"iou": self.nms.iou, "clip": self.nms.clip},
            "precision": self.precision,
            _PRIVATE_KEY: {
                "format": METADATA_VERSION,
                "white_level": self.white_level,
                "category_ids": self.category_ids,
                "has_class_names": self.has_class_names,
                "limits": {key: getattr(self.limits, name) for key, name in _LIMIT_FIELDS.items()},
                "chosen_limits": [key for key, name in sorted(_LIMIT_FIELDS.items()) if name in self.chosen_limits],
                "sizes": self.sizes and self.sizes.to_stored(),
            },
        }
        properties = {key: json.dumps(value) for key, value in entries.items()}
        if not isinstance(self.white_level, str):
            properties["white_level"] = f"{self.white_level:g}"
        return properties

    @classmethod
    def from_properties(cls, properties: Mapping[str, str], origin: str) -> Self:
        if _PRIVATE_KEY not in properties:
            raise UserError(f"{origin}: does not describe itself as align_det's exports do. Export its run again.")
        try:
            private = json.loads(properties[_PRIVATE_KEY])
            if private["format"] != METADATA_VERSION:
                raise UserError(f"{origin}: was written by a newer align_det. Upgrade, or export its run again.")
            nms = json.loads(properties["nms"])
            metadata = cls(
                classes=json.loads(properties["classes"]),
                class_thresholds=json.loads(properties["class_thresholds"]),
                resizing=json.loads(properties["resizing"]),
                nms=nms and NMSConfig(iou=nms["iou"], clip=nms["clip"]),
                precision=json.loads(properties["precision"]),
                white_level=validate_white_level(private["white_level"]),
                category_ids=private["category_ids"],
                has_class_names=private["has_class_names"],
                limits=Limits(**{name: private["limits"][key] for key, name in _LIMIT_FIELDS.items()}),
                chosen_limits=[_LIMIT_FIELDS[key] for key in private["chosen_limits"]],
                sizes=TrainedSizes.from_stored(private["sizes"], origin),
            )
            if not len(metadata.classes) == len(metadata.class_thresholds) == len(metadata.category_ids):
                raise ValueError("classes, class_thresholds and category_ids differ in length")
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            cause = get_first_line(error)
            raise UserError(f"{origin}: its metadata cannot be read ({cause}). Export it again.") from None
        return metadata


def build_settings(class_thresholds: Sequence[float], max_outputs: int, limits: Limits) -> dict[str, np.ndarray]:
    """Build the setting inputs. The model's post-processing uses `limits`; the other two filter its detections."""
    values = [class_thresholds, max_outputs, *asdict(limits).values()]
    floats = "class_thresholds", "min_score"
    return {
        name: np.array(x, np.float32 if name in floats else np.int64)
        for name, x in zip(SETTING_NAMES, values, strict=True)
    }


def freeze_settings(adjustable: onnx.ModelProto, settings: Mapping[str, np.ndarray]) -> onnx.ModelProto:
    """Return a copy of the graph with `settings` as initializers, so that its only input is the image."""
    model = deepcopy(adjustable)
    names = [value.name for value in model.graph.input[1:]]
    model.graph.initializer.extend(onnx.numpy_helper.from_array(settings[name], name) for name in names)
    del model.graph.input[1:]
    return model


def unfreeze_settings(frozen: onnx.ModelProto) -> onnx.ModelProto:
    """Invert `freeze_settings`."""
    model = deepcopy(frozen)
    for tensor in [tensor for tensor in model.graph.initializer if tensor.name in SETTING_NAMES]:
        model.graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
        model.graph.initializer.remove(tensor)
    return model


def create_ort_session(content: bytes) -> Session:
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, torch.get_num_threads()
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    return lambda feed: session.run(None, feed)


def load_exported(file: Path, runtime: Runtime = create_ort_session) -> TrainedModel:
    """Load a dynamic-shape or static-shape file that `align-det export` wrote."""
    try:
        graph = onnx.load_from_string(file.read_bytes())
    except Exception as error:  # an OSError or a protobuf error
        cause = error.strerror if isinstance(error, OSError) else get_first_line(error)
        raise UserError(f"{file}: cannot be read as an ONNX file ({cause}).") from None
    if any(map(onnx.external_data_helper.uses_external_data, graph.graph.initializer)):
        raise UserError(f"{file}: stores its weights as external data, which align_det's exports never do.")
    return build_trained_model(graph, str(file), runtime)


def build_trained_model(graph: onnx.ModelProto, origin: str, runtime: Runtime = create_ort_session) -> TrainedModel:
    """Wrap a graph that has align_det's metadata as a `TrainedModel`. `origin` names it in errors."""
    metadata = OnnxMetadata.from_properties({entry.key: entry.value for entry in graph.metadata_props}, origin)
    try:
        model = (StaticShapeModel if metadata.has_static_shape else DynamicShapeModel)(graph, metadata, runtime)
    except Exception as error:  # each runtime defines its own exception types
        raise UserError(f"{origin}: cannot be loaded ({get_first_line(error)}).") from None
    data = {"image_size": model.short_side, "masks": len(graph.graph.output) > 3, "source": None}
    return TrainedModel(
        model=model.eval(),
        cfg=DictConfig({"dataloader": data | {"test": {"dataset": {"name": "val"}}}}),
        augmentations=[model.resizing],
        classes=metadata.classes,
        category_ids=metadata.category_ids,
        has_class_names=metadata.has_class_names,
        origin=origin,
        best_threshold=min(metadata.class_thresholds),
        white_level=metadata.white_level,
        limits=metadata.limits,
        chosen_limits=frozenset(metadata.chosen_limits),
        class_thresholds=metadata.class_thresholds,
        sizes=metadata.sizes,
    )


class ExportedModel(DetectionModel):
    """The base class of models that run an ONNX `graph`. `resizing` preprocesses an image for it."""

    input_format, is_replayable = "RGB", False
    resizing: T.Augmentation
    short_side: int

    def __init__(self, graph: onnx.ModelProto, metadata: OnnxMetadata, runtime: Runtime) -> None:
        super().__init__()
        self.metadata, self.num_classes, self._limits = metadata, len(metadata.classes), metadata.limits
        self.session = runtime(graph.SerializeToString())

    @abstractmethod
    def build_feeds(self, images: Sequence[Tensor]) -> Iterator[Feed]:
        """Yield the graph's inputs, one feed per forward pass, for (3, H, W) images that `resizing` has resized."""

    @abstractmethod
    def detect(self, images: Sequence[Tensor]) -> list[Instances]:
        """Return each image's detections by descending score, in the pixels of the resized image."""

    def forward(self, samples: Sequence[Sample]) -> list[dict[str, Any]]:
        detections = self.detect([sample["image"] for sample in samples])
        return [{"instances": rescale_to_original(*pair)} for pair in zip(detections, samples, strict=True)]

    def predict(self, samples: Sequence[Sample]) -> list[Instances]:
        return self.detect([sample["image"] for sample in samples])

    def outputs(self, images: ImageBatch) -> list[Instances]:
        return self.detect(images.unpad())

    def detections(self, outputs: list[Instances], sizes: Tensor) -> list[Instances]:
        return outputs

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        raise UserError("An exported file can only predict. Use the run that it came from.")

    @property
    def limits(self) -> Limits:
        return self._limits

    def set_limits(self, limits: Limits) -> None:
        self._limits = limits

    @property
    def size_divisibility(self) -> int:
        return 1  # the graph pads its input

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    def compilable_parts(self) -> list[torch.nn.Module]:
        return []


class DynamicShapeModel(ExportedModel):
    """A dynamic-shape export. Its settings become inputs again, so that thresholds and limits can be changed."""

    def __init__(self, graph: onnx.ModelProto, metadata: OnnxMetadata, runtime: Runtime) -> None:
        adjustable = unfreeze_settings(graph)
        super().__init__(adjustable, metadata, runtime)
        self.settings = [value.name for value in adjustable.graph.input[1:]]
        stored = metadata.resizing
        self.short_side = stored["short_side"]
        self.resizing = Resize(self.short_side, max_aspect=stored["max_aspect"], antialias=stored["antialias"])

    def build_feeds(self, images: Sequence[Tensor]) -> Iterator[Feed]:
        settings = build_settings([0.0] * self.num_classes, NO_LIMIT, self.limits)
        white_level = self.metadata.white_level
        for image in images:
            pixels = np.ascontiguousarray(image.permute(1, 2, 0).numpy())
            values = pixels if isinstance(white_level, str) else (pixels * (white_level / 255)).astype(np.float32)
            yield {"image": values} | {name: settings[name] for name in self.settings}

    def detect(self, images: Sequence[Tensor]) -> list[Instances]:
        results = []
        for image, feed in zip(images, self.build_feeds(images), strict=True):
            boxes, scores, classes, *masks = map(torch.tensor, self.session(feed))
            instances = Instances(tuple(image.shape[1:]), pred_boxes=Boxes(boxes), scores=scores, pred_classes=classes)
            if masks:
                instances.pred_masks = masks[0].unsqueeze(1)
            results.append(instances)
        return results


class StaticShapeModel(ExportedModel):
    """A static-shape export, with the steps that it leaves to its caller: letterboxing and NMS."""

    static_input_shape: tuple[int, int, int]

    def __init__(self, graph: onnx.ModelProto, metadata: OnnxMetadata, runtime: Runtime) -> None:
        super().__init__(graph, metadata, runtime)
        batch_size, _, height, width = (axis.dim_value for axis in graph.graph.input[0].type.tensor_type.shape.dim)
        self.static_input_shape, self.short_side = (batch_size, height, width), min(height, width)
        self.resizing = LetterboxResize(height, width, metadata.resizing["antialias"])
        self.padding = np.array(metadata.resizing["padding"], np.float32).reshape(3, 1, 1)
        self.has_warned = False

    def build_feeds(self, images: Sequence[Tensor]) -> Iterator[Feed]:
        batch_size, height, width = self.static_input_shape
        for start in range(0, len(images), batch_size):
            chunk, inputs = images[start : start + batch_size], np.empty((batch_size, 3, height, width), np.float32)
            for letterbox, image in zip(inputs, chunk, strict=False):
                _, rows, columns = image.shape
                letterbox[:, :rows, :columns] = image.numpy()
                letterbox[:, rows:] = letterbox[:, :, columns:] = self.padding
            inputs[len(chunk) :] = self.padding
            yield {"images": inputs}

    def detect(self, images: Sequence[Tensor]) -> list[Instances]:
        outputs = (row for feed in self.build_feeds(images) for row in zip(*self.session(feed), strict=True))
        return [self._postprocess(row, tuple(image.shape[1:])) for image, row in zip(images, outputs, strict=False)]

    def _postprocess(self, candidates: Sequence[np.ndarray], size: tuple[int, ...]) -> Instances:
        limits, nms = self.limits, self.metadata.nms
        above = candidates[1] > limits.min_score
        if above.all() and limits.max_detections == NO_LIMIT and not self.has_warned:
            self.has_warned = True
            logger.warning(
                "All %d output boxes of an image exceed the score threshold, so objects may be missing. "
                "Export it with a higher --max-detections.",
                len(above),
            )
        boxes, scores, classes = (torch.from_numpy(values[above]) for values in candidates)
        keep: Tensor | slice = slice(limits.max_detections)
        if nms is not None:
            nms_boxes = clip_boxes_to_image(boxes, size) if nms.clip else boxes
            keep = class_aware_nms(nms_boxes, scores, classes.long(), self.num_classes, nms.iou, limits.max_detections)
        return Instances(size, pred_boxes=Boxes(boxes[keep]), scores=scores[keep], pred_classes=classes[keep].long())


class LetterboxResize(T.Augmentation):
    """Scale an image up or down to the largest size within `height` x `width`. `antialias` is as in `Resize`."""

    def __init__(self, height: int, width: int, antialias: bool) -> None:
        self.height, self.width, self.antialias = height, width, antialias

    def get_transform(self, image: np.ndarray) -> T.Transform:
        is_wide = image.shape[1] >= image.shape[0]
        short_side, long_side = (self.height, self.width) if is_wide else (self.width, self.height)
        return Resize(short_side, max_aspect=long_side / short_side, antialias=self.antialias).get_transform(image)
