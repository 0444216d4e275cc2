"""Static-shape export, run in ONNX Runtime, OpenVINO and OpenCV."""

import json
import logging
import re

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image

from align_det import export
from align_det.exporting.onnx_utils import make_probe_image
from align_det.inference.onnx_model import LetterboxResize, load_exported
from benchmarks.runtimes import RUNTIMES
from tests.commands.helpers import get_cli_error, run_cli
from tests.docs.test_manual import run_page, workspace  # noqa: F401
from tests.exporting import tensorrt
from tests.exporting.examples import assert_same_instances, load_onnx_detector, load_pytorch_detector, write_checkpoint
from tests.helpers import ROOT, assert_same_detections, get_error_message
from tests.inference import models

SIZE = 96, 120  # not a multiple of 32, so the graph pads
DEFORMABLE = "finetune/fcos_R18", [*models.RESNET, *models.NARROW, "head.num_convs=1", "head.deformable_last_conv=True"]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_checkpoint("augfpn", tmp_path_factory.mktemp("model") / "model.pth")


@pytest.fixture(scope="module")
def file(checkpoint):
    run_cli("export", checkpoint, "--output", checkpoint.with_suffix(".onnx"), "--size", "96x120")
    return checkpoint.with_suffix(".onnx")


def assert_runtimes_match_pytorch(checkpoint, file, runtimes):
    assert not tensorrt.find_unsupported_nodes(onnx.load(file))
    images = [make_probe_image(*SIZE, seed) for seed in range(3)]  # with a batch size of 2, the last batch is partial
    expected = load_pytorch_detector(checkpoint, score_threshold=0.0, max_detections=20)(images)
    for runtime in runtimes:
        actual = load_onnx_detector(file, RUNTIMES[runtime], score_threshold=0.0, max_detections=20)(images)
        for pair in zip(expected, actual, strict=True):
            assert_same_instances(*pair)


def test_static_export_in_all_runtimes_matches_pytorch(checkpoint, file):
    assert_runtimes_match_pytorch(checkpoint, file, RUNTIMES)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ota", "consistent_teacher", "deformable", "dinov2", "rank_detr"])
def test_static_export_of_each_architecture_matches_pytorch(name, tmp_path, monkeypatch):
    monkeypatch.setitem(models.MODELS, "deformable", DEFORMABLE)
    checkpoint = write_checkpoint(name, tmp_path / "model.pth")
    file = export(checkpoint, tmp_path / "model.onnx", size=SIZE, batch=2).file
    assert_runtimes_match_pytorch(checkpoint, file, [x for x in RUNTIMES if (name, x) != ("rank_detr", "OpenCV")])


def test_static_export_has_static_shapes(file):
    model = onnx.load(file)
    values = [*model.graph.input, *model.graph.output]
    shapes = {x.name: [axis.dim_value for axis in x.type.tensor_type.shape.dim] for x in values}
    assert shapes == {"images": [1, 3, *SIZE], "boxes": [1, 1000, 4], "scores": [1, 1000], "classes": [1, 1000]}


def test_static_export_metadata_matches_detector(checkpoint, file):
    model, detector = onnx.load(file), load_pytorch_detector(checkpoint)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    assert json.loads(metadata["classes"]) == detector.classes
    assert json.loads(metadata["class_thresholds"]) == list(detector.class_thresholds.values())
    assert json.loads(metadata["nms"])["iou"] == detector.model.postprocessor.nms_threshold
    assert json.loads(metadata["resizing"])["padding"] == detector.model.pixel_mean.flatten().tolist()


def test_static_export_contains_no_local_paths(file):
    assert not any(bytes(path) in file.read_bytes() for path in (ROOT, file.parent))


def test_static_export_smaller_image_is_padded_as_in_pytorch(checkpoint, file):
    image = make_probe_image(96, 101, seed=1)
    options = {"score_threshold": 0.0, "max_detections": 20}
    assert_same_instances(
        load_pytorch_detector(checkpoint, **options)(image), load_onnx_detector(file, **options)(image)
    )


