"""Dynamic-shape export: one ONNX graph that maps an image of any size to its detections.

It uses the tracing exporter, which Detectron2's R-CNN supports. `torch.export` cannot make the cached grid dynamic.
"""

import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import onnx
import torch
from detectron2.structures import Boxes
from torch import Tensor, nn

from align_det.data import Resize
from align_det.evaluation.evaluator import NO_LIMIT
from align_det.exporting.onnx_utils import OPSET, make_probe_image
from align_det.inference.model_loading import TrainedModel
from align_det.inference.onnx_model import build_settings
from align_det.modeling.meta_arch.base import Limits
from align_det.ops.decompositions import ONNX_DECOMPOSITIONS, DecompositionMode, resize_rows
from align_det.ops.tracing import sizes_to_tensor

_ROUNDING_OFFSET = 0.502  # exact halves are common and must round up, but float32 weights leave them just below 0.5


def _emit_matrix_transpose(graph: Any, x: Any) -> Any:
    *leading, rows, columns = range(x.type().dim())
    return graph.op("Transpose", x, perm_i=[*leading, columns, rows])


def _emit_unflatten(graph: Any, x: Any, axis: Any, sizes: Any) -> Any:
    """Preserve the output's rank. The default symbolic loses it, which makes later operators' sizes constant."""
    rank = x.type().dim()
    axis = axis.node().t("value").item() % rank
    if sizes.node().kind() == "prim::ListConstruct":
        one = graph.op("Constant", value_t=torch.tensor([1]))
        sizes = graph.op("Concat", *(graph.op("Reshape", size, one) for size in sizes.node().inputs()), axis_i=0)
    shape = graph.op("Shape", x)
    dims = [
        sizes if n == axis else graph.op("Gather", shape, graph.op("Constant", value_t=torch.tensor([n])))
        for n in range(rank)
    ]
    return graph.op("Reshape", x, graph.op("Concat", *dims, axis_i=0))


def _emit_chunk(graph: Any, x: Any, chunks: int, dim: int) -> Any:
    """Emit Split. The default symbolic slices at computed bounds, which OpenVINO can evaluate incorrectly."""
    return graph.op("Split", x, axis_i=dim, num_outputs_i=chunks, outputs=chunks) if chunks > 1 else x


_SYMBOLICS: dict[str, Callable[..., Any]] = {
    "aten::unflatten": _emit_unflatten,
    "prim::ConstantChunk": _emit_chunk,
    "aten::mT": _emit_matrix_transpose,
    "aten::expm1": lambda graph, x: graph.op(
        "Sub", graph.op("Exp", x), graph.op("Constant", value_t=torch.tensor(1.0))
    ),
    "aten::log_sigmoid": lambda graph, x: graph.op("Neg", graph.op("Softplus", graph.op("Neg", x))),
}


@contextmanager
def register_symbolics() -> Iterator[None]:
    """Temporarily register symbolic functions for the operators that the tracing exporter lacks or mistranslates."""
    for name, symbolic in _SYMBOLICS.items():
        torch.onnx.register_custom_op_symbolic(name, symbolic, OPSET)
    try:
        yield
    finally:
        for name in _SYMBOLICS:
            torch.onnx.unregister_custom_op_symbolic(name, OPSET)


def remove_single_splits(graph: Any) -> None:
    """Replace single-output Splits with Identity. Detectron2's per-image mask split would freeze the mask count."""
    for node in graph.node:
        if node.op_type == "Split" and len(node.output) == 1:
            node.op_type = "Identity"
            del node.input[1:], node.attribute[:]


