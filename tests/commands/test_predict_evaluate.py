"""`evaluate`, `predict` and `export`, as users call them."""

import json
import shutil
import subprocess
import sys
from fractions import Fraction

import av
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image

from align_det import Detector
from align_det.cli import _COMMANDS
from align_det.data.datasets.digits import DIGIT_NAMES
from align_det.data.video_io import VideoReader, VideoWriter
from tests.commands.helpers import EXACT, get_cli_error, interrupt_after, read_json, run_cli
from tests.helpers import ROOT, assert_same_detections
from tests.inference.models import METHODS, OTHERS, write_checkpoint


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return str(write_checkpoint("ota", tmp_path_factory.mktemp("model") / "model.pth"))


def to_tensors(rows):
    boxes, scores, classes = (torch.tensor([row[key] for row in rows]) for key in ("bbox", "score", "category_id"))
    return torch.cat([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], dim=1), scores, classes


@pytest.mark.parametrize(
    "name", [x if x == "tood" else pytest.param(x, marks=pytest.mark.slow) for x in [*METHODS, *OTHERS]]
)
def test_evaluate_predict_and_export_any_model_match_detector(name, digits, tmp_path):
    file, image = write_checkpoint(name, tmp_path / "model.pth"), digits / "val/00000.jpg"
    expected = Detector.load(file, score_threshold=0.0, precision="fp32", device="cpu")(image)
    assert len(expected) > 10

    run_cli("predict", file, image, "--output", tmp_path, "--score-threshold", "0", *EXACT)
    assert_same_detections(expected, *to_tensors(read_json(tmp_path / "detections.json")))
    if name != "mask_rcnn":  # the digits have no masks
        run_cli("evaluate", file, "--data", digits, "--output", tmp_path, *EXACT)
        (results,) = tmp_path.glob("*_val/coco_results.json")
        assert_same_detections(expected, *to_tensors([row for row in read_json(results) if row["image_id"] == 0]))
        metrics = read_json(results.with_name("metrics.json"))
        assert metrics.keys() >= {"bbox/AP", "parameters", "flops"}
        assert metrics["flops"] > metrics["parameters"] > 10_000

    run_cli("export", file, "--output", tmp_path / "model.onnx", "--score-threshold", "0")
    model = onnx.load(tmp_path / "model.onnx")
    assert {node.domain for node in model.graph.node} == {""}
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == list(DIGIT_NAMES)
    # At the model's own size nothing is resized, so even the near-ties of random weights must come out the same.
    for pixels in [np.asarray(Image.open(image).resize(size)) for size in [(96, 96), (141, 96), (37, 160)]]:
        boxes, scores, classes = map(torch.from_numpy, session.run(None, {"image": pixels})[:3])
        detector = Detector.load(file, score_threshold=0.0, precision="fp32", device="cpu")
        assert_same_detections(detector(pixels), boxes, scores, classes)


