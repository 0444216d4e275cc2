"""Configs with custom modules, and the values derived from a backbone or from flip-dependent classes."""

import json
import shutil
import sys

import pytest

from align_det import Detector
from align_det.cli import main
from align_det.config import Settings, apply_overrides, load_config
from align_det.config.resolve import derive_backbone
from tests.config.rules import apply_rules
from tests.training.runs import build_train_args, load_run_checkpoint, read_metrics, run_training

CONFIG = """
from align_det import get_config
from detectron2.config import LazyCall as L
from my_modules import Criterion

cfg = get_config("demo")
model, dataloader, train = cfg.model, cfg.dataloader, cfg.train
optimizer, lr_multiplier = cfg.optimizer, cfg.lr_multiplier
model.criterion = L(Criterion)()
"""
CRITERION_MODULE = """
from torch import nn

class Criterion(nn.Module):
    def forward(self, predictions, targets, assignment):
        return {{"{name}": predictions.logits.square().mean()}}
"""


def write_config(directory, name):
    directory.mkdir()
    (directory / "my_modules.py").write_text(CRITERION_MODULE.format(name=name))
    (directory / "config.py").write_text(CONFIG)
    return str(directory / "config.py")


def test_train_sibling_criterion_is_not_required_for_inference(digits, tmp_path):
    path = list(sys.path)
    for name in ("loss_a", "loss_b"):  # both modules are called my_modules
        config = write_config(tmp_path / name, name)
        main(["train", *build_train_args(digits, tmp_path / name / "run", "--config-file", config, "train.max_iter=1")])
        assert name in read_metrics(tmp_path / name / "run")[-1]
    assert sys.path == path
    del sys.modules["my_modules"]
    for trust in (False, True):
        detector = Detector.load(tmp_path / "loss_b/run", trust=trust, score_threshold=0)
        assert detector(digits / "val/00000.jpg").has("pred_boxes")
    assert "my_modules" not in sys.modules


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["model.backbone.bottom_up.name=convnext_atto"], "timm://convnext_atto"),
        (["model.backbone.bottom_up.name=mobilenetv4_conv_small"], "timm://mobilenetv4_conv_small.e2400_r224_in1k"),
        (["model.backbone.bottom_up.name=resnet10t", "train.init_checkpoint=timm://resnet14t"], "timm://resnet14t"),
        ([], "timm://mobilenetv4_conv_small.e2400_r224_in1k"),
    ],
)
def test_derive_backbone_timm_name_selects_pretrained_weights(overrides, expected):
    cfg = load_config("finetune/tiny")
    apply_rules(Settings(cfg, apply_overrides(cfg, overrides)), derive_backbone)
    assert cfg.train.init_checkpoint == expected


@pytest.mark.parametrize(
    ("names", "flip_arguments", "expected_prob"),
    [(["left", "right"], "", 0), (["a", "b"], "", None), (["left", "right"], ", prob: 0.3", 0.3)],
)
def test_train_flip_swaps_classes_disables_flip_unless_explicit(names, flip_arguments, expected_prob, digits, tmp_path):
    data = shutil.copytree(digits, tmp_path / "data")
    for file in data.glob("*.json"):
        content = json.loads(file.read_text())
        for category, name in zip(content["categories"], names, strict=False):
            category["name"] = name
        file.write_text(json.dumps(content))
    flip = f"dataloader.train.augmentations=[{{_target_: align_det.data.RandomFlip{flip_arguments}}}]"
    run = run_training(data, tmp_path / "run", flip, "train.max_iter=1")
    assert load_run_checkpoint(run)["config"]["dataloader"]["train"]["augmentations"][0].get("prob") == expected_prob
    assert ("a horizontal flip turns 'left' into 'right'" in (run / "log.txt").read_text()) == (expected_prob == 0)
