"""Path resolution: an existing path takes precedence over a fallback, and unused files are reported."""

import json
import shutil

import cv2
import pytest
from PIL import Image

from align_det.data import load_split
from tests.data.writers import (
    LABELS,
    describe_problems,
    get_labels,
    get_load_error,
    load_file_names,
    make_coco_content,
    write_coco,
    write_images,
    write_labelme,
    write_voc,
    write_yolo,
)

NAMES = "\nnames: [cat, dog]"
CONFIG = f"train: train/images\nval: valid/images{NAMES}"


@pytest.mark.parametrize(
    "paths",
    [
        "train: ../b/train/images\nval: ../b/valid/images",
        "train: {b}/train/images\nval: {b}/valid/images",
        "path: ../b\ntrain: train/images\nval: valid/images",
        "path: {b}\ntrain: train/images\nval: valid/images",
    ],
)
def test_yolo_path_to_sibling_dataset_is_followed(tmp_path, paths):
    other = write_yolo(tmp_path / "b")
    data = write_yolo(tmp_path / "a", config=paths.format(b=other) + NAMES)
    assert load_file_names(data, "val") == [f"{other}/valid/images/{name}.jpg" for name in LABELS]
    assert f"Images not used: {data}/valid/images: not used (a.jpg, b é.jpg, c.jpg)" in describe_problems(data)


def test_yolo_fallback_path_is_reported(tmp_path):
    data = write_yolo(tmp_path / "a")
    assert f"'../valid/images' does not exist, so {data}/valid/images is read" in describe_problems(data)


def test_yolo_fallback_to_another_entry_raises_user_error(tmp_path):
    data = write_yolo(tmp_path / "a")
    for paths in ("train: [train/images, ../gone/train/images]", "train: train/images\nval: ../gone/train/images"):
        (data / "data.yaml").write_text(paths + NAMES)
        assert "'../gone/train/images' does not exist" in get_load_error(data, "train")


def test_yolo_external_base_path_has_no_fallback(tmp_path):
    data = write_yolo(tmp_path / "a")
    (tmp_path / "empty").mkdir()
    (data / "data.yaml").write_text(f"path: ../empty\n{CONFIG}")
    assert "found no '../empty/train/images'" in get_load_error(data, "train")


def test_yolo_list_lines_resolving_to_one_image_raise_user_error(tmp_path):
    yolo = write_yolo(tmp_path / "yolo", config=f"train: train.txt\nval: valid/images{NAMES}")
    (yolo / "train.txt").write_text("one/train/images/a.jpg\ntwo/train/images/a.jpg")
    assert "train.txt, line 2: 'two/train/images/a.jpg' and 'one/" in get_load_error(yolo, "train")


def test_voc_list_lines_resolving_to_one_image_raise_user_error(tmp_path):
    voc = write_voc(tmp_path / "voc")
    (voc / "ImageSets/Main/train.txt").write_text("one/a\ntwo/a")
    assert "train.txt, line 2: 'two/a' and 'one/a' both resolve to" in get_load_error(voc, "train")


def make_coco_with_paths(*paths):
    content = make_coco_content()
    for image, path in zip(content["images"], paths, strict=False):
        image["file_name"] = path
    return content


def test_coco_entries_resolving_to_one_image_raise_user_error(tmp_path):
    data = write_coco(tmp_path / "a", content=make_coco_with_paths("cam1/a.jpg", "cam2/a.jpg"))
    assert "a.jpg: " in (message := get_load_error(data, "train"))
    assert "lists it twice, once as 'cam2/a.jpg'" in message


def test_coco_two_splits_resolving_to_one_image_are_fatal(tmp_path):
    for split in ("train", "val"):
        write_coco(tmp_path / "b", images="images", content=make_coco_with_paths(f"{split}_cam/a.jpg"), splits=[split])
    assert f"FATAL: {tmp_path}/b/images/a.jpg: matches both 'train_cam/a.jpg'" in describe_problems(tmp_path / "b")


