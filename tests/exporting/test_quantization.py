"""fp16 and int8 exports: their contents, their evaluation, and the limit on their AP loss."""

import json
import shutil

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from PIL import Image

from align_det import export
from align_det.commands import export_pipeline
from align_det.exporting.exporter import StaticShape, convert_precision, export_graph
from align_det.exporting.onnx_utils import GraphAnalysis, make_probe_image
from align_det.exporting.quantization import apply_smoothquant, convert_to_float16, quantize_to_int8
from align_det.inference.onnx_model import build_trained_model
from benchmarks.runtimes import RUNTIMES
from tests.commands.helpers import get_cli_error, run_cli, write_coco_split
from tests.exporting import tensorrt
from tests.exporting.examples import load_pytorch_detector, write_checkpoint
from tests.inference import models

SIZE = 96, 128


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_checkpoint("augfpn", tmp_path_factory.mktemp("model") / "model.pth")


@pytest.fixture(scope="module")
def exported(checkpoint):
    return export_graph(load_pytorch_detector(checkpoint, tile="off"), StaticShape(1, *SIZE))


@pytest.fixture
def cached_export(exported, monkeypatch):
    monkeypatch.setattr(export_pipeline, "export_graph", lambda detector, shape: exported)


@pytest.fixture(scope="module")
def data(checkpoint, tmp_path_factory):
    """Label the images with the model's own top detections, so that its AP is high and any change lowers it."""
    directory = tmp_path_factory.mktemp("data")
    detector = load_pytorch_detector(checkpoint, score_threshold=0.0, max_detections=12)
    for seed, split in enumerate(["train", "val"]):
        image = Image.fromarray(make_probe_image(*SIZE, seed))
        instances = detector(image)
        objects = [
            (detector.classes[n], box.tolist())
            for n, box in zip(instances.pred_classes, instances.pred_boxes, strict=True)
        ]
        write_coco_split(directory, split, image, {name: n for n, name in enumerate(detector.classes)}, objects)
    return directory


def make_feed(seed):
    return {"images": np.ascontiguousarray(make_probe_image(*SIZE, seed).transpose(2, 0, 1)[None], np.float32)}


def count_weight_bytes(graph):
    return sum(len(tensor.raw_data) for tensor in graph.graph.initializer if len(tensor.dims) == 4)


@pytest.mark.parametrize(("precision", "max_ratio", "tolerance"), [("fp16", 0.51, 2e-3), ("int8", 0.4, 2e-2)])
def test_convert_precision_shrinks_weights_and_preserves_scores(precision, max_ratio, tolerance, exported):
    original = exported[0]
    converted = convert_precision(original, precision, map(make_feed, range(4)))
    analysis = GraphAnalysis(original.graph)
    first = analysis.find_early_convolutions(5 if precision == "int8" else 0)
    float_weights = [analysis.constants[layer.input[1]] for layer in analysis.layers if layer.output[0] in first]
    assert {tensor.raw_data for tensor in float_weights} <= {tensor.raw_data for tensor in converted.graph.initializer}
    unchanged = sum(len(tensor.raw_data) for tensor in float_weights)
    assert count_weight_bytes(converted) - unchanged < max_ratio * (count_weight_bytes(original) - unchanged)
    assert [(x.name, x.type) for x in converted.graph.output] == [(x.name, x.type) for x in original.graph.output]
    assert build_trained_model(converted, "").model.metadata.precision == precision
    assert precision == "int8" or not tensorrt.find_unsupported_nodes(converted)

    expected = RUNTIMES["ONNX Runtime"](original.SerializeToString())(make_feed(5))
    for runtime in ("ONNX Runtime", "OpenVINO"):
        boxes, scores, _ = RUNTIMES[runtime](converted.SerializeToString())(make_feed(5))
        assert scores == pytest.approx(expected[1], abs=tolerance)
        assert (boxes != boxes.astype(np.float16)).mean() > 0.9  # boxes are decoded in float32


