"""Test mosaics on colored rectangles over black, so that the pixels determine the expected boxes."""

import shutil
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from align_det.data import (
    Canvas,
    LoaderSchedule,
    RandomErase,
    RandomFlip,
    Resize,
    SemiSupervisedLoader,
    Split,
    TrainLoader,
)
from align_det.data.datasets.split import make_annotation, make_record
from align_det.data.transforms import mosaic
from align_det.data.transforms.augmentations import ZoomAndShift
from align_det.ops.boxes import apply_affine_to_boxes
from tests.helpers import assert_close, get_error_message


def write_split(directory, sizes, object_side=None):
    """Write images that each have one rectangle, in the color channel of its class."""
    rng, records = np.random.default_rng(0), []
    for index, (width, height) in enumerate(sizes):
        sides = np.array([object_side] * 2 if object_side else [width // 3, height // 2])
        left, top = rng.integers((width, height) - sides)
        pixels = np.zeros((height, width, 3), np.uint8)
        pixels[top : top + sides[1], left : left + sides[0], index % 3] = 255
        Image.fromarray(pixels).save(directory / f"{index}.png", compress_level=1)
        records.append(make_record(directory / f"{index}.png", index, width, height))
        records[-1]["annotations"] = [make_annotation([left, top, left + sides[0], top + sides[1]], index % 3)]
    return Split("set", ("red", "green", "blue"), records)


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    return write_split(tmp_path_factory.mktemp("rectangles"), [(400, 300), (160, 120), (90, 120)] * 3)


def build_loader(split, canvas, loader_class=TrainLoader, **options):
    options = {"augmentations": [Resize(96), RandomFlip()], "image_format": "RGB", "total_batch_size": 4} | options
    return loader_class(dataset=split, canvas=canvas, **options)


def collect_samples(loader, num_iters):
    return [sample for batch in islice(loader, num_iters) for sample in batch]


def assert_boxes_match_pixels(image, boxes, classes):
    """Allow for two pixels of interpolation blur."""
    inner, outer = torch.zeros(2, *image.shape, dtype=torch.bool)
    for (left, top, right, bottom), channel in zip(boxes.round().int().tolist(), classes, strict=True):
        inner[channel, top + 2 : max(0, bottom - 2), left + 2 : max(0, right - 2)] = True
        outer[channel, max(0, top - 2) : bottom + 2, max(0, left - 2) : right + 2] = True
    is_colored = image > 200
    assert is_colored[inner].all()
    assert not is_colored[~outer].any()


@pytest.mark.parametrize("mosaic", [0, 1])
def test_canvas_samples_have_mean_size_and_boxes_on_objects(split, mosaic):
    samples = collect_samples(build_loader(split, Canvas(mosaic=mosaic, max_zoom=2.5)), 15)
    assert {sample["image"].shape for sample in samples} == {(3, 96, 128)}
    assert max(len(sample["instances"]) for sample in samples) == (4 if mosaic else 1)
    for sample in samples:
        labels = sample["instances"]
        assert_boxes_match_pixels(sample["image"], labels.gt_boxes.tensor, labels.gt_classes)


def test_canvas_clean_phase_disables_mosaic(split):
    batches = list(islice(build_loader(split, Canvas(mosaic=1, clean_share=0.25), max_iter=8), 8))
    assert [max(len(sample["instances"]) for sample in batch) > 1 for batch in batches] == [True] * 6 + [False] * 2


def test_canvas_batches_independent_of_workers_start_iter_and_cache(split, monkeypatch):
    expected = collect_samples(build_loader(split, Canvas(), max_iter=6), 6)[8:]
    resumed = build_loader(split, Canvas(), max_iter=6, num_workers=2)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
    uncached = build_loader(split, Canvas(), max_iter=6)
    for loader in (resumed, uncached):
        batches = loader.iter_batches(list, LoaderSchedule(start_iter=2, max_iter=6))
        for sample, other in zip(collect_samples(batches, 4), expected, strict=True):
            assert torch.equal(sample["image"], other["image"])
            assert torch.equal(sample["instances"].gt_boxes.tensor, other["instances"].gt_boxes.tensor)


def test_canvas_large_images_cropped_at_min_scale_and_decoded_once(tmp_path, monkeypatch):
    split, reads, read = write_split(tmp_path, [(1600, 1200)] * 2, object_side=12), [], mosaic.read_record
    monkeypatch.setattr(mosaic, "read_record", lambda record: reads.append(record) or read(record))
    loader = build_loader(split, Canvas(mosaic=0, max_zoom=1, min_scale=1), min_visible_share=0.999)
    boxes = torch.cat([sample["instances"].gt_boxes.tensor for sample in collect_samples(loader, 10)])
    assert len(boxes) >= 20  # of 40 crops, each a 156th of its image
    assert_close(boxes[:, 2:] - boxes[:, :2], torch.full((len(boxes), 2), 12), atol=1e-3)
    assert len(reads) == 2
    assert loader.dataset_size == 312


@pytest.fixture(scope="module")
def ssl_loader(split):
    views = {"weak_augmentations": [], "strong_augmentations": [ZoomAndShift(), RandomErase(max_side=0.0)]}
    options = {"unlabeled": Split("", (), []), "unlabeled_batch_size": 4, **views}
    return build_loader(split.withhold_labels(34, fold=1), Canvas(), SemiSupervisedLoader, **options)


def test_canvas_withheld_labels_match_weak_view(ssl_loader):
    withheld = ssl_loader.load_withheld_samples(limit=100)
    assert len(withheld) == 6
    for sample in withheld:
        labels = sample["instances"]
        assert_boxes_match_pixels(sample["image"], labels.gt_boxes.tensor, labels.gt_classes)


def test_canvas_weak_to_strong_maps_boxes_to_strong_view(ssl_loader):
    unlabeled = [sample for sample in collect_samples(ssl_loader, 3) if "strong_image" in sample]
    assert len(unlabeled) == 12
    for sample in unlabeled:
        assert "instances" not in sample
        channels, rows, columns = (sample["image"] > 128).nonzero(as_tuple=True)
        box = torch.tensor([[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]]).float()
        strong_box = apply_affine_to_boxes(box, sample["weak_to_strong"]).clamp(min=0)
        assert_boxes_match_pixels(sample["strong_image"], strong_box, channels[:1])


def test_canvas_without_leading_resize_raises_user_error(split):
    assert "must be the first of" in get_error_message(build_loader, split, Canvas(), augmentations=[RandomFlip()])


def test_canvas_option_out_of_range_raises_user_error():
    assert "mosaic is 2" in get_error_message(Canvas, mosaic=2)
    assert "max_zoom is 0.5" in get_error_message(Canvas, max_zoom=0.5)
