"""The default recipes: selection by device, `max_iter`, the time budget and distillation."""

import json
import shutil
import time
from itertools import count
from types import SimpleNamespace

import pytest
import timm
import torch

from align_det import Detector
from align_det.cli import main
from align_det.config.resolve import (
    derive_backbone,
    derive_image_size,
    derive_min_scale,
    derive_unlabeled_batch_size,
    scale_max_iter_to_dataset,
)
from align_det.data.datasets.split import Split, make_annotation, make_record
from align_det.training import time_budget
from align_det.training.job import Job
from tests.config.rules import apply_rules
from tests.helpers import assert_close, get_error_message
from tests.training.runs import (
    assert_same_run,
    build_train_args,
    get_train_error,
    load_run_checkpoint,
    read_metrics,
    run_training,
)

SMALL_VIT = {"depth": 4, "embed_dim": 32, "num_heads": 2}


@pytest.mark.parametrize(
    ("has_gpu", "overrides", "frozen"), [(True, [], False), (False, [], True), (True, ["train.device=cpu"], True)]
)
def test_default_recipe_on_cpu_freezes_backbone(has_gpu, overrides, frozen, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    for config in (None, "finetune/best"):
        assert Job(config, overrides).load_settings()["model.backbone.bottom_up.frozen"] == frozen


@pytest.mark.parametrize(
    ("name", "class_name"), [("convnext_atto", "TimmBackbone"), ("eva02_tiny_patch14_224", "ViTBackbone")]
)
def test_derive_backbone_name_override_sets_class_and_weights(name, class_name):
    settings = Job("finetune/hybrid", [f"model.backbone.bottom_up.name={name}"]).load_settings()
    apply_rules(settings, derive_backbone)
    assert settings["model.backbone.bottom_up._target_"].__name__ == class_name
    assert settings["train.init_checkpoint"] == f"timm://{name}"


def test_scale_max_iter_dataset_size_and_device_apply_once():
    def derive_max_iter(*changes, overrides=(), resumed=None):
        settings = Job("finetune/tiny", overrides).load_settings()
        for num_images, device in changes:
            loader = SimpleNamespace(dataset_size=num_images)
            apply_rules(settings, scale_max_iter_to_dataset, loader=loader, device_type=device, resumed_config=resumed)
        return settings["train.max_iter"]

    default = derive_max_iter((448, "cpu"))
    assert derive_max_iter((4 * 448, "cpu")) == derive_max_iter((4 * 448, "cpu"), (4 * 448, "cpu")) == 2 * default
    assert derive_max_iter((448 // 4, "cuda")) == 2 * default
    assert derive_max_iter((9, "cuda"), overrides=["train.max_iter=7"]) == 7
    assert (
        derive_max_iter((9, "cuda"), resumed={"train": {"recipe": {"dataset_size": 448, "device": "cpu"}}}) == default
    )


@pytest.mark.parametrize(
    ("image_side", "object_side", "min_scale"),
    [(3000, 300, 0), (3000, 56, 0), (3000, 28, 0.5), (3000, 7, 1), (512, 4, 0)],
)
def test_derive_min_scale_small_objects_enable_cropping(image_side, object_side, min_scale):
    record = make_record("a.jpg", 0, image_side, image_side)
    record["annotations"] = [make_annotation([0, 0, object_side, object_side], 0)]
    settings = Job("finetune/tiny").load_settings()
    apply_rules(settings, derive_image_size, derive_min_scale, train_split=Split("set", ("thing",), [record]))
    assert settings["dataloader.train.canvas.min_scale"] == min_scale


def test_default_recipe_loads_both_backbones_and_resumes_exactly(digits, tmp_path):
    networks = {
        "checkpoint": timm.create_model("vit_small_patch14_dinov2", **SMALL_VIT),
        "detail": timm.create_model("mobilenetv3_small_050"),
    }
    settings = ["--data", str(digits), "--image-size", "64", "--batch-size", "2", "--precision", "fp32"]
    settings += ["train.device=cpu", "train.max_iter=4", "train.eval_period=0", "train.checkpointer.period=2"]
    settings += [f"model.backbone.bottom_up.{x}" for x in (f"options={SMALL_VIT}", "detail.name=mobilenetv3_small_050")]
    for name, network in networks.items():
        torch.save(network.state_dict(), tmp_path / f"{name}.pth")
        settings.append(f"train.init_{name}={tmp_path / name}.pth")
    main(["train", *settings, "optimizer.lr=1e-7", f"train.output_dir={tmp_path / 'run'}"])
    weights = load_run_checkpoint(tmp_path / "run")["model"]
    assert torch.equal(weights["backbone.bottom_up.timm.pos_embed"], networks["checkpoint"].pos_embed)
    assert_close(
        weights["backbone.bottom_up.detail.timm.conv_stem.weight"], networks["detail"].conv_stem.weight, atol=1e-5
    )

    resumed = shutil.copytree(tmp_path / "run", tmp_path / "resumed")
    for name in ("model_final.pth", "model_best.pth"):
        (resumed / name).unlink()
    (resumed / "last_checkpoint").write_text("model_0000001.pth")
    # The saved config.yaml supplies the other settings.
    main(["train", "--data", str(digits), f"train.output_dir={resumed}", "--resume"])
    assert_same_run(resumed, tmp_path / "run")

    mismatched = f"train.init_detail={tmp_path / 'checkpoint.pth'}", f"train.output_dir={tmp_path / 'other'}"
    assert "does not match the config's backbone" in get_train_error(*settings, *mismatched)


@pytest.mark.slow
def test_minutes_run_matches_max_iter_run_and_resumes_without_profiling(digits, tmp_path, monkeypatch):
    """With the fake clock, an iteration and an evaluation each take one second."""
    ticks = count(time.perf_counter() + 1)
    monkeypatch.setattr(time_budget, "time", SimpleNamespace(perf_counter=lambda: next(ticks)))
    no_periods = "train.eval_period=0", "train.checkpointer.period=0"
    timed = [x for x in build_train_args(digits, tmp_path / "timed", *no_periods) if x != "train.max_iter=6"]
    main(["train", *timed, "--minutes", "0.8"])
    max_iter = load_run_checkpoint(tmp_path / "timed")["iteration"]
    assert 20 <= max_iter <= 48 - 2 * 8  # the 8 profiled iterations read the clock twice each
    assert_same_run(
        tmp_path / "timed", run_training(digits, tmp_path / "counted", *no_periods, f"train.max_iter={max_iter}")
    )

    assert "leave no time to train" in get_train_error(
        *timed, "--minutes", "0.1", f"train.output_dir={tmp_path / 'no'}"
    )
    monkeypatch.setattr(time_budget, "time", None)
    main(["train", *timed, "--minutes", "0.88", "--resume"])
    assert load_run_checkpoint(tmp_path / "timed")["iteration"] == round(1.1 * max_iter)


def test_minutes_with_epochs_raises_user_error():
    both = Job("finetune/tiny", ["train.minutes=3", "train.epochs=2"])
    assert "Both train.epochs (--epochs) and train.minutes (--minutes)" in get_error_message(both.load_settings)


def test_minutes_zero_raises_user_error():
    assert "must be a number above 0" in get_error_message(Job("finetune/tiny", ["train.minutes=0"]).load_settings)


def test_distillation_different_architecture_trains_standalone_student(digits, tmp_path):
    teacher = run_training(digits, tmp_path / "teacher", "train.max_iter=1", "model.postprocessor.score_threshold=0")
    teacher_args = "--teacher", str(teacher), "model.backbone.bottom_up.width=16"
    student = run_training(digits, tmp_path / "student", *teacher_args, "--image-size", "96", "train.max_iter=2")
    assert read_metrics(student)[-1]["pseudo/boxes_per_image"] > 0
    assert {key.partition(".")[0] for key in load_run_checkpoint(student)["model"]} == {"student"}
    best = load_run_checkpoint(teacher, "model_best.pth")["metrics"]["best_f1/threshold"]
    assert read_metrics(student)[-1]["pseudo/mean_threshold"] == pytest.approx(0.7 * best)

    other = shutil.copytree(digits, tmp_path / "other")
    for file in other.glob("*.json"):
        labels = json.loads(file.read_text())
        labels["categories"][0]["name"] = "unknown"
        file.write_text(json.dumps(labels))
    assert "has no class 'unknown'" in get_train_error(*build_train_args(other, tmp_path / "no", *teacher_args))

    shutil.rmtree(teacher)
    assert Detector.load(student).model.backbone.bottom_up.stem.conv1.out_channels == 16


def test_published_recipe_small_labeled_batch_logs_warning(caplog):
    for num_images, is_warned in [(8, False), (1, True)]:
        settings = Job(
            "consistent_teacher_R50_10pct", [f"dataloader.train.total_batch_size={num_images}"]
        ).load_settings()
        apply_rules(settings, derive_unlabeled_batch_size)
        assert ("has 8 labeled images per iteration, and this run only 1" in caplog.text) == is_warned