def test_coco_existing_path_takes_precedence_over_fallback(tmp_path):
    write_images(tmp_path / "store", ["a"])
    data = write_coco(tmp_path / "data", content=make_coco_with_paths(f"{tmp_path}/store/a.jpg", "/gone/b é.jpg"))
    assert load_file_names(data, "train") == [f"{data}/train/b é.jpg", f"{data}/train/c.jpg", f"{tmp_path}/store/a.jpg"]
    assert "1 of its image paths do not exist, such as '/gone/b é.jpg'" in describe_problems(data)


def test_yolo_two_images_with_one_stem_must_be_duplicates(tmp_path):
    directory = write_yolo(tmp_path) / "train/images"
    Image.open(directory / "a.jpg").save(directory / "a.png")
    assert len(load_file_names(tmp_path, "train")) == 3
    Image.new("RGB", (40, 32), "white").save(directory / "a.png")
    assert "matches both it and a.jpg" in get_load_error(tmp_path, "train")


def test_yolo_symlinked_directories_are_read_once(tmp_path):
    data = write_yolo(tmp_path / "data", config=CONFIG)
    write_images(tmp_path / "store", ["x"])
    (data / "train/labels/day2").mkdir()
    (data / "train/labels/day2/x.txt").write_text("0 0.5 0.5 0.5 0.5")
    for name, target in {"day2": tmp_path / "store", "loop": ".", "up": "../..", "lost": "/no/such/disk"}.items():
        (data / "train/images" / name).symlink_to(target)
    assert get_labels(load_split(str(data), "train")) == LABELS | {"x": [("cat", 10, 8, 30, 24)]}
    assert "train/images/lost: is a broken symlink" in describe_problems(data)


@pytest.mark.parametrize("suffix", ["jp2", "avif", "mpo"])
def test_yolo_uncommon_image_formats_are_read(tmp_path, suffix):
    file = write_yolo(tmp_path) / "train/images/a.jpg"
    if suffix == "avif":
        assert cv2.imwrite(str(file.with_suffix(".avif")), cv2.imread(str(file)))
    else:
        Image.open(file).save(file.with_suffix(f".{suffix}"))
    file.unlink()
    assert get_labels(load_split(str(tmp_path), "train")) == LABELS


@pytest.mark.parametrize("write", [write_coco, write_voc, write_yolo])
def test_check_unused_files_are_reported(tmp_path, write):
    assert "not used" not in describe_problems(write(tmp_path))
    write_images(tmp_path / "spare", ["x", "y"])
    for name in ("spare/z.heic", "spare/list.txt", "README.txt"):
        (tmp_path / name).write_text("x")
    lines = [line for line in describe_problems(tmp_path).splitlines() if "not used" in line]
    assert [line.partition(": not used ")[2].partition(":")[0] for line in lines] == [
        "(x.jpg, y.jpg)",
        "(z.heic)",
        "(list.txt)",
    ]


def test_check_run_directory_inside_dataset_is_skipped(tmp_path):
    write_images(write_voc(tmp_path, ".", ".", lists=()) / "output/run", ["detections"])
    for name in ("config.yaml", "log.txt"):
        (tmp_path / "output/run" / name).touch()
    assert "output" not in describe_problems(tmp_path)


UNLABELED_LAYOUTS = {
    "yolo": (write_yolo, "train/images/empty"),
    "voc": (lambda root: [write_voc(root, x, x, lists=()) for x in ("train", "val")], "train/empty"),
    "labelme": (lambda root: [write_labelme(root, x, x) for x in ("train", "val")], "train/empty"),
}