def test_export_fp16_reports_ap_of_each_precision(checkpoint, data, tmp_path, cached_export, capsys):
    written = export(checkpoint, tmp_path / "model.onnx", size=SIZE, precision="fp16", data=data, max_ap_loss=20)
    assert list(written.scores) == ["PyTorch", "fp32", "fp16"]
    assert written.scores["PyTorch"].ap == written.scores["fp32"].ap == pytest.approx(100)
    assert all(score.milliseconds > 0 for score in written.scores.values())
    assert f"fp16 file  {written.scores['fp16'].ap:6.1f}" in capsys.readouterr().out

    run_cli("evaluate", written.file, "--data", data, "--output", tmp_path)
    metrics = json.loads(next(tmp_path.glob("*/metrics.json")).read_text())
    assert metrics["bbox/AP"] == pytest.approx(written.scores["fp16"].ap)


def test_export_ap_loss_above_limit_writes_no_file(checkpoint, data, tmp_path, cached_export, monkeypatch):
    dark = [{"images": np.full((1, 3, *SIZE), 115, np.float32)}]  # these calibration ranges clip every real image
    monkeypatch.setattr(export_pipeline, "_collect_feeds", lambda graph, split: dark)
    (file := tmp_path / "model.onnx").write_text("earlier")
    arguments = "export", checkpoint, "--output", file, "--size", "96x128", "--precision", "int8", "--data", data
    message = get_cli_error(*arguments)
    assert "under the model's 100.0. Choose a wider --precision" in message
    assert file.read_text() == "earlier"
    run_cli(*arguments, "--max-ap-loss", message.rpartition(" ")[2].rstrip("."))
    assert "QuantizeLinear" in {node.op_type for node in onnx.load(file).graph.node}


def test_export_int8_calibrates_on_train_split_only(checkpoint, data, tmp_path, cached_export, monkeypatch):
    feeds_used = []
    monkeypatch.setattr(
        export_pipeline, "convert_precision", lambda graph, precision, feeds: feeds_used.extend(feeds) or graph
    )
    assert not export(checkpoint, tmp_path / "model.onnx", size=SIZE, precision="int8", data=data, score=False).scores
    assert [np.array_equal(given["images"], make_feed(0)["images"]) for given in feeds_used] == [True]


def test_export_quantized_without_data_names_required_flags(checkpoint, tmp_path, cached_export, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = "export", checkpoint, "--output", "model.onnx", "--size", "96x128", "--precision"
    assert "to calibrate int8. Name a dataset with --data." in get_cli_error(*arguments, "int8")
    assert "--data, or pass --no-score" in get_cli_error(*arguments, "fp16")
    run_cli(*arguments, "fp16", "--no-score")
    assert (tmp_path / "model.onnx").is_file()


def build_mlp(scales):
    """Return a chain of MatMul and Relu. Each MatMul multiplies its four channels by the next of `scales`."""
    nodes, weights, name = [], [], "x"
    for index, scale in enumerate(scales):
        weights.append(onnx.numpy_helper.from_array(np.eye(4, dtype=np.float32) * scale, f"weight{index}"))
        nodes.append(onnx.helper.make_node("MatMul", [name, f"weight{index}"], [f"linear{index}"]))
        nodes.append(onnx.helper.make_node("Relu", [f"linear{index}"], [name := f"relu{index}"]))
    x, y = (onnx.helper.make_tensor_value_info(key, onnx.TensorProto.FLOAT, ["rows", 4]) for key in ("x", name))
    graph = onnx.helper.make_graph(nodes, "", [x], [y], weights)
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 18)], ir_version=10)


def make_mlp_feed(value, row_count=2):
    return {"x": np.full((row_count, 4), value, np.float32)}


def run_with_fp16_rounding(model, inputs):
    """Run ONNX's reference evaluator, which stores each tensor in its declared type, as a GPU does."""
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, inputs)


