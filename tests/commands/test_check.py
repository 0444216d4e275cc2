"""`align-det check`, and the same validation in `train`."""

import json
import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image

from align_det.cli import main
from align_det.data import image_io, load_split
from align_det.data.checks import annotations as checks
from align_det.data.checks.dataset import find_similar_names
from align_det.data.dataset_mapper import DatasetMapper
from tests.data.writers import (
    get_labels,
    get_load_error,
    make_coco_content,
    write_coco,
    write_images,
    write_voc,
    write_yolo,
)
from tests.helpers import get_shared_data
from tests.training.runs import build_train_args, get_train_error, read_metrics, run_training


def run_check(capsys, data, *extra, status=0):
    try:
        main(["check", str(data), "--json", *extra])
    except SystemExit as error:
        assert error.code == status
    else:
        assert status == 0
    return json.loads(capsys.readouterr().out)


def read_files(directory):
    return {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()}


def make_coco_with_boxes(*boxes):
    content = make_coco_content()
    content["annotations"] += [{"image_id": 2, "category_id": 2, "bbox": box} for box in boxes]
    return content


def test_check_clean_dataset_reports_statistics_without_modifying_files(tmp_path, capsys):
    data = write_yolo(tmp_path / "data", config="train: train/images\nval: valid/images\nnames: [cat, dog]")
    for file in data.rglob("b é.txt"):
        file.write_text("1 0.5 0.5 0.2 0.2")
    before = read_files(data)
    report = run_check(capsys, data, "--draw", str(tmp_path / "drawn"))
    assert report["format"] == "yolo"
    assert report["classes"] == ["cat", "dog"]
    assert report["problems"] == []
    assert {name: (x["images"], x["boxes"]) for name, x in report["splits"].items()} == {"train": (3, 3), "val": (3, 3)}
    assert report["splits"]["val"]["boxes_per_class"] == {"cat": 1, "dog": 2}
    assert sorted(file.name for file in (tmp_path / "drawn").iterdir()) == ["labels_train.jpg", "labels_val.jpg"]
    assert read_files(data) == before


def test_check_several_fatal_problems_are_all_reported(tmp_path, capsys):
    content = make_coco_with_boxes([1, 1, float("inf"), 2])
    content["annotations"][0]["category_id"] = 99
    data = write_coco(tmp_path / "data", content=content, splits=["train"])
    write_coco(data, splits=["val"])
    (data / "train/a.jpg").unlink()
    (data / "train/c.jpg").write_bytes((data / "train/c.jpg").read_bytes()[:-30])
    Image.new("RGB", (50, 50)).save(data / "val/a.jpg")
    (data / "val/c.jpg").write_text("<html>")
    causes = [
        'its category_id is not in "categories"',
        "its box is not finite",
        "train/a.jpg: is missing",
        "train/c.jpg: cannot be read as an image",
        "val/a.jpg: is 50x50 pixels, but its labels are for 40x32",
        "val/c.jpg: cannot be read as an image",
    ]
    problems = run_check(capsys, data, status=1)["problems"]
    message = get_train_error(*build_train_args(data, tmp_path / "run"))
    for problem, cause in zip(problems, causes, strict=True):
        assert problem["fatal"]
        assert cause in f"{problem['file']}: {problem['cause']}"
        assert cause in message
    assert not (tmp_path / "run").exists()


def test_load_split_truncated_image_is_detected_without_decoding(tmp_path, monkeypatch):
    monkeypatch.setattr(checks, "_MAX_DECODED_IMAGES", 0)
    file = write_coco(tmp_path) / "train/c.jpg"
    content = file.read_bytes()
    file.write_bytes(content + b"trailing metadata")
    assert len(load_split(str(tmp_path), "train").records) == 3
    file.write_bytes(content[:-30])
    assert "c.jpg: cannot be read as an image" in get_load_error(tmp_path, "train")


