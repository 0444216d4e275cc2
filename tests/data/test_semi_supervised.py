import logging
import re
import shutil
from itertools import islice

import numpy as np
import pytest
import torch
from detectron2.data import transforms as T
from detectron2.utils import comm
from PIL import Image

from align_det.config import apply_overrides, build_from_config, get_config
from align_det.data import LoaderSchedule, RandomErase, Split, load_split, load_unlabeled
from align_det.data.loaders import compute_affine_matrix
from align_det.data.transforms.strong import COLOR_OPS, build_geometric_transform
from align_det.ops.boxes import apply_affine_to_boxes
from tests.helpers import assert_close, get_error_message, load_golden

BLENDING_OPS = ("autocontrast", "brightness", "color", "contrast", "sharpness")


def load_golden_views():
    return {name: array.numpy() for name, array in load_golden("consistent_teacher/views").items()}


def build_loader(data, *overrides, config="consistent_teacher_R50_10pct"):
    cfg = get_config(config)
    small = "dataloader.image_size=64", "dataloader.labeled_percent=50", "dataloader.train.num_workers=0"
    apply_overrides(cfg, [f"dataloader.source={data}", *small, *overrides])
    return build_from_config(cfg.dataloader.train)


def load_pool(data, source):
    return load_unlabeled(str(source), load_split(str(data), "val"), str(data))


def make_batch_overrides(labeled, unlabeled):
    return f"dataloader.train.total_batch_size={labeled}", f"dataloader.train.unlabeled_batch_size={unlabeled}"


@pytest.mark.parametrize("magnitude", [2, 5, 9])
@pytest.mark.parametrize("name", sorted(COLOR_OPS))
def test_color_ops_match_golden(name, magnitude):
    values = load_golden_views() | {"identity": load_golden_views()["image"]}
    result = np.asarray(COLOR_OPS[name](Image.fromarray(values["image"]), magnitude))
    difference = result.astype(int) - values[name if name in values else f"{name}.{magnitude}"]
    # The golden values come from Pillow 12, which truncates. Pillow 13 rounds.
    rounds = int(Image.__version__.partition(".")[0]) >= 13 and name in BLENDING_OPS
    assert set(difference.flat) <= ({0, 1} if rounds else {0})


@pytest.mark.parametrize("name", ["translate_x", "translate_y", "rotate", "shear"])
def test_geometric_ops_match_golden(name):
    values = load_golden_views()
    transform = build_geometric_transform(name, values[f"{name}.param"], 30, 44)
    assert_close(compute_affine_matrix(transform), values[f"{name}.matrix"], atol=1e-6)
    assert np.abs(transform.apply_image(values["image"]).astype(int) - values[f"{name}.image"]).max() <= 2


def test_withhold_labels_matches_golden_splits():
    for key, expected in load_golden("consistent_teacher/splits").items():
        num_images, fold, percent = map(int, re.findall(r"\d+", key))
        full = Split("", (), [{"index": index, "annotations": []} for index in range(num_images)])
        split = full.withhold_labels(percent, fold)
        assert [record["index"] for record in split.records] == expected.tolist()
        assert len(split.unlabeled) == num_images - len(expected)


def test_random_erase_preserves_input_and_bounds_area():
    source = np.zeros((50, 100, 3), np.uint8)
    fractions = []
    for seed in range(50):
        np.random.seed(seed)
        aug_input = T.AugInput(source)
        RandomErase()(aug_input)
        fractions.append((aug_input.image == 125).mean())
    assert not source.any()
    assert 0.01 < np.mean(fractions) < max(fractions) <= 4 * 0.2**2


def test_weak_to_strong_matrix_matches_pixels(tmp_path, digits):
    pixels = np.zeros((120, 160, 3), np.uint8)
    pixels[50:70, 60:90] = 255
    Image.fromarray(pixels).save(tmp_path / "bright.png")
    geometry_only = (
        "dataloader.train.strong_augmentations.2.augmentations.0.names=[identity]",
        "dataloader.train.strong_augmentations.3.max_side=0",
    )
    source = f"dataloader.unlabeled={tmp_path}", "dataloader.labeled_percent=100", "dataloader.image_size=160"
    for sample in next(iter(build_loader(digits, *source, *make_batch_overrides(1, 24), *geometry_only)))[1:]:
        weak, strong = ((sample[name][0] > 200).nonzero().flip(1) for name in ("image", "strong_image"))
        weak, strong = (torch.cat([points.amin(0), points.amax(0) + 1]).float() for points in (weak, strong))
        assert_close(apply_affine_to_boxes(weak, sample["weak_to_strong"]), strong, atol=5)