def test_fp16_unrepresentative_calibration_overflows_only_with_fp16_rounding():
    converted = convert_to_float16(build_mlp([2, 1000, 0.001, 2]), [make_mlp_feed(1)])
    assert np.isfinite(RUNTIMES["ONNX Runtime"](converted.SerializeToString())(make_mlp_feed(100))[0]).all()
    assert not np.isfinite(run_with_fp16_rounding(converted, make_mlp_feed(100))[0]).any()


@pytest.mark.parametrize(
    ("scales", "calibration_value", "value", "expected_float32"),
    [
        pytest.param([2, 1000, 0.001, 2], 100, 100, {"weight1", "weight2"}, id="activation"),
        pytest.param([2, 1000, 0.001, 2], 15, 45, {"weight1", "weight2"}, id="margin"),
        pytest.param([0.001, 2, 2], 1e6, 1e6, {"weight0"}, id="input"),
        pytest.param([2, 2e5, 2], 0.001, 0.001, {"weight1"}, id="weight"),
        pytest.param([2, 1000, 0.001, 2], 1, 1, set(), id="in_range"),
    ],
)
def test_fp16_only_layers_near_overflow_stay_in_float32(scales, calibration_value, value, expected_float32):
    feeds = [make_mlp_feed(0), make_mlp_feed(calibration_value), make_mlp_feed(0, row_count=0)]
    converted = convert_to_float16(build_mlp(scales), feeds)
    assert {x.name for x in converted.graph.initializer if x.data_type == onnx.TensorProto.FLOAT} == expected_float32
    actual = run_with_fp16_rounding(converted, make_mlp_feed(value))[0]
    assert actual == pytest.approx(value * np.prod(scales), rel=3e-3)


def scale_hidden_activation(model, factor):
    """Return an equivalent model in which the activation between two convolutions is `factor` times as large."""
    model = onnx.load_from_string(model.SerializeToString())
    constants = GraphAnalysis(model.graph).constants
    consumers = {
        node.output[0]: [x for x in model.graph.node if node.output[0] in x.input] for node in model.graph.node
    }
    first, second = next(
        (node, consumers[relu.output[0]][0])
        for node in model.graph.node
        for relu in consumers[node.output[0]]
        if [x.op_type for x in (node, *consumers[node.output[0]], *consumers[relu.output[0]])]
        == ["Conv", "Relu", "Conv"]
    )
    for name, scale in [*((name, factor) for name in first.input[1:]), (second.input[1], 1 / factor)]:
        values = onnx.numpy_helper.to_array(constants[name]) * np.float32(scale)
        constants[name].CopyFrom(onnx.numpy_helper.from_array(values, name))
    return model


def find_nonfinite_fp16_tensors(model, inputs):
    """Make every fp16 activation an output, which ONNX Runtime must round. The reference evaluator takes minutes."""
    names = [name for node in model.graph.node for name in node.output if name.endswith(".fp16")]
    assert names
    model.graph.ClearField("output")
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    outputs = RUNTIMES["ONNX Runtime"](model.SerializeToString())(inputs)
    return [name for name, values in zip(names, outputs, strict=True) if not np.isfinite(values).all()]


@pytest.mark.parametrize("has_data", [True, False])
def test_export_fp16_large_activation_does_not_overflow(has_data, checkpoint, exported, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scaled = scale_hidden_activation(exported[0], 2**17)
    monkeypatch.setattr(export_pipeline, "export_graph", lambda detector, shape: (scaled, exported[1]))
    export(checkpoint, "model.onnx", size=SIZE, precision="fp16", data=data if has_data else None, score=False)
    expected = RUNTIMES["ONNX Runtime"](scaled.SerializeToString())(make_feed(5))[1]
    actual = RUNTIMES["ONNX Runtime"]((tmp_path / "model.onnx").read_bytes())(make_feed(5))[1]
    assert not find_nonfinite_fp16_tensors(onnx.load("model.onnx"), make_feed(5))
    assert actual == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(("ignored", "expected_seed"), [("", 0), ("train*", 1)])
def test_export_fp16_calibrates_on_train_else_val(
    ignored, expected_seed, checkpoint, data, tmp_path, cached_export, monkeypatch
):
    dataset, feeds = shutil.copytree(data, tmp_path / "data", ignore=shutil.ignore_patterns(ignored)), []
    monkeypatch.setattr(
        export_pipeline, "convert_precision", lambda graph, precision, given: feeds.extend(given) or graph
    )
    export(checkpoint, tmp_path / "model.onnx", size=SIZE, precision="fp16", data=dataset, score=False)
    assert [np.array_equal(given["images"], make_feed(expected_seed)["images"]) for given in feeds] == [True]


def test_export_fp16_missing_explicit_data_raises_user_error(checkpoint, tmp_path, cached_export):
    arguments = "--output", tmp_path / "model.onnx", "--precision", "fp16", "--no-score", "--data", tmp_path / "absent"
    assert "absent" in get_cli_error("export", checkpoint, *arguments)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["detr", "mask_rcnn"])
