"""Reduced-precision ONNX models: float16 conversion, and static int8 quantization in the QDQ format.

ONNX Runtime's float16 converter is not used, because it would round every tensor, including box coordinates.
"""

import logging
import tempfile
from collections import Counter
from collections.abc import Iterable, Sequence
from copy import deepcopy
from itertools import chain, islice
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization

from align_det.exporting.onnx_utils import GraphAnalysis, remove_unused, strip_metadata, suppress_output
from align_det.inference.onnx_model import Feed, create_ort_session

logger = logging.getLogger(__name__)

_FLOAT16_MAX = float(np.finfo(np.float16).max)
_MAX_ACTIVATION = _FLOAT16_MAX / 4  # the margin is for images that activate more strongly than the calibration images

# Every input of an arithmetic operator is a float. A shape operator's inputs after the first are sizes or axes.
_ARITHMETIC_OPS = {
    *("Add", "Sub", "Mul", "Div", "MatMul", "Concat", "Softmax", "Erf", "Sigmoid", "Tanh"),
    *("Relu", "Clip", "HardSigmoid", "HardSwish", "MaxPool", "AveragePool", "GlobalAveragePool"),
    *("BatchNormalization", "InstanceNormalization", "LayerNormalization"),
}
_SHAPE_OPS = {"Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Split", "Slice", "Resize", "ReduceMean"}

_ALPHA = 0.6  # SmoothQuant's migration strength: 1 equalizes the input channels, and 0 the weight channels
_EPS = 1e-5

_INT8_INTERMEDIATE_OPS = {"Relu", "Clip", "Add", "MaxPool", "Resize", "Concat"}
_NUM_SMOOTHING_FEEDS = 16
_FLOAT_DEPTH = 5  # the first convolutions have few channels with very different ranges, and lose the most accuracy


def convert_to_float16(original: onnx.ModelProto, feeds: Iterable[Feed]) -> onnx.ModelProto:
    """Return a float16 copy with the same inputs and outputs. Nodes that could overflow stay in float32.

    Args:
        original: a float32 model.
        feeds: at least one input, on which the activation ranges are measured.
    """
    model = deepcopy(original)
    graph, analysis = model.graph, GraphAnalysis(model.graph)
    candidates = analysis.expand_downstream(analysis.layers, _ARITHMETIC_OPS | _SHAPE_OPS)
    unsafe_tensors = _find_overflow_risks(original, candidates, feeds)
    converted = {node.output[0] for node in candidates if unsafe_tensors.isdisjoint(_get_float_tensors(node))}
    if num_float32 := len(candidates) - len(converted):
        logger.info("%d of %d operators stay in float32, since they could overflow.", num_float32, len(candidates))
    nodes: list[onnx.NodeProto] = []
    fp16_names: dict[str, str] = {}

    def cast_to_fp16(name: str) -> str:
        if name and name not in fp16_names:
            fp16_names[name] = f"{name}.fp16"
            if name in analysis.constants:
                values = numpy_helper.to_array(analysis.constants[name])
                graph.initializer.append(numpy_helper.from_array(np.asarray(values, np.float16), fp16_names[name]))
            else:
                nodes.append(helper.make_node("Cast", [name], [fp16_names[name]], to=TensorProto.FLOAT16))
        return name and fp16_names[name]

    for node in map(deepcopy, graph.node):
        if node.output[0] not in converted:
            nodes.append(node)
            continue
        num_floats = _count_float_inputs(node)
        node.input[:num_floats] = [cast_to_fp16(name) for name in node.input[:num_floats]]
        outputs = list(node.output)
        fp16_names |= {name: f"{name}.fp16" for name in outputs}
        node.output[:] = [fp16_names[name] for name in outputs]
        nodes.append(node)
        nodes += [helper.make_node("Cast", [fp16_names[name]], [name], to=TensorProto.FLOAT) for name in outputs]

    graph.ClearField("node")
    graph.node.extend(nodes)
    remove_unused(graph)
    return model


def _count_float_inputs(node: onnx.NodeProto) -> int:
    return 1 if node.op_type in _SHAPE_OPS else len(node.input)


def _get_float_tensors(node: onnx.NodeProto) -> list[str]:
    """Return the names of the inputs and outputs that converting `node` would round, skipping omitted ones."""
    return [name for name in (*node.input[: _count_float_inputs(node)], *node.output) if name]


def _find_overflow_risks(model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto], feeds: Iterable[Feed]) -> set[str]:
    """Return the names of the `nodes`' weights above _FLOAT16_MAX and activations above _MAX_ACTIVATION."""
    names = {name for node in nodes for name in _get_float_tensors(node)}
    weights = {tensor.name: tensor for tensor in model.graph.initializer if tensor.name in names}
    peaks = _measure_peaks(model, sorted(names - weights.keys()), feeds)
    large_weights = {name for name, x in weights.items() if (np.abs(numpy_helper.to_array(x)) > _FLOAT16_MAX).any()}
    return large_weights | {name for name, peak in peaks.items() if peak > _MAX_ACTIVATION}