@pytest.mark.parametrize("format_name", UNLABELED_LAYOUTS)
def test_load_split_unlabeled_directory_requires_background_option(tmp_path, format_name):
    write, directory = UNLABELED_LAYOUTS[format_name]
    write(tmp_path)
    write_images(tmp_path / directory, ["x", "y"])
    message = get_load_error(tmp_path, "train")
    assert f"{tmp_path / directory}: none of its 2 images has labels" in message
    assert "--background" in message
    assert get_labels(load_split(str(tmp_path), "train", background=[directory])) == LABELS | {"x": [], "y": []}
    assert get_labels(load_split(str(tmp_path), "val", background=[directory])) == LABELS
    assert "FATAL" not in describe_problems(tmp_path, background=[str(tmp_path / directory)])
    assert "typo: no such directory in" in describe_problems(tmp_path, background=["typo"])


def test_yolo_only_test_split_may_be_unlabeled(tmp_path):
    write_images(write_yolo(tmp_path) / "test/images")
    assert len(load_file_names(tmp_path, "test")) == 3
    shutil.rmtree(tmp_path / "valid/labels")
    assert f"there is no {tmp_path}/valid/labels/a.txt" in get_load_error(tmp_path, "val")


def test_yolo_mismatched_label_names_raise_user_error(tmp_path):
    labels = write_yolo(tmp_path) / "train/labels"
    for name in ("a", "c"):
        (labels / f"{name}.txt").rename(labels / f"3c0c8ea1-{name}.txt")
    assert "2 of its label files have no image, such as 3c0c8ea1-a.txt" in get_load_error(tmp_path, "train")


def test_voc_subsets_with_same_stems_match_own_images(tmp_path):
    for day in ("day1", "day2"):
        write_voc(tmp_path, f"{day}/annots", f"{day}/images", lists=())
    assert len({*load_file_names(tmp_path, "train"), *load_file_names(tmp_path, "val")}) == 6
    assert load_file_names(tmp_path, "day2") == [f"{tmp_path}/day2/images/{name}.jpg" for name in LABELS]
    (tmp_path / "day2/images/a.jpg").unlink()
    assert "day2/annots/a.jpg: is missing" in describe_problems(tmp_path)


def test_load_split_nested_dataset_keeps_its_splits(tmp_path):
    write_voc(tmp_path / "exports/one")
    (tmp_path / "exports/one/ImageSets/Main/train.txt").write_text("a")
    (tmp_path / "papers").mkdir()
    assert load_file_names(tmp_path, "train") == [f"{tmp_path}/exports/one/JPEGImages/a.jpg"]


def test_load_split_several_nested_datasets_raise_user_error(tmp_path):
    write_voc(tmp_path / "exports/one")
    write_yolo(tmp_path / "exports/two")
    assert "contains several datasets" in get_load_error(tmp_path, "train")


def test_yolo_conflicting_class_lists_raise_user_error(tmp_path):
    (write_yolo(tmp_path, "{split}") / "data.yaml").unlink()
    for old, new, classes in [("train", "day1", "cat\ndog"), ("valid", "day2", "dog\ncat")]:
        ((tmp_path / old).rename(tmp_path / new) / "classes.txt").write_text(classes)
    assert "day1/classes.txt: lists different classes than" in get_load_error(tmp_path, "train")


@pytest.mark.parametrize("name", ["x" * 5000, "x/" * 5000 + "y.jpg", "a\0.jpg", "x\0/a\0.jpg", "\ud800.jpg"])
def test_check_malformed_file_name_is_fatal(tmp_path, name):
    coco, yolo, voc = (
        write_coco(tmp_path / "a", content=make_coco_with_paths(name)),
        tmp_path / "b",
        write_voc(tmp_path / "c"),
    )
    write_yolo(yolo, config=json.dumps({"train": "train.txt", "val": name, "names": ["cat", "dog"]}))
    for file in (yolo / "train.txt", voc / "ImageSets/Main/train.txt"):
        file.write_text(name, errors="replace")
    labelme = write_labelme(tmp_path / "d")
    (labelme / "z.json").write_text(json.dumps({"shapes": [], "imagePath": name}))
    for data in (coco, yolo, voc, labelme):
        assert "FATAL" in describe_problems(data)
    assert "no such file or directory" in get_load_error(name, "train")