def test_convert_precision_dynamic_graph_preserves_scores(name, data, tmp_path, monkeypatch):
    # With random per-rank weights, a rounding error that swaps two queries would change their scores completely.
    config, settings = models.MODELS["rank_detr"]
    unranked = [f"decoder.{x}=False" for x in ("mixed_selection", "query_rank_layer", "rank_adaptive_head")]
    monkeypatch.setitem(models.MODELS, "detr", (config, settings + unranked))
    detector = load_pytorch_detector(write_checkpoint(name, tmp_path / "model.pth"), score_threshold=0.0, tile="off")
    original, image = export_graph(detector, None)[0], make_probe_image(*SIZE, seed=0)  # the calibration image
    calibration = export_pipeline._load_split(detector, str(data), "train")
    for precision, tolerance in [("fp16", 5e-3), ("int8", 5e-2)]:
        converted = convert_precision(original, precision, export_pipeline._collect_feeds(original, calibration))
        assert count_weight_bytes(converted) < 0.6 * count_weight_bytes(original)
        scores = RUNTIMES["ONNX Runtime"](converted.SerializeToString())({"image": image})[1]
        assert scores[:5] == pytest.approx(detector(image).scores[:5].numpy(), abs=tolerance)
    without_data = convert_precision(original, "fp16", export_pipeline._generate_synthetic_feeds(original))
    assert count_weight_bytes(without_data) < 0.6 * count_weight_bytes(original)


@pytest.mark.parametrize("op_type", ["MatMul", "Gemm"])
def test_smoothquant_outlier_channel_preserves_outputs_and_int8_accuracy(op_type):
    rng = np.random.default_rng(0)
    spread = np.where(np.arange(32) == 3, 1000, 1)
    weights = (rng.normal(size=(32, 8)) / spread[:, None]).astype(np.float32)
    feeds = [{"x": (rng.normal(size=(50, 32)) * spread).astype(np.float32)} for _ in range(4)]
    flags, stored = ({"transB": 1}, weights.T) if op_type == "Gemm" else ({}, weights)
    nodes = [
        onnx.helper.make_node(op_type, ["x", "weights"], ["hidden"], "layer", **flags),
        onnx.helper.make_node("MatMul", ["hidden", "identity"], ["y"], "output"),
    ]
    x, y = (onnx.helper.make_tensor_value_info(name, 1, [50, width]) for name, width in [("x", 32), ("y", 8)])
    constants = map(onnx.numpy_helper.from_array, [stored, np.eye(8, dtype=np.float32)], ["weights", "identity"])
    graph = onnx.helper.make_graph(nodes, "", [x], [y], list(constants))
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 18)], ir_version=10)

    def compute_error(changed):
        return np.std(RUNTIMES["ONNX Runtime"](changed.SerializeToString())(feeds[0])[0] - feeds[0]["x"] @ weights)

    assert compute_error(apply_smoothquant(model, nodes[:1], feeds)) < 1e-5
    # The outputs have a standard deviation of 5.6. Without smoothing, all channels but one would round to zero.
    assert compute_error(quantize_to_int8(model, feeds)) < 0.5