def test_check_repairable_boxes_are_repaired_and_counted(tmp_path, capsys):
    data = write_coco(
        tmp_path, content=make_coco_with_boxes([30, -5, 20, 15], [5, 5, 0, 9], [90, 5, 9, 9], [0, 0, 40.01, 32])
    )
    assert get_labels(load_split(str(data), "train"))["c"] == [("cat", 30, 0, 40, 10), ("cat", 0, 0, 40.01, 32)]
    main(["check", str(data)])
    text = capsys.readouterr().out
    for line in ["Boxes clipped to their image: 2", "Empty boxes dropped: 2", "Boxes outside their image, dropped: 2"]:
        assert line in text
    assert "train/c.jpg: box [30, -5, 50, 10] exceeds the 40x32 image." in text


def test_load_split_boxes_of_larger_images_raise_user_error(tmp_path):
    larger = write_coco(tmp_path / "a", content=make_coco_with_boxes(*[[300, 200, 50, 50]] * 3))
    assert "3 boxes are outside their images" in get_load_error(larger, "train")


def test_load_split_normalized_coco_boxes_raise_user_error(tmp_path):
    content = make_coco_content()
    for label in content["annotations"]:
        label["bbox"] = [0.2, 0.2, 0.5, 0.5]
    assert "are normalized, but this format expects pixels" in get_load_error(
        write_coco(tmp_path / "b", content=content), "train"
    )


def test_load_split_too_many_boxes_raises_user_error(tmp_path):
    data = write_coco(tmp_path, content=make_coco_with_boxes(*[[1, 1, 5, 5]] * 10_001))
    assert "c.jpg: has more than the limit of 10,000 boxes" in get_load_error(data, "train")


def test_load_split_too_many_pixels_raises_user_error(tmp_path, monkeypatch):
    data = write_coco(tmp_path)
    monkeypatch.setattr(image_io, "MAX_PIXELS", 1000)
    assert "a.jpg: is over the limit of 1,000 pixels" in get_load_error(data, "train")


def test_train_image_in_two_splits_is_excluded(tmp_path, capsys):
    data = write_coco(tmp_path / "data")
    (data / "val/c.jpg").write_bytes((data / "train/a.jpg").read_bytes())
    (problem,) = (x for x in run_check(capsys, data)["problems"] if "two splits" in x["repair"])
    assert problem["file"] == f"{data}/train/a.jpg"
    assert problem["fatal"] is False
    log = (run_training(data, tmp_path / "run", "train.max_iter=1") / "log.txt").read_text()
    assert "Training: 2 images" in log
    assert "Images that are in two splits, excluded from training: 1" in log


def test_train_identical_splits_raise_user_error(tmp_path):
    assert "all its images are also in" in get_train_error(
        *build_train_args(write_voc(tmp_path / "voc"), tmp_path / "other")
    )


def test_train_holdout_is_written_to_run_directory(digits, tmp_path, capsys):
    data = shutil.copytree(digits, tmp_path / "data", ignore=shutil.ignore_patterns("val*"))
    splits = run_check(capsys, data)["splits"]
    assert splits["train"]["images"] == 11
    assert splits["val"]["images"] == 3
    run = run_training(data, tmp_path / "run", "train.max_iter=1")
    held_out = [record["file_name"] for record in load_split(str(data), "val").records]
    assert (run / "held_out.txt").read_text().splitlines() == held_out
    assert "has no validation split" in (run / "log.txt").read_text()


def make_edited_coco_writer(change):
    def write(root):
        content = make_coco_content()
        change(content)
        write_coco(root, content=content, splits=["train"])
        write_coco(root, splits=["val"])

    return write


def write_broken_test_split(root):
    write_coco(root, splits=("train", "val", "test"))
    (root / "test/a.jpg").unlink()


def write_unlabeled_directory(root):
    write_images(write_yolo(root) / "train/images/new", ["x"])


VALIDATION_CASES = {
    "no objects": (make_edited_coco_writer(lambda x: x.update(annotations=[])), "has no labeled objects to train on"),
    "only crowds": (
        make_edited_coco_writer(lambda x: [y.update(iscrowd=1) for y in x["annotations"]]),
        "have iscrowd=1",
    ),
    "no training split": (lambda root: write_coco(root, splits=["val"]), "has no 'train' split"),
    "two training splits": (lambda root: write_coco(root, splits=["train1", "train2", "val"]), "could each be"),
    "an unlabeled directory": (write_unlabeled_directory, "none of its 1 images has labels"),
    "a broken test split": (write_broken_test_split, None),
}


