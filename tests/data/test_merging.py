"""Merging of several datasets."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from align_det.cli import main
from align_det.data import load_split, load_unlabeled
from align_det.data.datasets.holdout import serialize_holdout
from tests.helpers import get_error_message
from tests.training.runs import SMALL_RUN_ARGS, load_run_checkpoint


def write_dataset(directory, classes, **sizes):
    """Write a COCO dataset with `sizes[split]` images, each with one box of the first class."""
    rng = np.random.default_rng(list(directory.name.encode()))
    for split, count in sizes.items():
        (directory / split).mkdir(parents=True)
        for index in range(count):
            pixels = rng.integers(256, size=(32, 32, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(directory / split / f"{index}.png")
        labels = {
            "images": [{"id": index, "file_name": f"{index}.png"} for index in range(count)],
            "annotations": [{"image_id": n, "category_id": 1, "bbox": [4, 4, 20, 20]} for n in range(count)],
            "categories": [{"id": index, "name": name} for index, name in enumerate(classes, start=1)],
        }
        (directory / f"{split}.json").write_text(json.dumps(labels))
    return str(directory)


@pytest.fixture
def sources(tmp_path):
    first = write_dataset(tmp_path / "a", ["cat", "traffic light"], train=4, val=2, test=1)
    return [first, write_dataset(tmp_path / "b", ["traffic_light", "dog"], train=10)]


def count_images(split):
    """Count the images by (directory, class name)."""
    return Counter(
        ("/".join(Path(x["file_name"]).parts[-3:-1]), split.classes[x["annotations"][0]["category_id"]])
        for x in split.records
    )


def test_load_split_several_sources_merge_classes_by_name(sources):
    train, val, test = (load_split(sources, name) for name in ("train", "val", "test"))
    assert train.classes == val.classes == ("cat", "traffic light", "dog")
    assert count_images(train) == {("a/train", "cat"): 4, ("b/train", "traffic light"): 8}
    assert count_images(val) == {("a/val", "cat"): 2, ("b/train", "traffic light"): 2}
    assert count_images(test) == {("a/test", "cat"): 1}
    assert len({record["image_id"] for record in train.records}) == 12


def test_load_split_repeated_source_is_read_once(sources):
    assert len(load_split([sources[0], f"{sources[0]}/."], "train").records) == 4


def test_load_split_image_in_two_sources_raises_user_error(sources):
    assert "lists it twice" in get_error_message(load_split, [sources[0], f"{sources[0]}/train.json"], "train")


@pytest.mark.parametrize("change", ["reordered", "moved", "alone"])
def test_holdout_changed_sources_keep_saved_files(sources, tmp_path, change):
    lines = serialize_holdout(load_split(sources, "val"))
    assert [line for line in lines if line.startswith("#")] == [f"# {source}" for source in sources]
    lines[-2:] = [f"{sources[1]}/train/7.png"]
    if change == "moved":
        sources[1] = str(shutil.move(sources[1], tmp_path / "c"))
    source = {"reordered": sources[::-1], "moved": sources, "alone": sources[1]}[change]
    holdout = [
        x["file_name"] for x in load_split(source, "val", held_out=lines).records if "/a/val/" not in x["file_name"]
    ]
    assert holdout == [f"{sources[1]}/train/7.png"]


def test_load_unlabeled_several_directories_exclude_eval_images(sources):
    directories = [f"{sources[0]}/train", f"{sources[0]}/test", f"{sources[1]}/train"]
    # The test image and the two holdout images are excluded.
    assert len(load_unlabeled(directories, load_split(sources, "val"), sources).records) == 4 + 8


def test_train_two_datasets_resumes_and_evaluates(sources, tmp_path, capsys):
    run = tmp_path / "run"
    data_args = ["--data", sources[0], "--data", sources[1]]
    main(["train", *SMALL_RUN_ARGS, *data_args, f"train.output_dir={run}", "train.max_iter=1"])
    assert load_run_checkpoint(run)["classes"] == ["cat", "traffic light", "dog"]
    main(["train", "--config-file", str(run / "config.yaml"), "--resume", "train.max_iter=2"])
    main(["evaluate", str(run)])
    main(["evaluate", str(run), "--data", sources[1], "--data", sources[0], "--split", "test"])
    main(["inspect", str(run), f"{sources[1]}/train/0.png", "--output", str(tmp_path / "seen")])
    output = capsys.readouterr().out
    assert output.count("Training: 12 images") == 2
    assert output.count("Validation: 4 images") == 2
    assert "Evaluating: 4 images" in output
    assert "Evaluating: 1 images" in output
    assert "their labels" not in output
