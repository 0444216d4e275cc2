"""A complete run on a fake GPU, where a tensor left on the host raises an error."""

from contextlib import nullcontext

import pytest
import torch

from align_det.cli import main
from align_det.engine import launch
from tests.fake_device import DEVICE, use_fake_device
from tests.training.runs import METHODS, build_method_args, read_metrics

SHORT = "train.max_iter=2", "train.eval_period=0", "optimizer.fused=False"  # the fake device has no fused kernel
NO_WORKERS = "dataloader.train.num_workers=0", "dataloader.test.num_workers=0"


@pytest.mark.parametrize("method", METHODS)
def test_train_fake_device_logs_loss_and_ap(method, digits, tmp_path, monkeypatch):
    monkeypatch.setattr(launch, "resolve_device", lambda *args: DEVICE)
    monkeypatch.setattr(torch, "autocast", lambda *args, **kwargs: nullcontext())  # unsupported on the meta device
    monkeypatch.setattr(torch, "save", lambda *args: None)  # so is saving
    with use_fake_device():
        main(["train", *build_method_args(method, digits, tmp_path, *SHORT, *NO_WORKERS)])
    last = read_metrics(tmp_path)[-1]
    assert last["total_loss"] > 0
    assert "bbox/AP" in last
    assert "skipped_steps" not in last