@pytest.mark.parametrize("case", VALIDATION_CASES)
def test_check_and_train_agree_on_fatal_problems(tmp_path, capsys, case):
    write, cause = VALIDATION_CASES[case]
    write(data := tmp_path / "data")
    problems = run_check(capsys, data, status=1 if cause else 0)["problems"]
    if cause:
        (fatal,) = (problem for problem in problems if problem["fatal"])
        assert cause in fatal["cause"]
        assert fatal["cause"] in get_train_error(*build_train_args(data, tmp_path / "run"))
    else:
        assert any("test/a.jpg" in problem["file"] and "is missing" in problem["cause"] for problem in problems)
        assert (run_training(data, tmp_path / "run", "train.max_iter=1") / "model_final.pth").exists()


def test_check_suspicious_classes_and_boxes_are_reported(tmp_path, capsys):
    content = make_coco_content()
    content["categories"] += [{"id": 20, "name": "raccoon"}, {"id": 21, "name": "racoon"}, {"id": 22, "name": "mob"}]
    content["annotations"] += [{"image_id": 2, "category_id": 22, "bbox": [1, 1, 9, 9], "iscrowd": 1}]
    write_coco(tmp_path, content=content, splits=["train"])
    content["annotations"] += [{"image_id": 2, "category_id": 20, "bbox": [1, 1, 9, 9]}]
    write_coco(tmp_path, content=content, splits=["val"])
    main(["check", str(tmp_path)])
    text = capsys.readouterr().out
    assert "has no 'raccoon' to train on, and validation has 1" in text
    assert "every 'mob' has iscrowd=1" in text
    assert "'raccoon' and 'racoon' differ by at most one letter" in text
    assert "train/b é.jpg: box [9, 9, 10, 10] is only 1x1 pixels" in text


def test_find_similar_names_matches_only_typos():
    for pair in [("helmet", "helmte"), ("dog", "dogs"), ("hard hat", "Hard_hat"), ("bottle", "bottel")]:
        assert find_similar_names(["other", *pair]) == [pair]
    assert find_similar_names(["bear", "pear", "car", "cat", "class_a", "class_b", "part 1", "part 2", "A", "a"]) == []


def test_check_control_characters_in_names_are_escaped(tmp_path, capsys):
    content = make_coco_content()
    content["categories"][0]["name"] = "dog\x1b[2J\nrow"
    main(["check", str(write_coco(tmp_path, content=content))])
    assert r"dog\x1b[2J\nrow  2      2" in capsys.readouterr().out


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp"])
@pytest.mark.parametrize("orientation", [3, 6, 8])
def test_yolo_exif_rotated_image_boxes_match_pixels(tmp_path, orientation, suffix):
    upright, exif = Image.new("RGB", (40, 32)), Image.Exif()
    upright.paste((255, 255, 255), (4, 6, 20, 30))
    exif[ExifTags.Base.Orientation] = orientation
    (write_yolo(tmp_path) / "train/images/a.jpg").unlink()
    stored = upright.rotate({3: 180, 6: 90, 8: 270}[orientation], expand=True)
    stored.save(tmp_path / f"train/images/a.{suffix}", exif=exif)
    sample = DatasetMapper([], "RGB", with_labels=True)(load_split(str(tmp_path), "train").records[0])
    rows, columns = np.nonzero(sample["image"][0].numpy() > 127)
    assert sample["instances"].gt_boxes.tensor[0].tolist() == [
        columns.min(),
        rows.min(),
        columns.max() + 1,
        rows.max() + 1,
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "metric"), [("bccd", "voc/AP50"), ("coco_sample", "bbox/AP"), ("yolo_sample", "bbox/AP")]
)
def test_train_real_dataset_path_alone_reports_metric(name, metric, tmp_path):
    assert metric in read_metrics(run_training(get_shared_data(name), tmp_path, "train.max_iter=2"))[-1]