def test_docs_postprocessing_example_matches_detector(file, tmp_path, monkeypatch):
    photo, model = Image.fromarray(make_probe_image(300, 211, seed=1)), onnx.load(file)
    unfiltered = load_onnx_detector(file, score_threshold=0.0)(photo)
    thresholds = [float(unfiltered.scores[20 + n : 22 + n].mean()) for n in range(10)]
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    onnx.helper.set_model_props(model, metadata | {"class_thresholds": json.dumps(thresholds)})
    monkeypatch.chdir(tmp_path)
    onnx.save(model, "fixed.onnx")

    names = {"json": json, "np": np, "onnxruntime": onnxruntime, "Image": Image, "photo": photo}
    exec(re.search(r"```python\n(import cv2.*?)```", (ROOT / "docs/export.md").read_text(), re.DOTALL)[1], names)
    boxes, scores, classes = (torch.tensor(names[name]) for name in ("boxes", "scores", "classes"))
    assert len(boxes) > 10
    assert_same_detections(load_onnx_detector(tmp_path / "fixed.onnx")(photo), boxes.float(), scores, classes)


@pytest.mark.slow
def test_docs_export_page_runs(workspace):  # noqa: F811
    run_page("export.md")
    assert load_exported(workspace / "small.onnx").model.metadata.precision == "int8"
    assert (workspace / "output/predictions/photo_detections.jpg").is_file()
    assert any(workspace.rglob("small.onnx/*/coco_results.json"))


def test_letterbox_resize_any_image_fits_input_size_exactly():
    rng = np.random.default_rng(0)
    for height, width, *size in rng.integers(1, 300, (300, 4)).tolist():
        fitted = LetterboxResize(height, width, True).get_transform(np.empty((*size, 3)))
        assert max(fitted.new_h - height, fitted.new_w - width) == 0


def test_static_export_too_few_candidates_warns_once(file, caplog):
    detector = load_onnx_detector(file, score_threshold=1e-6)
    with caplog.at_level(logging.WARNING):
        detector([make_probe_image(*SIZE, seed) for seed in range(3)])
    assert caplog.text.count("objects may be missing") == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--size", "96by128"], "Give the height and the width"),
        (["--size", "0x96"], "positive integers"),
        (["--size", "96", "--batch", "0"], "positive integers"),
        (["--size", "9000x9000"], "pixels per batch"),
        (["--batch", "2"], "needs --size too"),
        (["--size", "96", "--image-size", "64"], "leave --image-size out"),
        (["--precision", "int8", "--max-ap-loss", "nan"], "non-negative"),
    ],
)
def test_export_invalid_arguments_raise_user_error(arguments, message, checkpoint, tmp_path):
    assert message in get_cli_error("export", checkpoint, "--output", tmp_path / "model.onnx", *arguments)
    assert not list(tmp_path.iterdir())


def test_static_export_of_rcnn_raises_user_error(tmp_path):
    checkpoint = write_checkpoint("augfpn_faster_rcnn", tmp_path / "model.pth")
    assert "without --size" in get_cli_error("export", checkpoint, "--output", tmp_path / "model.onnx", "--size", "96")


def test_load_exported_invalid_file_raises_user_error(file, tmp_path):
    def replace_metadata(**properties):
        model = onnx.load(file)
        metadata = {entry.key: entry.value for entry in model.metadata_props} | properties
        onnx.helper.set_model_props(model, {key: value for key, value in metadata.items() if value is not None})
        return model.SerializeToString()

    cases = {
        file.read_bytes()[:5000]: "cannot be read as an ONNX file",
        b"": "does not describe itself",
        replace_metadata(align_det=None): "does not describe itself",
        replace_metadata(align_det='{"format": 2}'): "newer align_det",
        replace_metadata(classes='["one"]'): "metadata cannot be read",
        replace_metadata(resizing='{"height": 1}'): "cannot be loaded",
    }
    for content, message in cases.items():
        (tmp_path / "other.onnx").write_bytes(content)
        assert message in get_error_message(load_exported, tmp_path / "other.onnx")
    assert "No such file" in get_error_message(load_exported, tmp_path / "absent.onnx")


def test_export_of_onnx_file_raises_user_error(file, tmp_path):
    assert "already exported" in get_cli_error("export", file, "--output", tmp_path / "again.onnx")
