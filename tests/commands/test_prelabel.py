"""`predict --labels` writes datasets that `check` reads back exactly, in formats that labeling tools import."""

import csv
import shutil
from collections import defaultdict
from pathlib import Path
from urllib.parse import unquote
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from detectron2.structures import Boxes, Instances
from PIL import ExifTags, Image

import align_det
from align_det.data import load_split
from align_det.data.image_io import ImageReader
from align_det.data.video_io import VideoWriter
from align_det.evaluation.active_learning import compute_uncertainty, make_thumbnail, rank_for_labeling
from tests.commands.helpers import EXACT, get_cli_error, read_json, run_cli
from tests.helpers import assert_close
from tests.inference.models import write_checkpoint

CLASSES = ['<b>&"猫', "no", "7", "a b", "it's", "$x", "-", "images", "null", "{{x}}"]
STEMS = ["classes", "#1", "=1+1", "a b 1", "a.b", "x\ny", "Same", "sub/same", "<i>&"]
BOX_TOLERANCE = 0.0101  # per side: the YOLO reader rounds both ends of a box to 0.01 pixels
EXPECTED_FILES = {
    "coco": {"annotations/instances_train.json", "images/train/a.b.jpg"},
    "yolo": {"data.yaml", "train.txt", "images/train/a.b.jpg", "labels/train/a.b.txt"},
    "voc": {"labelmap.txt", "ImageSets/Main/train.txt", "JPEGImages/a.b.jpg", "Annotations/a.b.xml"},
}


@pytest.fixture(scope="module")
def scene(digits, tmp_path_factory):
    """Return a model, images with edge-case names and formats, and a threshold that leaves some without boxes."""
    directory = tmp_path_factory.mktemp("prelabel")
    model, photos = write_checkpoint("tood", directory / "model.pth"), directory / "photos"
    torch.save(torch.load(model) | {"classes": CLASSES}, model)
    (photos / "sub").mkdir(parents=True)
    for index, stem in enumerate(STEMS):
        shutil.copy(digits / f"train/{index:05d}.jpg", photos / f"{stem}.jpg")
    image, tags = Image.open(digits / "val/00000.jpg").resize((96, 64)), Image.Exif()
    tags[ExifTags.Base.Orientation] = 6
    image.save(photos / "rotated.jpg", exif=tags)
    Image.fromarray(np.asarray(image.convert("L"), np.uint16) * 16).save(photos / "wide.png")
    image.save(photos / "scan.tif", save_all=True, append_images=[image.rotate(180)])
    detector = align_det.Detector.load(model, score_threshold=0, device="cpu", precision="fp32")
    best_scores = sorted(detections.scores[0].item() for detections in detector(sorted(photos.rglob("*.jpg"))))
    return model, photos, ["--score-threshold", (best_scores[2] + best_scores[3]) / 2, "--no-draw", *EXACT]


def read_labeling_order(output):
    with (output / "labelling_order.csv").open(newline="") as stream:
        return list(csv.DictReader(stream))


@pytest.mark.parametrize("format_name", EXPECTED_FILES)
def test_prelabel_any_format_round_trips_boxes(format_name, scene, tmp_path):
    model, photos, options = scene
    run_cli("predict", model, photos, "--output", tmp_path / "baseline", *options)
    run_cli("predict", model, photos, "--output", tmp_path, "--labels", format_name, *options)
    assert read_json(tmp_path / "detections.json") == read_json(tmp_path / "baseline/detections.json")
    assert all((tmp_path / "labels" / name).is_file() for name in EXPECTED_FILES[format_name])
    report = align_det.check(tmp_path / "labels")
    assert report.format == format_name
    assert report.is_usable is True

    detections, labels_by_file = defaultdict(list), {}
    for entry in read_json(tmp_path / "detections.json"):
        detections[entry["file_name"], str(entry.get("frame", ""))].append((entry["category_name"], entry["bbox"]))
    for split in (load_split(str(tmp_path / "labels"), name) for name in ("train", "val")):
        for record in split.records:
            labels = [(split.classes[x["category_id"]], x["bbox"]) for x in record["annotations"]]
            labels_by_file[record["file_name"]] = [
                (name, [x1, y1, x2 - x1, y2 - y1]) for name, (x1, y1, x2, y2) in labels
            ]
    rows = read_labeling_order(tmp_path)
    assert len(rows) == len(labels_by_file) == len(STEMS) + 4 > len(detections) > 4
    for row in rows:
        written, expected = labels_by_file[str(tmp_path / row["image"])], detections[row["source"], row["frame"]]
        assert [name for name, _ in written] == [name for name, _ in expected]
        assert_close([box for _, box in written], [box for _, box in expected], atol=BOX_TOLERANCE)


