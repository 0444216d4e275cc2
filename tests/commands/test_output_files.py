"""Output files are written atomically, have distinct category ids, and replace earlier ones only on success."""

import resource
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from align_det import Detector
from align_det.data import Split
from align_det.data.datasets.digits import DIGIT_NAMES
from align_det.data.video_io import VideoWriter
from align_det.evaluation.coco_evaluation import assign_category_ids, merge_category_ids
from align_det.utils.file_io import atomic_write, write_image
from tests.commands.helpers import EXACT, get_cli_error, interrupt_after, read_json, run_cli, write_coco_split
from tests.data.writers import make_random_image
from tests.helpers import assert_close, get_error_message
from tests.inference.models import write_checkpoint

IMAGE = make_random_image(0, (96, 96))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_checkpoint("tood", tmp_path_factory.mktemp("model") / "model.pth")


@contextmanager
def limit_file_size(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def read_files(directory):
    return {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()}


def test_assign_category_ids_conflicts_get_distinct_ids():
    assert assign_category_ids("abc", {}) == [0, 1, 2]
    assert assign_category_ids("abc", {"a": 1, "b": 2}, {"c": 1}) == [1, 2, 3]
    assert assign_category_ids("abc", {"b": "1"}, {"a": 1, "b": 2, "c": 3}) == [4, "1", 3]
    assert assign_category_ids("ab", {"a": 1}, {"b": 2}, reserved=[1, 2]) == [1, 3]


def test_merge_category_ids_validation_class_keeps_unused_id():
    train, val = (Split("", ("a", "b", "c"), [], category_ids=ids) for ids in ({"a": 1}, {"b": 1, "c": 7}))
    assert merge_category_ids(train, val) == {"a": 1, "b": 8, "c": 7}


def test_load_class_without_id_gets_unused_id(checkpoint, tmp_path):
    ids = {name: index for index, name in enumerate(DIGIT_NAMES[:-1], start=1)}
    torch.save(torch.load(checkpoint) | {"category_ids": ids}, tmp_path / "model.pth")
    assert Detector.load(tmp_path / "model.pth").trained.category_ids == list(range(1, 11))


def test_evaluate_class_subset_results_file_matches_metrics(checkpoint, tmp_path):
    instances = Detector.load(checkpoint, score_threshold=0, precision="fp32", device="cpu")(IMAGE)
    other_class = instances.pred_classes[0].item()
    class_instances = instances[
        instances.pred_classes == instances.pred_classes[instances.pred_classes != other_class][0]
    ]
    name = DIGIT_NAMES[class_instances.pred_classes[0]]
    # The dataset's id for its one class is the model's id for another.
    data = write_coco_split(
        tmp_path / "data", "val", IMAGE, {name: other_class}, [(name, class_instances.pred_boxes.tensor[0].tolist())]
    )
    run_cli("evaluate", checkpoint, "--data", data, "--output", tmp_path, *EXACT)

    (results,) = tmp_path.glob("*_val/coco_results.json")
    assert len({row["category_id"] for row in read_json(results)}) == len(instances.pred_classes.unique())
    coco_gt = COCO(data / "val.json")
    coco_gt.dataset["info"] = {}
    coco_eval = COCOeval(coco_gt, coco_gt.loadRes(str(results)), "bbox")
    coco_eval.evaluate()
    coco_eval.accumulate()
    coco_eval.summarize()
    assert 100 * coco_eval.stats[0] == pytest.approx(100)
    assert read_json(results.with_name("metrics.json"))["bbox/AP"] == pytest.approx(100)


def test_evaluate_same_named_datasets_keep_separate_results_after_failure(checkpoint, tmp_path):
    options = "--output", tmp_path / "out", *EXACT
    for name in "ab":
        write_coco_split(tmp_path / name, "val", IMAGE, {DIGIT_NAMES[0]: 1}, [(DIGIT_NAMES[0], (5, 5, 40, 40))])
        run_cli("evaluate", checkpoint, "--data", tmp_path / name / "val.json", *options)
    assert len(list(tmp_path.glob("out/*/coco_results.json"))) == 2
    before = read_files(tmp_path / "out")
    with limit_file_size(5000):
        message = get_cli_error("evaluate", checkpoint, "--data", tmp_path / "a/val.json", *options)
    assert "coco_results.json: cannot be written" in message
    assert read_files(tmp_path / "out") == before


def test_atomic_write_concurrent_writers_do_not_interleave(tmp_path):
    with atomic_write(tmp_path / "file") as first:
        first.write(b"first")
        with atomic_write(tmp_path / "file") as second:
            second.write(b"the second, which is longer")
    assert read_files(tmp_path) == {tmp_path / "file": b"first"}


@pytest.mark.parametrize("name", ["image.jpg", "image.png"])
def test_write_image_failure_keeps_existing_file(name, tmp_path):
    write_image(tmp_path / name, IMAGE)
    before = read_files(tmp_path)
    with limit_file_size(1000):
        assert "cannot be written" in get_error_message(write_image, tmp_path / name, IMAGE)
    assert read_files(tmp_path) == before


def test_predict_failure_or_interrupt_keeps_earlier_results(checkpoint, tmp_path, monkeypatch, capsys):
    writer = VideoWriter(clip := tmp_path / "clip.mp4", IMAGE.size, rate=5)
    for seed in range(3):
        writer.write(np.asarray(make_random_image(seed, IMAGE.size)))
    writer.close()
    options = "--output", (out := tmp_path / "out"), "--max-detections", "1", "--score-threshold", "0"
    run_cli("predict", checkpoint, clip, *options)
    before = read_files(out)

    with limit_file_size(5000):
        assert "1 of the inputs" in get_cli_error("predict", checkpoint, clip, *options)
    assert "clip_detections.mp4: cannot be written" in capsys.readouterr().out
    assert "1 of the inputs" in get_cli_error("predict", checkpoint, tmp_path / "misspelled.jpg", *options)
    assert read_files(out) == before

    interrupt_after(1, monkeypatch)
    assert get_cli_error("predict", checkpoint, clip, *options) == 130
    assert [row["frame"] for row in read_json(out / "detections_interrupted.json")] == [0]
    (out / "detections_interrupted.json").unlink()
    assert read_files(out) == before


def test_predict_directory_processes_or_reports_every_file(checkpoint, tmp_path, capsys):
    (directory := tmp_path / "in").mkdir()
    pages = [make_random_image(seed, (40 + seed, 30)) for seed in range(3)]
    pages[0].save(directory / "scan.tif", save_all=True, append_images=pages[1:])
    pages[0].save(directory / "scan-page2.png")
    IMAGE.save(directory / "moving.gif", save_all=True, append_images=[make_random_image(1, IMAGE.size)])
    Image.new("RGB", (70_000, 2), "red").save(directory / "line.png")
    shutil.copy(directory / "scan-page2.png", directory / f"{'語' * 83}.png")
    (tmp_path / "elsewhere").mkdir()
    IMAGE.save(tmp_path / "elsewhere/far.png")
    (directory / "linked").symlink_to(tmp_path / "elsewhere")
    (directory / "unmounted").symlink_to(tmp_path / "absent")
    (directory / "phone.heic").write_text("")

    options = "--output", tmp_path / "out", "--score-threshold", "0", "--max-detections", "3", *EXACT
    assert "2 of the inputs" in get_cli_error("predict", checkpoint, directory, *options)
    printed = capsys.readouterr().out
    assert "unmounted: is a broken symbolic link" in printed
    assert "phone.heic: is in a format" in printed
    assert "in 9 images" in printed
    assert len(list(tmp_path.glob("out/**/*_detections.jpg"))) == 9
    assert (tmp_path / "out/linked/far_detections.jpg").is_file()
    rows = [row for row in read_json(tmp_path / "out/detections.json") if row["file_name"].endswith("scan.tif")]
    detector = Detector.load(checkpoint, score_threshold=0, max_detections=3, precision="fp32", device="cpu")
    expected = [
        (index, score) for index, instances in enumerate(detector(pages)) for score in instances.scores.tolist()
    ]
    assert_close(np.array([(row["frame"], row["score"]) for row in rows]), np.array(expected), atol=1e-6)
