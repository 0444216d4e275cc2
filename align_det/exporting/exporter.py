"""Convert a detector to a verified ONNX model with metadata, with dynamic or static shapes."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import onnx

from align_det.data import Resize
from align_det.errors import UserError
from align_det.evaluation.evaluator import CANDIDATES_PER_DETECTION, NO_LIMIT, replace_max_detections
from align_det.exporting.dynamic_shape import export_dynamic_graph
from align_det.exporting.onnx_utils import ParityResult, check_parity, fold_constants
from align_det.exporting.quantization import convert_to_float16, quantize_to_int8
from align_det.inference.detector import Detector
from align_det.inference.onnx_model import (
    SETTING_NAMES,
    Feed,
    OnnxMetadata,
    build_settings,
    build_trained_model,
    freeze_settings,
    unfreeze_settings,
)
from align_det.modeling.meta_arch.static_outputs import NMSConfig, get_nms_config

MAX_PIXELS = 2**26  # per batch of a static-shape export, which runs the model on that batch


@dataclass(frozen=True)
class StaticShape:
    """The input shape of a static-shape export: `batch` letterboxed images of `height` x `width` pixels."""

    batch: int
    height: int
    width: int

    def __post_init__(self) -> None:
        if not all(isinstance(x, int) and x > 0 for x in (self.batch, self.height, self.width)):
            raise UserError("--size and --batch must be positive integers, as in --size 384x512 --batch 4.")
        if self.batch * self.height * self.width > MAX_PIXELS:
            raise UserError(f"--size and --batch exceed the limit of {MAX_PIXELS:,} pixels per batch. Reduce either.")


def export_graph(detector: Detector, shape: StaticShape | None) -> tuple[onnx.ModelProto, ParityResult]:
    """Export a float32 CPU detector, with dynamic shapes if `shape` is None. Raise UserError if parity fails."""
    trained, original_limits = detector.trained, detector.trained.model.limits
    resize, *others = trained.augmentations
    if others or not isinstance(resize, Resize) or (resize.min_scale, resize.max_scale) != (1, 1):
        raise UserError("Export requires dataloader.test.augmentations to be one align_det Resize with a fixed size.")
    try:
        graph, sizes = _export_dynamic(detector, resize) if shape is None else _export_static(detector, resize, shape)
        onnx.checker.check_model(graph)
        return graph, check_parity(trained, build_trained_model(graph, "The ONNX file"), sizes)
    finally:
        trained.model.set_limits(original_limits)


def _export_dynamic(detector: Detector, resize: Resize) -> tuple[onnx.ModelProto, list[tuple[int, int]]]:
    """Return the graph and the image sizes for the parity check, which differ from the traced size."""
    thresholds, side = list(detector.class_thresholds.values()), resize.short_side
    settings = build_settings(thresholds, detector.limit or NO_LIMIT, detector.trained.model.limits)
    graph = freeze_settings(export_dynamic_graph(detector.trained, resize), settings)
    resizing = {"short_side": side, "max_aspect": resize.max_aspect, "antialias": resize.antialias}
    onnx.helper.set_model_props(graph, _build_metadata(detector, resizing, None).to_properties())
    return graph, [(side * 3 // 2 + 1, side), (side, side * 9 // 8 + 1)]


def _export_static(
    detector: Detector, resize: Resize, shape: StaticShape
) -> tuple[onnx.ModelProto, list[tuple[int, int]]]:
    from align_det.exporting.static_shape import export_static_graph  # ONNX Script is slow to import

    model: Any = detector.trained.model
    nms, mean = get_nms_config(model), model.pixel_mean.flatten().tolist()
    padding = mean[::-1] if model.input_format == "BGR" else mean  # normalizes to the zero padding of training
    resizing = {"height": shape.height, "width": shape.width, "antialias": resize.antialias, "padding": padding}
    metadata = _build_metadata(detector, resizing, nms)
    if detector.max_detections is not None:
        limits = replace(metadata.limits, max_candidates=CANDIDATES_PER_DETECTION * detector.max_detections)
        metadata = replace(metadata, limits=limits)
    model.set_limits(replace(metadata.limits, min_score=0.0))  # fill every slot; the consumer applies the thresholds
    graph = export_static_graph(model, shape.batch, shape.height, shape.width)
    onnx.helper.set_model_props(graph, metadata.to_properties())
    return graph, [(shape.height, shape.width)] * 2


def _build_metadata(detector: Detector, resizing: dict[str, Any], nms: NMSConfig | None) -> OnnxMetadata:
    trained = detector.trained
    assert trained.limits is not None
    limits, chosen = trained.limits, trained.chosen_limits
    if detector.max_detections is not None:
        limits, chosen = replace_max_detections(limits, detector.max_detections), chosen | {"max_detections"}
    return OnnxMetadata(
        classes=trained.classes,
        class_thresholds=list(detector.class_thresholds.values()),
        resizing=resizing,
        nms=nms,
        precision="fp32",
        white_level=trained.white_level,
        category_ids=trained.category_ids,
        has_class_names=trained.has_class_names,
        limits=limits,
        chosen_limits=sorted(chosen),
        sizes=trained.sizes,
    )


def convert_precision(graph: onnx.ModelProto, precision: str, feeds: Iterable[Feed]) -> onnx.ModelProto:
    """Convert a graph from `export_graph` to "fp16" or "int8", calibrated on `feeds`. Its interface is unchanged."""
    settings = {x.name: onnx.numpy_helper.to_array(x) for x in graph.graph.initializer if x.name in SETTING_NAMES}
    source = fold_constants(unfreeze_settings(graph)) if settings else graph  # tracing leaves some weights unfolded
    convert = convert_to_float16 if precision == "fp16" else quantize_to_int8
    converted = freeze_settings(convert(source, feeds), settings)
    properties = {entry.key: entry.value for entry in graph.metadata_props}
    onnx.helper.set_model_props(converted, properties | {"precision": json.dumps(precision)})
    onnx.checker.check_model(converted)
    return converted
