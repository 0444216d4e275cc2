"""Fine-tuning from the checkpoint of another run."""

import json
import shutil

import pytest
import timm
import torch

from align_det.cli import main
from align_det.config import build_from_config
from align_det.data.datasets.digits import DIGIT_NAMES
from tests.helpers import assert_close, get_error_message
from tests.training.runs import build_method_args, load_run_checkpoint, parse_job, run_training

SHORT = "train.max_iter=1", "train.device=cpu", "optimizer.lr=0"


@pytest.fixture(scope="module")
def run(digits, tmp_path_factory):
    return run_training(digits, tmp_path_factory.mktemp("run"), "train.max_iter=1")


def load_fine_tuning_settings(checkpoint, *extra):
    return parse_job("--data", "a", f"train.init_checkpoint={checkpoint}", *extra).load_settings()


def test_init_checkpoint_without_config_inherits_architecture_and_class_weights(run, digits, tmp_path):
    data, start = shutil.copytree(digits, tmp_path / "data"), shutil.copytree(run, tmp_path / "start")
    for file in data.glob("*.json"):
        labels = json.loads(file.read_text())
        for entry in labels["categories"]:
            entry["id"] = 20 - entry["id"]
        for entry in labels["annotations"]:
            entry["category_id"] = 20 - entry["category_id"]
        labels["categories"].append({"id": 30, "name": "letter"})
        file.write_text(json.dumps(labels))
    command = ["train", "--data", str(data), f"train.init_checkpoint={start}", f"train.output_dir={tmp_path}/b", *SHORT]
    main(command)
    before, after = load_run_checkpoint(run, "model_best.pth"), load_run_checkpoint(tmp_path / "b")
    assert after["classes"] == [*reversed(DIGIT_NAMES), "letter"]
    assert after["config"]["model"] == before["config"]["model"] | {"num_classes": 11}
    assert after["config"]["dataloader"]["image_size"] == 64
    assert after["config"]["optimizer"]["params"]["backbone_lr_factor"] == 1
    key = "head.class_output.weight"
    assert_close(after["training"]["model"][key][:10], before["model"][key].flip(0))

    shutil.rmtree(start)
    main([*command, "--resume", "train.max_iter=2"])
    assert load_run_checkpoint(tmp_path / "b")["iteration"] == 2


@pytest.mark.parametrize(
    ("optimizer", "lr", "expected"),
    [("AdamW", 2e-4, 1e-4), ("AdamW", 0.1, 1e-3), ("AdamW", 0, 1e-3), ("SGD", 0.01, 1e-4)],
)
def test_init_checkpoint_stored_learning_rate_caps_default(run, tmp_path, optimizer, lr, expected):
    content = load_run_checkpoint(run)
    content["config"]["optimizer"].update(_target_=f"torch.optim.{optimizer}", lr=lr)
    content["config"]["train"]["recipe"]["batch_size"] = 32
    torch.save(content, file := tmp_path / "external.pth")
    assert load_fine_tuning_settings(file)["optimizer.lr"] == expected
    assert load_fine_tuning_settings(file, "optimizer.lr=0.5")["optimizer.lr"] == 0.5


@pytest.mark.parametrize("method", ["consistent_teacher", pytest.param("augfpn_rcnn", marks=pytest.mark.slow)])
def test_init_checkpoint_architecture_excludes_teacher(method, digits, tmp_path):
    main(["train", *build_method_args(method, digits, tmp_path, *SHORT)])
    weights = {key.removeprefix("teacher.") for key in load_run_checkpoint(tmp_path)["model"] if "student." not in key}
    assert set(build_from_config(load_fine_tuning_settings(tmp_path).cfg.model).state_dict()) == weights - {
        "pseudo_filter.queues"
    }
    semi_supervised = build_from_config(load_fine_tuning_settings(tmp_path, "--unlabeled", "b").cfg.model)
    assert set(semi_supervised.student.state_dict()) == weights - {"pseudo_filter.queues"}


@pytest.mark.parametrize("node", [{"_target_": "collections.Counter"}, "${oc.create:{_target_: collections.Counter}}"])
def test_init_checkpoint_untrusted_target_requires_trust_checkpoint(run, tmp_path, node):
    content = load_run_checkpoint(run)
    content["config"]["model"]["auxiliary"] = node
    torch.save(content, file := tmp_path / "external.pth")
    assert "could run any code" in get_error_message(load_fine_tuning_settings, file)
    assert (
        load_fine_tuning_settings(file, "train.trust_checkpoint=True")["model.auxiliary._target_"]
        == "collections.Counter"
    )


def test_init_checkpoint_targets_outside_model_are_ignored(run, tmp_path):
    content = load_run_checkpoint(run)
    content["config"]["optimizer"]["_target_"] = "collections.Counter"
    content["config"]["train"]["max_gradient_norm"] = {"_target_": "collections.Counter"}
    torch.save(content, file := tmp_path / "external.pth")
    assert "Counter" not in str(load_fine_tuning_settings(file).cfg)


def test_init_checkpoint_timm_weights_derive_pixel_mean(digits, tmp_path, monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, **options: create(name, **options | {"pretrained": False}))
    name = "tf_mobilenetv3_small_minimal_100"
    backbone = f"model.backbone.bottom_up={{_target_: align_det.modeling.TimmBackbone, name: {name}}}"
    options = backbone, f"train.init_checkpoint=timm://{name}.in1k", "model.pixel_std=[58.395,57.12,57.375]", *SHORT
    stored = load_run_checkpoint(run_training(digits, tmp_path, *options))["config"]["model"]
    assert stored["pixel_mean"] == [127.5] * 3
    assert stored["pixel_std"] == [58.395, 57.12, 57.375]
    assert "Changed since" not in (run_training(digits, tmp_path, *options, "--resume") / "log.txt").read_text()