@pytest.mark.parametrize("shape_args", [[], pytest.param(["--size", "96", "--batch", "2"], marks=pytest.mark.slow)])
def test_predict_and_evaluate_exported_file_match_checkpoint(shape_args, checkpoint, digits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_cli("export", checkpoint, "--output", "model.onnx", "--score-threshold", "0", *shape_args)
    image = digits / "val/00000.jpg"
    detector = Detector.load(checkpoint, score_threshold=0, precision="fp32", device="cpu")
    run_cli("predict", "model.onnx", digits / "val", "--output", "out")
    run_cli("evaluate", "model.onnx", "--data", digits)
    for file in (
        tmp_path / "out/detections.json",
        *tmp_path.glob("output/evaluation/model.onnx/*/coco_results.json"),
    ):
        assert_same_detections(detector(image), *to_tensors([row for row in read_json(file) if row["image_id"] == 0]))
    assert file.name == "coco_results.json"
    assert "Give one with --data" in get_cli_error("evaluate", "model.onnx")
    assert "Leave out --image-size" in get_cli_error(
        "predict", "model.onnx", image, "--output", "out", "--image-size", 64
    )


def test_predict_colliding_and_unreadable_inputs_are_preserved_or_skipped(checkpoint, digits, tmp_path, capsys):
    for name in ("a/x.jpg", "a/x.PNG", "a/deeper/x.jpg", "b/x.jpg", "b/x_detections.jpg", "b/naïve name.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(digits / "val/00000.jpg", tmp_path / name)
    (tmp_path / "a/broken.jpg").write_text("no")
    inputs = {file: file.read_bytes() for file in tmp_path.rglob("*.*")}
    sources = tmp_path / "a", *sorted((tmp_path / "b").iterdir()), tmp_path / "absent.jpg"
    message = get_cli_error("predict", checkpoint, *sources, "--output", tmp_path / "b", "--score-threshold", "0")
    assert "2 of the inputs could not be read" in message
    printed = capsys.readouterr().out
    assert "broken.jpg: cannot be read as an image" in printed
    assert "absent.jpg: is missing" in printed
    assert all(file.read_bytes() == content for file, content in inputs.items())
    assert len(set(tmp_path.rglob("*_detections.jpg")) - inputs.keys()) == 6

    rows = read_json(tmp_path / "b/detections.json")
    assert rows[0].keys() == {"image_id", "category_id", "bbox", "score", "file_name", "category_name"}
    assert len({(row["image_id"], row["file_name"]) for row in rows}) == 6
    assert all(row["category_name"] == DIGIT_NAMES[row["category_id"]] for row in rows)


def test_predict_output_in_source_directory_ignores_visualizations(checkpoint, digits, tmp_path):
    shutil.copy(digits / "val/00000.jpg", tmp_path)
    for _ in range(2):
        run_cli("predict", checkpoint, tmp_path, "--output", tmp_path, "--score-threshold", "1")
    assert {file.name for file in tmp_path.iterdir()} == {"00000.jpg", "00000_detections.jpg", "detections.json"}
    assert read_json(tmp_path / "detections.json") == []


def test_predict_video_writes_every_frame(checkpoint, digits, tmp_path):
    writer = VideoWriter(tmp_path / "clip.mp4", (64, 64), rate=5)
    for image in sorted((digits / "val").iterdir()):
        writer.write(np.asarray(Image.open(image)))
    writer.close()
    (tmp_path / "broken.mp4").write_text("no")
    message = get_cli_error("predict", checkpoint, tmp_path, "--output", tmp_path / "out", "--score-threshold", "0")
    assert "1 of the inputs" in message
    assert {row["frame"] for row in read_json(tmp_path / "out/detections.json")} == set(range(5))
    visualization = VideoReader(tmp_path / "out/clip_detections.mp4")
    assert visualization.fps == 5
    assert [frame.shape for frame in visualization.iter_frames()] == [(640, 640, 3)] * 5


def test_video_writer_odd_size_writes_streamable_h264_with_same_colors(tmp_path):
    writer = VideoWriter(file := tmp_path / "odd.mp4", (33, 21), rate=30000 / 1001)
    writer.write(np.full((21, 33, 3), (200, 40, 90), np.uint8))
    writer.close()
    with av.open(file) as video:
        stream = video.streams.video[0]
        assert stream.codec_context.name == "h264"
        assert stream.pix_fmt == "yuv420p"
        assert stream.average_rate == Fraction(30000, 1001)
    assert file.read_bytes().index(b"moov") < file.read_bytes().index(b"mdat")
    (frame,) = VideoReader(file).iter_frames()
    assert frame.shape == (22, 34, 3)
    assert np.abs(frame - np.array([200, 40, 90])).max() <= 4


def test_predict_interrupt_keeps_completed_results(checkpoint, digits, tmp_path, monkeypatch):
    interrupt_after(2, monkeypatch)
    assert get_cli_error("predict", checkpoint, digits / "val", "--output", tmp_path, "--score-threshold", "0") == 130
    assert {row["image_id"] for row in read_json(tmp_path / "detections.json")} == {0, 1}


def test_evaluate_unlabeled_split_writes_results_with_dataset_ids(checkpoint, digits, tmp_path, capsys):
    shutil.copytree(digits / "val", tmp_path / "test2017")
    (tmp_path / "annotations").mkdir()
    images = [{"id": 700 + n, "file_name": f"{n:05d}.jpg"} for n in range(2)]
    categories = [{"id": 50 - n, "name": name} for n, name in enumerate(DIGIT_NAMES)]
    content = json.dumps({"images": images, "categories": categories})
    (tmp_path / "annotations/image_info_test-dev2017.json").write_text(content)
    run_cli("evaluate", checkpoint, "--data", tmp_path, "--split", "test-dev2017", "--output", tmp_path / "out", *EXACT)
    assert "The split has no labels" in capsys.readouterr().out
    rows = read_json(next(tmp_path.glob("out/*/coco_results.json")))
    expected = Detector.load(checkpoint, score_threshold=0.0, precision="fp32", device="cpu")(digits / "val/00001.jpg")
    assert [50 - row["category_id"] for row in rows if row["image_id"] == 701] == expected.pred_classes.tolist()


@pytest.mark.parametrize("command", [[], *([name] for name in _COMMANDS)])
def test_help_without_torch_prints_usage(command):
    program = "import sys; sys.modules['torch'] = None; from align_det.cli import main; main()"
    result = subprocess.run(
        [sys.executable, "-c", program, *command, "--help"], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0
    assert result.stdout[:16] == "usage: align-det"
