"""Helpers that start tiny training runs through the public entry points."""

import json
import subprocess
import sys
from contextlib import suppress
from unittest.mock import patch

import pytest
import torch

from align_det.cli import main
from align_det.training.job import Job
from tests.helpers import ROOT

SMALL_RUN_ARGS = [
    *("--config-file", "demo", "--image-size", "64", "--batch-size", "4", "--precision", "fp32"),
    "train.device=cpu",
    "model.backbone.bottom_up.width=8",
    "model.backbone.out_channels=16",
    "train.max_iter=6",
    "train.log_period=2",
    "train.eval_period=3",
    "train.checkpointer.period=2",
]
# Without batch statistics, the results should not depend on the world size.
NO_BATCH_STATISTICS = ["model.backbone.bottom_up.norm=FrozenBN", "train.ema.enabled=False", "train.max_iter=2"]


def build_train_kwargs(data, directory, *overrides):
    """Return the `align_det.train` keywords that are equivalent to `build_train_args`."""
    keywords = {"config": "demo", "image_size": 64, "batch_size": 4, "precision": "fp32"}
    return keywords | {"data": data, "output_dir": directory, "overrides": [*SMALL_RUN_ARGS[8:], *overrides]}


def build_train_args(data, directory, *extra):
    return [*SMALL_RUN_ARGS, "--data", str(data), f"train.output_dir={directory}", *extra]


def run_training(data, directory, *extra):
    main(["train", *build_train_args(data, directory, *extra)])
    return directory


def parse_job(*args, command="train"):
    """Return the first `Job` that the command line would run, without running it."""
    with patch.object(Job, "run", autospec=True, side_effect=InterruptedError) as run, suppress(InterruptedError):
        main([command, *map(str, args)])
    return run.call_args.args[0]


def get_train_error(*args):
    with pytest.raises(SystemExit) as exit_info:
        main(["train", *args])
    return exit_info.value.code


def start_train_script(*args, python=(sys.executable,)):
    command = [*python, str(ROOT / "train_net.py"), *args]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, cwd=ROOT)


def wait_for_success(process):
    out, err = process.communicate(timeout=300)
    assert process.returncode == 0, err
    return out


def read_metrics(directory):
    return [json.loads(line) for line in (directory / "metrics.json").read_text().splitlines()]


def load_run_checkpoint(directory, name="model_final.pth"):
    return torch.load(directory / name, weights_only=True)


_FROM_SCRATCH = ["depth=10", "width=8", "norm=BN", "freeze_at=0"]


def _build_method_overrides(config, *settings, detector="model"):
    overrides = [*(f"backbone.bottom_up.{x}" for x in _FROM_SCRATCH), "backbone.out_channels=16", *settings]
    return ["--config-file", config, "train.init_checkpoint=", *(f"{detector}.{x}" for x in overrides)]


METHODS = {
    "ota": _build_method_overrides("finetune/ota_fcos_R18"),
    "tood": _build_method_overrides("finetune/tood_R18", "assigner.switch_at=0.5"),
    "augfpn": _build_method_overrides("finetune/augfpn_retinanet_R18", "auxiliary.hidden_size=16"),
    "augfpn_rcnn": _build_method_overrides("projects/AugFPN/configs/demo_faster_rcnn.py"),
    "rank_detr": _build_method_overrides(
        "finetune/rank_detr_R18",
        "backbone.norm_groups=4",
        "decoder.num_queries=20",
        "decoder.heads=2",
        "encoder.heads=2",
    ),
    "consistent_teacher": [
        *_build_method_overrides(
            "finetune/consistent_teacher_R18", "postprocessor.score_threshold=0", detector="model.detector"
        ),
        "dataloader.labeled_percent=50",
        "model.pseudo_filter.floor=0",
    ],
}


def build_method_args(method, data, directory, *extra):
    base_args = [x for x in SMALL_RUN_ARGS[2:] if not x.startswith("model.")]
    return [*base_args, *METHODS[method], "--data", str(data), f"train.output_dir={directory}", *extra]


def assert_same_run(directory, expected):
    """Assert bitwise equal checkpoints, and the same rows in metrics.json."""
    for name in ("model_final.pth", "model_best.pth"):
        tensors, others = [], []
        for content in (load_run_checkpoint(directory, name), load_run_checkpoint(expected, name)):
            training = content["training"] or {}
            tensors.append(
                [content["model"], *(training.get(x) for x in ("model", "optimizer", "other_ranks_buffers"))]
            )
            others.append(
                [content["iteration"], content["metrics"], *map(training.get, ("loss_scale", "skipped_steps"))]
            )
        torch.testing.assert_close(*tensors, atol=0, rtol=0)
        assert others[0] == others[1]
    lines = [
        [(line["iteration"], sorted(line), line.get("bbox/AP")) for line in read_metrics(x)]
        for x in (directory, expected)
    ]
    assert lines[0] == lines[1]
