"""Semi-supervised training through the command line."""

import json
import shutil

import pytest
import torch
from PIL import Image

from align_det import get_config
from align_det.cli import main
from align_det.config import Settings, apply_overrides
from tests.config.rules import resolve_schedule
from tests.data.writers import write_voc
from tests.helpers import build_official_checkpoint
from tests.training.runs import (
    METHODS,
    SMALL_RUN_ARGS,
    build_method_args,
    get_train_error,
    load_run_checkpoint,
    read_metrics,
)


@pytest.fixture(scope="module")
def unlabeled_directory(digits, tmp_path_factory):
    """Return a directory of unlabeled images, including copies of the validation images."""
    unlabeled_directory = tmp_path_factory.mktemp("unlabeled")
    shutil.copytree(digits / "val", unlabeled_directory / "some")
    for index, image in enumerate(sorted((digits / "train").iterdir())):
        Image.open(image).rotate(90).save(unlabeled_directory / f"photo {index}.PNG")
    return unlabeled_directory


def test_unlabeled_directory_adds_teacher_to_supervised_config(digits, unlabeled_directory, tmp_path):
    settings = [x.replace("model.", "model.detector.") for x in METHODS["tood"]]
    base_args = [x for x in SMALL_RUN_ARGS[2:] if not x.startswith("model.")]
    low_thresholds = "model.detector.postprocessor.score_threshold=0", "model.pseudo_filter.floor=0", "model.ready_at=0"
    data = "--data", str(digits), "--unlabeled", str(unlabeled_directory)
    main(["train", *base_args, *settings, *low_thresholds, *data, f"train.output_dir={tmp_path}"])

    log, last = (tmp_path / "log.txt").read_text(), read_metrics(tmp_path)[-1]
    assert "excluded 5 images that are in the validation split" in log
    assert "Unlabeled: 14 images" in log
    assert "Switching from the burn-in to pseudo-labels, after 3 iterations." in log
    assert log.count("Switching from ATSSAssigner") == 1
    assert last.keys() >= {"bbox/AP", "student/bbox/AP", "unsup_loss_cls", "pseudo/threshold-seven"}
    assert last["pseudo/boxes_per_image"] > 0
    assert (tmp_path / "pseudo_labels/step_0000004.jpg").is_file()
    weights = load_run_checkpoint(tmp_path)["model"]
    assert not torch.equal(weights["teacher.head.box_output.weight"], weights["student.head.box_output.weight"])


def test_train_without_pseudo_labels_logs_warning(digits, tmp_path):
    high_threshold = "model.detector.postprocessor.score_threshold=0.9"
    main(["train", *build_method_args("consistent_teacher", digits, tmp_path, high_threshold)])
    assert (
        "No pseudo-labels at iteration 4, so the unlabeled images have no effect" in (tmp_path / "log.txt").read_text()
    )
    assert read_metrics(tmp_path)[-1]["pseudo/boxes_per_image"] == 0


def test_teacher_without_unlabeled_images_raises_user_error(digits, tmp_path):
    args = build_method_args("consistent_teacher", digits, tmp_path / "run", "dataloader.labeled_percent=100")
    assert "Pass --unlabeled DIR" in get_train_error(*args)
    assert not (tmp_path / "run").exists()


def test_published_recipe_smaller_batch_scales_schedule():
    cfg = get_config("consistent_teacher_R50_10pct")
    settings = Settings(cfg, apply_overrides(cfg, ["dataloader.train.total_batch_size=1"]))
    resolve_schedule(settings, 11_828)
    assert cfg.dataloader.train.unlabeled_batch_size == 4
    assert cfg.optimizer.lr == 0.01 / 8
    iterations = [fraction * cfg.train.max_iter for fraction in (1, cfg.model.burn_in, cfg.model.ema_span)]
    assert iterations == pytest.approx([8 * 180_000, 8 * 10_000, 8 * 2000])


@pytest.mark.slow
@pytest.mark.parametrize(("method", "config"), [("consistent_teacher", "R50_10pct"), ("rank_detr", "R50_12ep")])
def test_eval_only_official_checkpoint_writes_metrics(method, config, digits, tmp_path):
    data = shutil.copytree(digits, tmp_path / "data")
    labels = json.loads((data / "val.json").read_text())
    labels["categories"] = [{"id": class_id, "name": str(class_id)} for class_id in range(80)]
    (data / "val.json").write_text(json.dumps(labels))
    torch.save(build_official_checkpoint(method), tmp_path / "official.pth")
    options = "--data", str(data), "--image-size", "64", "--eval-only", f"train.init_checkpoint={tmp_path}/official.pth"
    main(["train", "--config-file", f"{method}_{config}", *options, f"train.output_dir={tmp_path}"])
    assert "bbox/AP" in json.loads((tmp_path / "evaluation/metrics.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize(
    "config", ["consistent_teacher_R50_10pct", "consistent_teacher_R50_full", "mean_teacher_R50_voc"]
)
def test_published_recipe_builtin_datasets_trains(config, digits, unlabeled_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path))
    for split in ("train", "val"):
        shutil.copytree(digits / split, tmp_path / f"coco/{split}2017")
        shutil.copy(digits / f"{split}.json", tmp_path / f"coco/{split}2017.json")
    (tmp_path / "coco/val2017.json").rename(tmp_path / "coco/instances_val2017.json")
    (tmp_path / "coco/unlabeled2017").symlink_to(unlabeled_directory)
    for year in ("2007", "2012"):
        write_voc(tmp_path / f"VOC{year}", lists=["trainval"])
    (tmp_path / "VOC2007/ImageSets/Main/test.txt").write_text("b é", encoding="utf-8")

    small = [f"model.detector.backbone.bottom_up.{x}" for x in ("depth=10", "norm=BN", "freeze_at=0")]
    short = "--image-size", "64", "--batch-size", "1", "train.max_iter=2", "train.init_checkpoint="
    main(["train", "--config-file", config, *small, *short, f"train.output_dir={tmp_path / 'run'}"])
    assert read_metrics(tmp_path / "run")[-1].keys() >= {"unsup_loss_cls", "student/bbox/AP", "bbox/AP"}
