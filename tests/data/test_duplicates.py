"""Duplicate image detection, and the stability of the validation holdout."""

import shutil

import numpy as np
import pytest
from PIL import Image

from align_det.data import load_split
from align_det.data.checks import duplicates
from align_det.data.checks.duplicates import find_duplicates
from align_det.data.datasets.split import make_annotation, make_record
from tests.data.writers import load_file_names, make_random_image

SIZE = 160, 128


def write_record(file, image, box=None, **options):
    file.parent.mkdir(parents=True, exist_ok=True)
    image.save(file, **options)
    labels = [make_annotation([x * side for x, side in zip(box, image.size * 2, strict=True)], 0)] if box else []
    return make_record(file, file, *image.size) | {"annotations": labels}


def get_stems(files):
    return sorted(file.rpartition("/")[2].partition(".")[0] for file in files)


@pytest.mark.parametrize("is_large", [False, True])
def test_find_duplicates_detects_recompressed_and_resized_images(tmp_path, monkeypatch, is_large):
    if is_large:
        monkeypatch.setattr(duplicates, "_MAX_COMPARED_FILES", 0)
    box = [0.1, 0.2, 0.5, 0.7]
    train = [
        write_record(tmp_path / f"train/{n}.jpg", make_random_image(n, SIZE), box if n == 2 else None) for n in range(6)
    ]
    val = [
        write_record(tmp_path / "val/same bytes.jpg", make_random_image(0, SIZE)),
        write_record(tmp_path / "val/1.jpg", make_random_image(1, SIZE), quality=40),
        write_record(tmp_path / "val/same boxes.png", make_random_image(2, SIZE).resize((100, 100)), box),
        write_record(tmp_path / "val/nothing in common.webp", make_random_image(3, SIZE)),
        write_record(tmp_path / "val/4.jpg", make_random_image(99, SIZE), box),
    ]
    assert get_stems(find_duplicates(train, val)) == (["0", "1", "2"] if is_large else ["0", "1", "2", "3"])


@pytest.mark.parametrize("speed", [0, 1])
def test_find_duplicates_static_camera_frames_are_distinct(tmp_path, speed):
    rng, scene, frames = np.random.default_rng(0), np.asarray(make_random_image(0, SIZE)) // 2, []
    for index in range(30):
        pixels, left = scene + rng.integers(4, size=scene.shape, dtype=np.uint8), 20 + speed * index
        pixels[60:66, left : left + 6] = 250
        box = [left / 160, 60 / 128, (left + 6) / 160, 66 / 128]
        frames.append(write_record(tmp_path / f"{index}.jpg", Image.fromarray(pixels), box))
    train, val = [frame for frame in frames if frame not in frames[::3]], frames[::3]
    assert find_duplicates(train, val) == {}
    recompressed = write_record(tmp_path / "recompressed/4.jpg", Image.open(tmp_path / "4.jpg"), quality=50)
    assert get_stems(find_duplicates(train, [*val, recompressed])) == ["4"]


def write_flat_yolo(root, names):
    root.mkdir(parents=True, exist_ok=True)
    for seed, name in enumerate(names):
        write_record(root / f"{name}.jpg", make_random_image(seed))
        (root / f"{name}.txt").write_text("0 0.5 0.5 0.5 0.5")
    (root / "classes.txt").write_text("cat")
    return str(root)


def test_holdout_roboflow_augmentations_stay_in_one_split(tmp_path):
    data = write_flat_yolo(tmp_path, [f"photo{n}_jpg.rf.{3 * n + copy:032x}" for n in range(10) for copy in range(3)])
    train, val = (load_split(data, name).records for name in ("train", "val"))
    assert len(train) == 24
    assert len(val) == 6
    assert find_duplicates(train, val) == {}
    assert len(find_duplicates(train[1:], train[:1])) == 2


def test_holdout_dataset_grows_and_moves_keeps_saved_files(tmp_path):
    data = write_flat_yolo(tmp_path / "old", [f"a{n}" for n in range(10)])
    held_out = load_file_names(data, "val")
    write_flat_yolo(tmp_path / "old/more", [f"a{n}" for n in range(30)])
    moved = shutil.move(data, tmp_path / "new")
    expected = [file.replace("/old/", "/new/") for file in held_out]
    assert load_file_names(moved, "val") != expected
    assert load_file_names(moved, "val", held_out=held_out) == expected
    assert len(set(load_file_names(moved, "train", held_out=held_out)) - set(expected)) == 38

    (tmp_path / expected[0]).unlink()  # the file with the same name in more/ must not replace it
    split = load_split(str(moved), "val", held_out=held_out)
    assert [x["file_name"] for x in split.records] == expected[1:]
    assert "has only 1 of the 2 images in the run's held_out.txt" in split.problems[0].cause


def test_holdout_dataset_gains_splits_keeps_saved_files(tmp_path):
    data = write_flat_yolo(tmp_path, [f"a{n}" for n in range(10)])
    held_out, others = load_file_names(data, "val"), load_file_names(data, "train")
    (tmp_path / "train.txt").write_text("\n".join([held_out[0], *others[1:]]))
    (tmp_path / "val.txt").write_text("\n".join([held_out[1], others[0]]))
    assert load_file_names(data, "val", held_out=held_out) == held_out
    assert load_file_names(data, "train", held_out=held_out) == others[1:]