def _measure_peaks(model: onnx.ModelProto, names: Sequence[str], feeds: Iterable[Feed]) -> dict[str, float]:
    """Return each named tensor's maximum magnitude over `feeds`. The graph reduces them, which bounds the memory."""
    instrumented = deepcopy(model)
    graph = instrumented.graph
    graph.ClearField("output")
    for name in names:
        graph.node.append(helper.make_node("Abs", [name], [f"{name}.abs"]))
        graph.node.append(helper.make_node("ReduceMax", [f"{name}.abs"], [f"{name}.peak"], keepdims=0))
        graph.output.append(onnx.ValueInfoProto(name=f"{name}.peak"))
    session = create_ort_session(instrumented.SerializeToString())
    return dict(zip(names, np.nanmax([session(feed) for feed in feeds], axis=0).tolist(), strict=True))


def apply_smoothquant(
    original: onnx.ModelProto, layers: Sequence[onnx.NodeProto], feeds: Sequence[Feed]
) -> onnx.ModelProto:
    """Return an equivalent model with SmoothQuant (Xiao et al., 2023) applied to the unshared linear `layers`.

    It migrates the scale of a transformer's outlier channels into the weights. Otherwise they would dominate the
    per-tensor int8 range, and the other channels would round to zero.
    """
    model = deepcopy(original)
    constants = GraphAnalysis(model.graph).constants
    use_counts = Counter(name for node in model.graph.node for name in node.input)
    linear = [
        layer
        for layer in layers
        if layer.op_type in ("Gemm", "MatMul")
        and len(constants[layer.input[1]].dims) == 2
        and use_counts[layer.input[1]] == 1
        and not _has_flag(layer, "transA")
    ]
    peaks = dict(zip((layer.name for layer in linear), _measure_channel_peaks(original, linear, feeds), strict=True))

    model.graph.ClearField("node")
    for node in map(deepcopy, original.graph.node):
        if node.name in peaks:
            initializer, output_axis = constants[node.input[1]], int(not _has_flag(node, "transB"))
            weights = numpy_helper.to_array(initializer)
            weight_peaks = np.abs(weights).max(output_axis).clip(min=_EPS)
            scales = peaks[node.name].clip(min=_EPS) ** _ALPHA / weight_peaks ** (1 - _ALPHA)  # eq. 4
            initializer.CopyFrom(
                numpy_helper.from_array(weights * np.expand_dims(scales, output_axis), initializer.name)
            )
            factors, smoothed = f"{node.output[0]}.factors", f"{node.output[0]}.smoothed"
            model.graph.initializer.append(numpy_helper.from_array(1 / scales, factors))
            model.graph.node.append(helper.make_node("Mul", [node.input[0], factors], [smoothed], smoothed))
            node.input[0] = smoothed
        model.graph.node.append(node)
    return model


def _measure_channel_peaks(
    model: onnx.ModelProto, layers: Sequence[onnx.NodeProto], feeds: Sequence[Feed]
) -> list[np.ndarray]:
    """Return the maximum magnitude of each input channel of each layer, over `feeds`."""
    if not layers:
        return []
    instrumented, names = deepcopy(model), list(dict.fromkeys(layer.input[0] for layer in layers))
    instrumented.graph.ClearField("output")
    instrumented.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = create_ort_session(instrumented.SerializeToString())
    peaks = dict.fromkeys(names, np.zeros(1, np.float32))
    for feed in feeds:
        for name, values in zip(names, session(feed), strict=True):
            peaks[name] = np.maximum(peaks[name], np.abs(values).max(tuple(range(values.ndim - 1)), initial=0))
    return [peaks[layer.input[0]] for layer in layers]


def _has_flag(node: onnx.NodeProto, flag: str) -> bool:
    return any(attribute.name == flag and attribute.i for attribute in node.attribute)


class _CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self, feeds: Iterable[Feed]) -> None:
        self.feeds = iter(feeds)

    def get_next(self) -> Feed | None:
        return next(self.feeds, None)


def quantize_to_int8(model: onnx.ModelProto, feeds: Iterable[Feed]) -> onnx.ModelProto:
    """Return an int8 copy from ONNX Runtime's static quantizer. `feeds` calibrate the activation ranges."""
    analysis = GraphAnalysis(model.graph)
    excluded = analysis.float32_tensors | analysis.find_early_convolutions(_FLOAT_DEPTH)
    layers = [layer for layer in analysis.layers if layer.output[0] not in excluded]
    nodes = [*analysis.expand_downstream(layers, _INT8_INTERMEDIATE_OPS), *_find_attention_matmuls(model.graph)]
    feeds = iter(feeds)
    first_feeds = list(islice(feeds, _NUM_SMOOTHING_FEEDS))
    with tempfile.TemporaryDirectory() as directory, suppress_output():
        onnx.save(apply_smoothquant(model, layers, first_feeds), source := Path(directory, "float.onnx"))
        quantization.quantize_static(
            source,
            result := Path(directory, "int8.onnx"),
            _CalibrationReader(chain(first_feeds, feeds)),
            nodes_to_quantize=[node.name for node in nodes],
            per_channel=True,
            reduce_range=True,  # 7 bits, because a CPU without VNNI accumulates pairs of products in 16 bits
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
            # The operators after a linear layer run in float32, so quantizing its output would only lose accuracy.
            extra_options={"OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"]},
        )
        return strip_metadata(onnx.load(result))


def _find_attention_matmuls(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Return the query-key MatMuls. The attention weights are too small for int8, so their MatMul is excluded."""
    logits = {node.input[0] for node in graph.node if node.op_type == "Softmax"}
    return [node for node in graph.node if node.op_type == "MatMul" and node.output[0] in logits]