def export_dynamic_graph(trained: TrainedModel, resize: Resize) -> onnx.ModelProto:
    """Trace a graph whose inputs are the image and `build_settings`. The caller must restore the model's limits."""
    assert trained.limits is not None
    # Trace with a different max_detections than the parity check uses, so that the check detects a frozen value.
    limits = replace(trained.limits, min_score=0.0, max_detections=trained.limits.max_detections + 1)
    settings = build_settings([0.0] * len(trained.classes), NO_LIMIT, limits)
    example = torch.from_numpy(make_probe_image(resize.short_side + 3, resize.short_side * 5 // 4, seed=0))
    if not isinstance(trained.white_level, str):
        example = example * (trained.white_level / 255)
    names = ["boxes", "scores", "classes", *(["masks"] if trained.cfg.dataloader.masks else [])]
    with torch.no_grad(), register_symbolics(), warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            _DynamicShapeWrapper(trained, resize).eval(),
            (example, *map(torch.from_numpy, settings.values())),
            buffer := io.BytesIO(),  # type: ignore[arg-type]
            input_names=["image", *settings],
            output_names=names,
            dynamic_axes={"image": {0: "height", 1: "width"}} | {name: {0: "detections"} for name in names},
            opset_version=OPSET,
            dynamo=False,
        )
    model = onnx.load_from_string(buffer.getvalue())
    remove_single_splits(model.graph)
    return model


class _DynamicShapeWrapper(nn.Module):
    """Map an (H, W, 3) RGB image to xyxy boxes in its pixels, scores and classes, sorted by descending score.

    The image is uint8, or float32 in its original range if the model has a numeric white level.
    """

    def __init__(self, trained: TrainedModel, resize: Resize) -> None:
        super().__init__()
        self.resize, self.model, self.white_level = resize, trained.model, trained.white_level

    def forward(self, image: Tensor, thresholds: Tensor, max_outputs: Tensor, *limits: Any) -> tuple[Tensor, ...]:
        self.model.set_limits(Limits(*limits))
        if not isinstance(self.white_level, str):
            image = (image.clamp(0, self.white_level) * (255 / self.white_level)).round().to(torch.uint8)
        pixels, is_bgr = resize_image(image, self.resize), self.model.input_format == "BGR"
        with DecompositionMode(ONNX_DECOMPOSITIONS):
            (instances,) = self.model.predict([{"image": pixels.flip(0) if is_bgr else pixels}])

        original, resized = sizes_to_tensor(image.shape[1::-1]).float(), sizes_to_tensor(pixels.shape[:0:-1])
        boxes = (instances.pred_boxes.tensor * (original / resized).repeat(2)).clamp(min=0).minimum(original.repeat(2))
        is_kept = Boxes(boxes).nonempty() & (instances.scores >= thresholds[instances.pred_classes])
        keep = is_kept.nonzero().flatten()[:max_outputs]
        masks = [instances.pred_masks[:, 0]] if instances.has("pred_masks") else []
        return tuple(values[keep] for values in (boxes, instances.scores, instances.pred_classes, *masks))


def resize_image(image: Tensor, resize: Resize) -> Tensor:
    """Resize (H, W, 3) uint8 to (3, h, w) float32 without ONNX's Resize, whose results differ between runtimes."""
    size = sizes_to_tensor(image.shape[:2])
    # OpenVINO has no float64, so the scale is the integer ratio `target / source`. Sizes round to the nearest.
    target, source = torch.tensor(resize.short_side), size.min()
    if resize.max_aspect is not None:
        max_side = torch.tensor(round(resize.max_aspect * resize.short_side))
        is_too_long = max_side * source < target * size.max()
        target, source = max_side.where(is_too_long, target), size.max().where(is_too_long, source)
    height, width = ((2 * size * target + source) // (2 * source)).clamp(min=1).unbind()

    for length in (width, height):  # each pass transposes the image and resizes its first axis
        image = image.transpose(0, 1)
        image = resize_rows(image.flatten(1), length, "bilinear", resize.antialias)
        image = image.reshape(image.shape[0], -1, 3)
        if resize.antialias or length is height:  # Pillow rounds after each pass, and OpenCV at the end
            image = (image + _ROUNDING_OFFSET).floor()
    return image.permute(2, 0, 1)
