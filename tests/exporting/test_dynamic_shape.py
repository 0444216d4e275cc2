"""Dynamic-shape export. tests/commands/test_predict_evaluate.py runs every architecture in ONNX Runtime."""

import io

import numpy as np
import onnx
import pytest
import torch

from align_det import export
from align_det.data import Resize
from align_det.exporting.dynamic_shape import resize_image
from align_det.exporting.onnx_utils import OPSET, make_probe_image, suppress_output
from align_det.modeling import PostProcessor
from benchmarks.runtimes import RUNTIMES
from tests.commands.helpers import get_cli_error
from tests.exporting.examples import assert_same_instances, load_onnx_detector, load_pytorch_detector, write_checkpoint

OTHER_MODELS = "dinov2", "rank_detr", "augfpn_faster_rcnn"


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_checkpoint("augfpn", tmp_path_factory.mktemp("model") / "model.pth")


@pytest.mark.parametrize("runtime", ["ONNX Runtime", "OpenVINO"])
@pytest.mark.parametrize("antialias", [True, False])
def test_resize_image_exported_matches_training_within_one_gray_level(antialias, runtime):
    resize = Resize(96, antialias=antialias)

    class ResizeModule(torch.nn.Module):
        def forward(self, image):
            return resize_image(image, resize)

    options = {"input_names": ["image"], "dynamic_axes": {"image": [0, 1]}, "opset_version": OPSET, "dynamo": False}
    with suppress_output():
        torch.onnx.export(ResizeModule(), (torch.zeros(20, 20, 3, dtype=torch.uint8),), file := io.BytesIO(), **options)
    session = RUNTIMES[runtime](file.getvalue())
    for size in [(31, 50), (160, 240), (400, 263), (100, 900), (96, 96), (1, 7), (1501, 2003)]:
        pixels = make_probe_image(*size, seed=0)
        expected = resize.get_transform(pixels).apply_image(pixels)
        difference = np.abs(session({"image": pixels})[0].transpose(1, 2, 0) - expected)
        assert difference.max() <= 1
        assert not antialias or difference.mean() < 0.01  # a bias of 0.05 gray levels shifts boxes by half a pixel


@pytest.mark.parametrize("name", ["augfpn", *(pytest.param(name, marks=pytest.mark.slow) for name in OTHER_MODELS)])
def test_dynamic_export_in_openvino_matches_pytorch(name, tmp_path):
    checkpoint = write_checkpoint(name, tmp_path / "model.pth")
    file = export(checkpoint, tmp_path / "model.onnx", score_threshold=0.0, max_detections=20).file
    assert not any(x.name == "antialias" and x.i for node in onnx.load(file).graph.node for x in node.attribute)
    images = [make_probe_image(96, 130, seed=1), make_probe_image(150, 96, seed=2)]
    expected = load_pytorch_detector(checkpoint, score_threshold=0.0, max_detections=20)(images)
    for pair in zip(expected, load_onnx_detector(file, RUNTIMES["OpenVINO"])(images), strict=True):
        assert_same_instances(*pair)


def test_dynamic_export_class_thresholds_are_stored_and_overridable(checkpoint, tmp_path):
    image = make_probe_image(96, 120, seed=1)
    unfiltered = load_pytorch_detector(checkpoint, score_threshold=0.0)(image)
    detector = load_pytorch_detector(
        checkpoint, score_threshold=float(unfiltered.scores[30:32].mean()), max_detections=8
    )
    detector.score_threshold = {detector.classes[unfiltered.pred_classes[0]]: 1.0}
    file = export(checkpoint, tmp_path / "model.onnx", score_threshold=detector.class_thresholds, max_detections=8).file

    _, scores, classes = RUNTIMES["ONNX Runtime"](file.read_bytes())({"image": image})
    assert unfiltered.pred_classes[0] not in classes
    assert scores == pytest.approx(detector(image).scores.numpy(), abs=1e-4)
    assert_same_instances(detector(image), load_onnx_detector(file)(image))
    assert_same_instances(
        unfiltered, load_onnx_detector(file, score_threshold=0.0, max_detections=len(unfiltered))(image)
    )


def test_export_parity_mismatch_writes_no_file(checkpoint, tmp_path, monkeypatch):
    detect = PostProcessor._detect

    def detect_with_size_dependence(self, predictions, image, size):
        instances = detect(self, predictions, image, size)
        instances.scores = instances.scores * int(size[0]) / 200
        return instances

    monkeypatch.setattr(PostProcessor, "_detect", detect_with_size_dependence)
    assert "so it was not written" in get_cli_error("export", checkpoint, "--output", tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_export_output_without_onnx_suffix_raises_user_error(checkpoint):
    assert "ends in .onnx" in get_cli_error("export", checkpoint, "--output", checkpoint)