@pytest.mark.parametrize("random_mix", [False, True])
def test_semi_supervised_loader_resumes_and_skips_strong_views_in_burn_in(digits, random_mix):
    loader = build_loader(digits, *make_batch_overrides(1, 4), f"dataloader.train.random_mix={random_mix}")
    full = list(islice(loader.iter_batches(list, LoaderSchedule(burn_in_iters=3)), 12))
    assert [any("strong_image" in sample for sample in batch) for batch in full] == [False] * 3 + [True] * 9
    counts = {sum("instances" in sample for sample in batch) for batch in full}
    assert all(len(batch) == 5 for batch in full)
    assert {1} < counts <= {1, 2, 3, 4} if random_mix else counts == {1}

    batches = loader.iter_batches(list, LoaderSchedule(start_iter=7, burn_in_iters=3))
    for resumed, expected in zip(next(batches), full[7], strict=True):
        assert all(torch.equal(resumed[key], value) for key, value in expected.items() if key.endswith("image"))
    labeled = {sample["file_name"] for batch in full for sample in batch if "instances" in sample}
    assert labeled.isdisjoint(sample["file_name"] for batch in full for sample in batch if "instances" not in sample)


def test_semi_supervised_loader_two_ranks_allows_rank_without_labeled_images(digits, monkeypatch):
    monkeypatch.setattr(comm, "get_world_size", lambda: 2)
    is_labeled = []
    for rank in range(2):
        monkeypatch.setattr(comm, "get_rank", lambda rank=rank: rank)
        is_labeled.append(
            ["instances" in sample for sample in next(iter(build_loader(digits, *make_batch_overrides(1, 3))))]
        )
    assert is_labeled == [[True, False], [False, False]]


def test_semi_supervised_loader_indivisible_batch_raises_user_error(digits, monkeypatch):
    monkeypatch.setattr(comm, "get_world_size", lambda: 2)
    assert "cannot be split across 2 ranks" in get_error_message(build_loader, digits, *make_batch_overrides(1, 2))


def test_load_unlabeled_excludes_validation_and_test_images(digits, tmp_path, caplog):
    data = shutil.copytree(digits, tmp_path / "data")
    shutil.copy(data / "val.json", data / "test.json")
    shutil.copytree(data / "val", data / "test")
    Image.new("RGB", (64, 64), "red").save(data / "test/00004.jpg")

    directory = shutil.copytree(digits / "train", tmp_path / "pool/Ünter ordner").parent  # the same names as in val/
    shutil.copy(data / "val/00001.jpg", directory / "renamed.JPG")
    Image.open(data / "val/00002.jpg").resize((96, 96)).save(directory / "00002.png")
    shutil.copy(data / "test/00004.jpg", directory / "from_test.jpg")
    (directory / "notes.txt").write_text("not an image")
    (directory / "._00003.jpg").write_bytes(b"AppleDouble metadata")
    with caplog.at_level(logging.INFO):
        pool = load_unlabeled(str(directory), load_split(str(data), "val"), str(data))
    assert len(pool.records) == 14
    assert all("Ünter ordner" in record["file_name"] for record in pool.records)
    assert "excluded 2 images that are in the validation split" in caplog.text
    assert "excluded 1 images that are in the test split" in caplog.text


def test_load_unlabeled_invalid_source_raises_user_error(digits, tmp_path):
    assert "no such directory" in get_error_message(load_pool, digits, tmp_path / "absent")
    assert "contains no images" in get_error_message(load_pool, digits, tmp_path)
    assert "contains only validation or test images" in get_error_message(load_pool, digits, digits / "val")
    (tmp_path / "broken.jpg").write_text("no")
    assert "broken.jpg: cannot be read as an image" in get_error_message(load_pool, digits, tmp_path)


def test_semi_supervised_loader_without_unlabeled_images_raises_user_error(digits):
    assert "Pass --unlabeled DIR" in get_error_message(build_loader, digits, "dataloader.labeled_percent=100")


def test_load_unlabeled_annotation_file_loads_its_images(digits):
    assert len(load_pool(digits, digits / "train.json").records) == 14