def test_prelabel_images_and_label_studio_tasks_match_model_input(scene, tmp_path):
    model, photos, options = scene
    video = VideoWriter(tmp_path / "clip.mp4", (64, 64), 5)
    for gray in (50, 200):
        video.write(np.full((64, 64, 3), gray, np.uint8))
    video.close()
    run_cli("predict", model, photos, tmp_path / "clip.mp4", "--output", tmp_path, "--labels", "coco", *options)
    images = tmp_path / "labels/images/train"
    assert (images / "a.b.jpg").read_bytes() == (photos / "a.b.jpg").read_bytes()
    assert Image.open(images / "rotated.jpg").size == (64, 96)
    assert dict(Image.open(images / "rotated.jpg").getexif()) == {}
    assert np.array_equal(Image.open(images / "wide.png"), ImageReader().read_file(photos / "wide.png"))
    first_page = ImageReader().read_file(photos / "scan.tif")
    assert np.array_equal(Image.open(images / "scan-page2.png"), np.rot90(first_page, 2))
    assert np.asarray(Image.open(images / "clip-frame000001.jpg")).mean() == pytest.approx(200, abs=5)

    tasks = read_json(tmp_path / "label_studio_tasks.json")
    coco = read_json(tmp_path / "labels/annotations/instances_train.json")
    files = [unquote(task["data"]["image"].removeprefix("/data/local-files/?d=")) for task in tasks]
    assert files == [row["image"] for row in read_labeling_order(tmp_path)]
    assert all((tmp_path / file).is_file() for file in files)
    results = [result for task in tasks for result in task["predictions"][0]["result"]]
    for result, label in zip(results, coco["annotations"], strict=True):
        percent = np.array([result["value"][key] for key in ("x", "y", "width", "height")])
        assert_close(
            percent / 100 * ([result["original_width"], result["original_height"]] * 2),
            np.array(label["bbox"]),
            atol=2e-3,
        )
        assert result["value"]["rectanglelabels"] == [CLASSES[label["category_id"] - 1]]
    interface = ElementTree.parse(tmp_path / "label_studio_interface.xml")
    assert [label.get("value") for label in interface.iter("Label")] == CLASSES


def test_prelabel_existing_labels_are_not_overwritten(scene, tmp_path):
    model, photos, options = scene
    (tmp_path / "labels").mkdir()
    (tmp_path / "labels/mine.txt").write_text("an hour's work")
    assert "labels: exists" in get_cli_error(
        "predict", model, photos, "--output", tmp_path, "--labels", "yolo", *options
    )
    assert [file.name for file in tmp_path.rglob("*")] == ["labels", "mine.txt"]


def test_prelabel_write_error_leaves_no_partial_dataset(scene, tmp_path, monkeypatch):
    def raise_disk_full(*_, **__):
        raise OSError(28, "No space left on device")

    model, photos, options = scene
    monkeypatch.setattr(Path, "write_text", raise_disk_full)
    assert "No space" in get_cli_error("predict", model, photos, "--output", tmp_path, "--labels", "voc", *options)
    assert {file.name for file in tmp_path.iterdir()} <= {"detections.json"}


def test_compute_uncertainty_peaks_at_threshold_and_counts_object_once():
    def get_uncertainty(*rows):
        offsets, scores, classes = torch.tensor(rows).float().T
        boxes = Boxes(torch.stack([offsets, offsets, offsets + 9, offsets + 9], 1))
        return compute_uncertainty(
            Instances((99, 99), pred_boxes=boxes, scores=scores, pred_classes=classes.long()), thresholds
        )

    thresholds = torch.tensor([0.4, 0.8])
    assert [get_uncertainty((0, score, 0)) for score in (0.2, 0.3, 0.4, 0.7, 1)] == pytest.approx([0, 0.5, 1, 0.5, 0])
    assert get_uncertainty((0, 0.8, 1), (0, 0.4, 0), (50, 0.3, 0)) == pytest.approx(1.5)


@pytest.mark.parametrize("compared", [2, 1000])
def test_rank_for_labeling_near_duplicate_is_deferred(compared, monkeypatch):
    monkeypatch.setattr("align_det.evaluation.active_learning._COMPARED_IMAGES", compared)
    thumbnails = [make_thumbnail(np.full((32, 32, 3), gray, np.uint8)) for gray in (0, 100, 101, 200, 150)]
    assert rank_for_labeling([1, 9, 8, 0, 3], thumbnails) == [1, 4, 0, 2, 3]
