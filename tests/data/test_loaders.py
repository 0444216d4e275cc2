import gc
import subprocess
import sys
from dataclasses import replace
from itertools import islice

import numpy as np
import psutil
import pytest
import torch
from detectron2.data.transforms import ResizeShortestEdge
from PIL import ExifTags, Image

from align_det.data import ColorJitter, LoaderSchedule, RandomFlip, Resize, TrainLoader, ZoomAndShift, load_split
from align_det.data.dataset_mapper import DatasetMapper
from align_det.data.datasets.split import make_annotation
from align_det.data.image_io import ImageReader
from align_det.data.loaders import ResumableBatchSampler
from tests.helpers import ROOT, assert_close, get_error_message


def take_batches(batches, count):
    return list(islice(batches, count))


def build_loader(split, **options):
    augmentations = [Resize(48, min_scale=0.7), RandomFlip(), ZoomAndShift(), ColorJitter()]
    return TrainLoader(dataset=split, augmentations=augmentations, image_format="RGB", total_batch_size=4, **options)


@pytest.fixture(params=[1, 7, 64, 101])
def sampler(request):
    return ResumableBatchSampler(np.random.default_rng(0).random(request.param) < 0.7, batch_size=4, seed=3)


def test_sampler_each_epoch_covers_all_images_grouped_by_aspect_ratio(sampler):
    batches = take_batches(sampler.iter_batches(0), 3 * sampler.iters_per_epoch)
    for indices in np.array(batches)[..., 0].reshape(3, sampler.iters_per_epoch, 4):
        assert set(indices.flat) == set(range(len(sampler.is_landscape)))
        assert sum(len(set(sampler.is_landscape[batch])) > 1 for batch in indices) <= 1


def test_sampler_across_epochs_gives_unique_seeds(sampler):
    batches = take_batches(sampler.iter_batches(0), 3 * sampler.iters_per_epoch)
    assert len({seed for batch in batches for _, seed in batch}) == 3 * sampler.iters_per_epoch * 4


def test_sampler_with_start_iter_resumes_sequence(sampler):
    num_iters = sampler.iters_per_epoch
    expected = take_batches(sampler.iter_batches(0), 2 * num_iters + 1)[num_iters + 1 :]
    assert take_batches(sampler.iter_batches(num_iters + 1), num_iters) == expected


def test_sampler_with_two_ranks_partitions_global_batch(sampler):
    shards = [next(sampler.iter_batches(2, rank, world_size=2)) for rank in range(2)]
    assert sorted(shards[0] + shards[1]) == sorted(take_batches(sampler.iter_batches(0), 3)[2])


def test_sampler_with_different_seed_changes_batches(sampler):
    assert next(replace(sampler, seed=4).iter_batches(0)) != next(sampler.iter_batches(0))


def test_train_loader_with_start_iter_and_workers_yields_same_batch(digits):
    split = load_split(str(digits), "train")
    resumed = build_loader(split, num_workers=2).iter_batches(list, LoaderSchedule(start_iter=5))
    for expected, actual in zip(take_batches(build_loader(split), 6)[5], take_batches(resumed, 1)[0], strict=True):
        assert torch.equal(expected["image"], actual["image"])
        assert torch.equal(expected["instances"].gt_boxes.tensor, actual["instances"].gt_boxes.tensor)


def test_train_loader_worker_error_raises_without_traceback(digits):
    split = load_split(str(digits), "train")
    split = replace(split, records=[record | {"width": 99} for record in split.records])
    message = get_error_message(take_batches, build_loader(split, num_workers=1), 1)
    assert "is 64x64 pixels, but its labels are for 99x64" in message
    assert "\n" not in message


def test_train_loader_without_keep_background_drops_empty_images(digits):
    split = load_split(str(digits), "train")
    split.records[0]["annotations"] = [make_annotation([0, 0, 9, 9], 0, crowd=True)]
    assert [len(build_loader(split, keep_background=keep).samples) for keep in (True, False)] == [14, 13]


