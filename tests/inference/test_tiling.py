"""Tiled inference, with a detector of colored rectangles that is exact at its own scale and misses tiny objects."""

import logging
from dataclasses import asdict, replace

import cv2
import numpy as np
import pytest
import torch
from detectron2.structures import Boxes, Instances
from omegaconf import DictConfig

from align_det import Detector
from align_det.data import Resize, Split
from align_det.data.datasets.digits import DIGIT_NAMES
from align_det.data.datasets.split import make_annotation, make_record
from align_det.engine.precision import Precision
from align_det.inference.model_loading import TrainedModel
from align_det.inference.tiling import TileGrid, TrainedSizes
from align_det.modeling import DetectionModel
from align_det.modeling.meta_arch.base import Limits
from tests.commands.helpers import EXACT, read_json, run_cli, write_coco_split
from tests.data.writers import make_random_image
from tests.helpers import CPU, assert_same_detections, get_error_message
from tests.inference.models import write_checkpoint
from tests.training.runs import run_training

SIDE = 100
SIZES = TrainedSizes(image_size=SIDE, scale=1, min_scale=1, small_object=8, large_object=50, was_cropped=False)


class RectangleDetector(DetectionModel):
    """Detect connected components, with one class per color channel. Those under 7 pixels long are missed."""

    num_classes, input_format, size_divisibility, is_replayable = 3, "RGB", 1, False
    limits, losses, compilable_parts = Limits(100), None, None

    def __init__(self):
        super().__init__()
        self.unused, self.batch_sizes = torch.nn.Parameter(torch.zeros(1)), []

    def set_limits(self, limits):
        pass

    def outputs(self, images):
        self.batch_sizes.append(len(images))
        return images.unpad()

    def detections(self, outputs, sizes):
        return [self.find_rectangles(image) for image in outputs]

    def find_rectangles(self, image):
        rows = []
        for class_id, channel in enumerate((image > 127).byte().numpy()):
            components = cv2.connectedComponentsWithStats(np.ascontiguousarray(channel))[2][1:, :4].tolist()
            rows += [
                [x, y, x + width, y + height, class_id] for x, y, width, height in components if max(width, height) >= 7
            ]
        rows = torch.tensor(rows).view(-1, 5).long()
        fields = {"pred_boxes": Boxes(rows[:, :4]), "scores": torch.full([len(rows)], 0.9), "pred_classes": rows[:, 4]}
        return Instances(image.shape[1:], **fields)


def build_detector(sizes=SIZES, static_input_shape=None, **options):
    model, cfg = RectangleDetector(), DictConfig({"dataloader": {"masks": False, "image_size": SIDE}})
    model.static_input_shape = static_input_shape
    trained = TrainedModel(model, cfg, [Resize(SIDE)], list("rgb"), [0, 1, 2], True, "", 0.3, sizes=sizes)
    return Detector(trained, Precision(CPU, "fp32"), **options)


def make_scene(seed, height, width, sides=(9, 60), num_attempts=400):
    """Return an image of disjoint rectangles, and their boxes, scores and classes."""
    random, image, rows = np.random.default_rng(seed), np.zeros((height, width, 3), np.uint8), []
    for _ in range(num_attempts):
        size = np.exp(random.uniform(*np.log(sides), 2)).astype(int).clip(max=(width, height))
        x, y = random.integers(np.subtract((width, height), size) + 1)
        if not image[max(y - 8, 0) : y + size[1] + 8, max(x - 8, 0) : x + size[0] + 8].any():
            rows.append([x, y, x + size[0], y + size[1], random.integers(3)])
            image[y : y + size[1], x : x + size[0], rows[-1][4]] = 255
    rows = torch.tensor(np.array(rows))
    return image, (rows[:, :4].float(), torch.full([len(rows)], 0.9), rows[:, 4])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("size", "sides"), [((430, 610), (9, 60)), ((500, 380), (9, 250)), ((60, 900), (9, 40))])
def test_tiling_any_scene_returns_each_object_once_and_complete(seed, size, sides):
    image, objects = make_scene(seed, *size, sides)
    detector = build_detector(tile=SIDE)
    # An object that only the whole image contains is accurate to one downscaled pixel.
    assert_same_detections(detector(image), *objects, box_tolerance=max(size) / SIDE)
    assert max(detector.model.batch_sizes) > 1


def test_get_windows_any_size_covers_image_with_overlap():
    for height, width in [(101, 100), (180, 181), (50, 1000), (777, 333)]:
        tiles = np.array(TileGrid((100, 100), 100, []).get_windows((height, width)))
        assert (tiles[:, 2:] - tiles[:, :2] == np.minimum(100, (width, height))).all()
        assert tiles[0, :2].tolist() == [0, 0]
        assert tiles[-1, 2:].tolist() == [width, height]
        assert all(np.diff(np.unique(starts)).max(initial=0) <= 70 for starts in tiles[:, :2].T)


