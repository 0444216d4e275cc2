"""ONNX graph transformations, precision analysis, and the parity check against PyTorch."""

import io
import logging
import tempfile
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from detectron2.structures import Instances

from align_det.data.dataset_mapper import apply_augmentations
from align_det.errors import UserError
from align_det.inference.model_loading import TrainedModel

OPSET = 18

# The index of each operator's coordinate or sort-key input. These inputs need float32, as the graph's outputs do.
_FLOAT32_INPUTS = {"GridSample": 1, "RoiAlign": 1, "NonMaxSuppression": 0, "TopK": 0, "Floor": 0, "Sin": 0, "Cos": 0}

_MAX_COMPARED, _MIN_MATCH_RATIO = 50, 0.9  # near-equal scores may swap order, which changes NMS and top-k results
_BOX_TOLERANCE, _SCORE_TOLERANCE = 0.25, 2e-3


@contextmanager
def suppress_output() -> Iterator[None]:
    """Silence the exporter and the quantizer, and prevent them from configuring the root logger."""
    previous_level, handler = logging.root.manager.disable, logging.NullHandler()
    logging.disable(logging.WARNING)
    logging.root.addHandler(handler)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.root.removeHandler(handler)
        logging.disable(previous_level)


def fold_constants(model: onnx.ModelProto) -> onnx.ModelProto:
    """Fold constants and norms at ONNX Runtime's basic optimization level, which emits only standard operators."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with tempfile.TemporaryDirectory() as directory:
        options.optimized_model_filepath = str(Path(directory, "model.onnx"))
        onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
        return strip_metadata(onnx.load(options.optimized_model_filepath))


def strip_metadata(model: onnx.ModelProto) -> onnx.ModelProto:
    """Remove unused opset imports and the tools' annotations, which contain local file paths, in place."""
    model.ClearField("opset_import")
    model.opset_import.append(onnx.helper.make_opsetid("", OPSET))
    graph = model.graph
    for proto in (model, graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        proto.ClearField("metadata_props")
        proto.ClearField("doc_string")
    return model


def duplicate_shared_constants(graph: onnx.GraphProto) -> None:
    """Copy shared constants that are Concat or left MatMul operands. OpenCV needs a uniquely named layer for each."""
    constants, use_counts = {tensor.name: tensor for tensor in graph.initializer}, Counter[str]()
    for node in graph.node:
        for index, name in enumerate(node.input):
            use_counts[name] += 1
            becomes_layer = node.op_type == "Concat" or (node.op_type, index) == ("MatMul", 0)
            if becomes_layer and name in constants and use_counts[name] > 1:
                copy = graph.initializer.add()
                copy.CopyFrom(constants[name])
                copy.name = node.input[index] = f"{name}.copy{use_counts[name]}"


def remove_unused(graph: onnx.GraphProto) -> None:
    """Remove the nodes and constants that no graph output depends on."""
    needed = {value.name for value in graph.output}
    for index in reversed(range(len(graph.node))):
        if needed.intersection(graph.node[index].output):
            needed.update(_iter_input_names(graph.node[index]))
        else:
            del graph.node[index]
    for values in (graph.initializer, graph.value_info):
        for index in reversed(range(len(values))):
            if values[index].name not in needed:
                del values[index]


def _iter_input_names(node: onnx.NodeProto) -> Iterator[str]:
    """Yield the inputs of `node`, including the outer tensors that the branches of an If capture implicitly."""
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _iter_input_names(inner)


class GraphAnalysis:
    """Determine which nodes can run in reduced precision.

    `layers` are the nodes with weights. `float32_tensors` names the tensors between those and a coordinate or output.
    """

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.graph = graph
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        self.layers = [node for node in graph.node if self._has_weights(node)]
        self.float32_tensors = {value.name for value in graph.output}
        for node in reversed(graph.node):
            if node.op_type in _FLOAT32_INPUTS:
                self.float32_tensors.add(node.input[_FLOAT32_INPUTS[node.op_type]])
            reads_values = not self._has_weights(node) and node.op_type not in ("Shape", "GridSample", "RoiAlign")
            if reads_values and self.float32_tensors.intersection(node.output):
                self.float32_tensors.update(node.input)

    def expand_downstream(self, layers: list[onnx.NodeProto], op_types: Collection[str]) -> list[onnx.NodeProto]:
        """Return `layers` and the `op_types` nodes that are reachable from them, in topological order."""
        nodes, layer_outputs = [], {layer.output[0] for layer in layers}
        reached: set[str] = set()
        for node in self.graph.node:
            is_eligible = node.op_type in op_types and node.output[0] not in self.float32_tensors
            if node.output[0] in layer_outputs or (is_eligible and reached.intersection(node.input)):
                nodes.append(node)
                reached.update(node.output)
        return nodes

    def find_early_convolutions(self, depth: int) -> set[str]:
        """Return the output names of the convolutions that follow fewer than `depth` layers."""
        layers_before: dict[str, int] = {}
        for node in self.graph.node:
            count = max((layers_before.get(name, 0) for name in node.input), default=0) + self._has_weights(node)
            layers_before |= dict.fromkeys(node.output, count)
        outputs = (layer.output[0] for layer in self.layers if layer.op_type == "Conv")
        return {name for name in outputs if layers_before[name] <= depth}

    def _has_weights(self, node: onnx.NodeProto) -> bool:
        return node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul") and node.input[1] in self.constants


@dataclass(frozen=True)
class ParityResult:
    """The graph reproduced `num_matched` of PyTorch's top `num_compared` detections, at these (height, width) sizes."""

    sizes: list[tuple[int, int]]
    num_compared: int
    num_matched: int


def check_parity(original: TrainedModel, exported: TrainedModel, sizes: Sequence[tuple[int, int]]) -> ParityResult:
    """Compare the top detections on probe images, without a score threshold. Raise UserError on a mismatch."""
    assert exported.limits is not None
    for trained in (original, exported):
        trained.model.set_limits(replace(exported.limits, min_score=0.0))
    num_compared = num_matched = 0
    images = [make_probe_image(*size, seed) for seed, size in enumerate(sizes, start=1)]
    with torch.no_grad():
        samples = [{"image": torch.from_numpy(image).permute(2, 0, 1)} for image in images]
        for image, result in zip(images, exported.model(samples), strict=True):
            # A dynamic-shape graph resizes its input. A static-shape graph is probed at its own input size.
            augmentations = [] if exported.model.static_input_shape else original.augmentations
            sample = {"image": apply_augmentations(image, augmentations, original.model.input_format)[0]}
            expected = original.model([sample | {"height": image.shape[0], "width": image.shape[1]}])[0]["instances"]
            actual = result["instances"]
            # A static-shape graph outputs a fixed number of candidates, so fewer detections may remain after NMS.
            count = max(len(actual), 1) if exported.model.static_input_shape else max(len(actual), len(expected))
            num_compared += min(_MAX_COMPARED, count)
            num_matched += count_matching_detections(expected[: min(_MAX_COMPARED, count)], actual)
    if not num_compared or num_matched < _MIN_MATCH_RATIO * num_compared:
        raise UserError(
            f"The ONNX graph reproduces only {num_matched} of PyTorch's top {num_compared} detections, so it was not "
            "written. A custom module may have input-dependent control flow that the exporter cannot trace."
        )
    return ParityResult(list(sizes), num_compared, num_matched)


def count_matching_detections(expected: Instances, actual: Instances) -> int:
    """Count the `expected` detections that have a match in `actual`, within the box and score tolerances."""
    is_close = ((expected.pred_boxes.tensor[:, None] - actual.pred_boxes.tensor).abs() <= _BOX_TOLERANCE).all(2)
    is_close &= (expected.scores[:, None] - actual.scores).abs() <= _SCORE_TOLERANCE
    return int((is_close & (expected.pred_classes[:, None] == actual.pred_classes)).any(1).sum())


def make_probe_image(height: int, width: int, seed: int) -> np.ndarray:
    """Draw random rectangles on noise. A uniform image would produce many tied scores."""
    rng = np.random.default_rng(seed)
    image = rng.integers(0, 64, (height, width, 3), dtype=np.uint8)
    for _ in range(24):
        top, left, rows, columns = rng.integers(1, [height + 1, width + 1, height // 3 + 2, width // 3 + 2])
        patch = image[top : top + rows, left : left + columns]
        patch[:] = patch % 64 + rng.integers(0, 192, 3, dtype=np.uint8)
    return image