@pytest.mark.parametrize("seed", range(8))
def test_dataset_mapper_with_augmentations_keeps_boxes_on_objects(tmp_path, seed):
    image = Image.new("RGB", (200, 120))
    image.paste((255, 0, 0), (60, 30, 130, 90))
    image.save(tmp_path / "a.png")
    labels = [
        make_annotation([60, 30, 130, 90], 1),
        make_annotation([0, 0, 50, 50], 0, crowd=True),
        make_annotation([9, 9, 9, 30], 0),
    ]
    record = {"file_name": tmp_path / "a.png", "width": 200, "height": 120, "annotations": labels}
    np.random.seed(seed)
    sample = DatasetMapper([Resize(160, min_scale=0.6), RandomFlip(), ZoomAndShift()], "BGR", with_labels=True)(record)

    rows, columns = (sample["image"][2] > 127).nonzero().T
    assert sample["instances"].gt_classes.tolist() == [1]
    visible = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
    assert_close(sample["instances"].gt_boxes.tensor[0], visible, atol=0.6)


@pytest.mark.parametrize("shape", [(480, 640), (640, 427), (300, 1000), (333, 333)])
def test_resize_default_matches_detectron2_sizes(shape):
    image = np.zeros((*shape, 3), dtype=np.uint8)
    actual, expected = Resize(800).get_transform(image), ResizeShortestEdge(800, 1333, "choice").get_transform(image)
    assert (actual.new_h, actual.new_w) == (expected.new_h, expected.new_w)


def test_read_file_exif_rotation_follows_labeled_size(tmp_path):
    pixels, exif = np.arange(18, dtype=np.uint8).reshape(2, 3, 3), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(pixels).save(tmp_path / "a.png", exif=exif)
    assert np.array_equal(ImageReader().read_file(tmp_path / "a.png", (2, 3)), np.rot90(pixels, -1))
    assert np.array_equal(ImageReader().read_file(tmp_path / "a.png", (3, 2)), pixels)


@pytest.mark.parametrize("mode", ["L", "P", "RGBA", "CMYK", "I;16", "I", "F"])
def test_read_file_other_modes_return_rgb(tmp_path, mode):
    values_by_mode = {"I;16": 102 * 257, "I": 102 * 257, "F": 0.4}
    image = (
        Image.new(mode, (3, 2), values_by_mode[mode])
        if mode in values_by_mode
        else Image.new("L", (3, 2), 102).convert(mode)
    )
    image.save(tmp_path / "a.tiff")
    assert np.array_equal(ImageReader().read_file(tmp_path / "a.tiff", (3, 2)), np.full((2, 3, 3), 102))


def test_read_file_invalid_content_error_names_file(tmp_path):
    (tmp_path / "a.jpg").write_text("not an image")
    assert "a.jpg: cannot be read as an image" in get_error_message(ImageReader().read_file, tmp_path / "a.jpg", (3, 2))


def check_worker_private_memory(data):
    split = load_split(data, "train")
    labels = [[make_annotation([1.0 + n, 1.5, 90.0, 9.0 + n], 0) for n in range(40)] for _ in range(5000)]
    loader = build_loader(
        replace(split, records=[split.records[0] | {"annotations": x} for x in labels]), num_workers=1
    )
    loader.samples.map_function = lambda records, index: (
        records[index],
        gc.collect(),
        psutil.Process().memory_full_info().uss,
    )
    private_bytes = next(iter(loader))[-1][-1]
    assert private_bytes < sum(map(len, labels)) * sys.getsizeof(labels[0][0])


@pytest.mark.slow
def test_loader_workers_share_record_memory(digits):
    """Use a fresh process: after other tests the heap is fragmented, and allocations trigger copy-on-write."""
    program = f"from tests.data.test_loaders import check_worker_private_memory as check; check({str(digits)!r})"
    result = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