def test_auto_tiling_wider_scene_tiles_and_warns(caplog):
    image, objects = make_scene(0, 500, 700, sides=(9, 30))
    assert len(build_detector(tile="off")(image)) == len(build_detector(sizes=None)(image)) < len(objects[0]) / 2
    with caplog.at_level(logging.WARNING, "align_det"):
        assert_same_detections(build_detector()(image), *objects, box_tolerance=1)
    assert "A 700x500 image is split into" in caplog.text


def test_auto_tiling_without_sizes_suggests_tiles_once(caplog):
    with caplog.at_level(logging.WARNING, "align_det"):
        assert list(map(len, build_detector(sizes=None)([make_scene(0, 600, 600, sides=(9, 12))[0]] * 2))) == [0, 0]
    assert caplog.text.count("pass --tile N") == 1


@pytest.mark.parametrize("zoom", [1, 1.5, 5])
def test_auto_tiling_upscaled_scene_is_not_tiled(zoom):
    image = cv2.resize(
        make_scene(0, 100, 130, sides=(12, 40))[0], None, fx=zoom, fy=zoom, interpolation=cv2.INTER_NEAREST
    )
    detector = build_detector()
    actual, expected = detector(image), build_detector(tile="off")(image)
    assert_same_detections(actual, expected.pred_boxes.tensor, expected.scores, expected.pred_classes)
    assert detector.model.batch_sizes == [1]


def test_auto_tiling_after_crop_training_tiles_close_up():
    image = np.zeros((400, 400, 3), np.uint8)
    image[20:320, 20:320, 0] = image[370:380, 370:380, 1] = 255
    assert [len(build_detector(replace(SIZES, was_cropped=x))(image)) for x in (False, True)] == [1, 2]


def test_tiling_static_input_shape_sets_tile_shape():
    image, objects = make_scene(0, 300, 400)
    detector = build_detector(static_input_shape=(2, 100, 150), tile=SIDE)
    assert_same_detections(detector(image), *objects, box_tolerance=4)
    assert detector.model.batch_sizes == [1, *[2] * 8]


def test_trained_sizes_from_split_are_in_input_pixels():
    records = [make_record("", 0, 4000, 3000) | {"annotations": [make_annotation([0, 0, 40, 10], 0)]}]
    split = Split("", ("a",), records)
    assert asdict(TrainedSizes.from_split(split, Resize(300))) == pytest.approx(
        asdict(TrainedSizes(300, 0.1, 0.1, 2, 2, False))
    )
    assert TrainedSizes.from_split(split, Resize(300), min_scale=0.5) == TrainedSizes(300, 0.5, 0.5, 10, 10, True)


def test_trained_sizes_invalid_record_raises_user_error():
    assert "a.pth: its record of the training sizes is damaged" in get_error_message(
        TrainedSizes.from_stored, {"scale": 0}, "a.pth"
    )


def test_predict_and_evaluate_large_image_tile_identically(tmp_path, capsys):
    file, image = write_checkpoint("ota", tmp_path / "model.pth"), make_random_image(0, (300, 200))
    sizes = replace(SIZES, image_size=96, was_cropped=True)
    torch.save(torch.load(file) | {"sizes": sizes.to_stored()}, file)
    data = write_coco_split(tmp_path / "data", "val", image, {DIGIT_NAMES[0]: 0}, [(DIGIT_NAMES[0], (5, 5, 40, 40))])

    def predict_scores(*options):
        run_cli("predict", file, data / "val", "--output", tmp_path, "--score-threshold", 0, *options, *EXACT)
        return [row["score"] for row in read_json(tmp_path / "detections.json")]

    scores = predict_scores()
    assert "1 of the images were tiled" in capsys.readouterr().out
    assert len({tuple(x) for x in (scores, predict_scores("--tile", 96), predict_scores("--tile", "off"))}) == 3
    run_cli("evaluate", file, "--data", data, "--output", tmp_path, *EXACT)
    assert [row["score"] for row in read_json(next(tmp_path.glob("*_val/coco_results.json")))] == scores


def test_train_on_crops_records_sizes_and_validates_with_tiles(tmp_path, capsys):
    for seed, split in enumerate(["train", "val"]):
        data = write_coco_split(
            tmp_path / "data", split, make_random_image(seed, (256, 192)), {"a": 0}, [("a", (5, 5, 21, 21))]
        )
    canvas = "dataloader.train.canvas={_target_: align_det.data.Canvas, min_scale: 1.0}"
    run = run_training(data, tmp_path / "run", canvas, "train.max_iter=1")
    assert Detector.load(run).trained.sizes == TrainedSizes(64, 1, 1, 16, 16, was_cropped=True)
    assert "A 256x192 image is split into 6 overlapping tiles" in capsys.readouterr().out


def test_tiling_small_tile_raises_user_error():
    assert "at least 32" in get_error_message(build_detector, tile=8)


def test_tiling_mask_model_raises_user_error(tmp_path):
    assert "also gives masks" in get_error_message(
        Detector.load, write_checkpoint("mask_rcnn", tmp_path / "model.pth"), tile=64
    )
