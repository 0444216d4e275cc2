"""Commands that take a trained model, on a fake GPU that raises when a tensor is left on the host."""

import json
from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import _disable_current_modes

from align_det.cli import main
from align_det.commands import evaluate
from align_det.inference import detector
from tests.fake_device import DEVICE, use_fake_device
from tests.inference.models import METHODS, write_checkpoint


def disable_dispatch_modes(function):
    """Disable the modes, which hide operations from the tracer. Mixing devices still raises."""

    def call(*args):
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            return function(*args)

    return call


@pytest.fixture
def run_on_both_devices(monkeypatch, tmp_path):
    """Return a function that runs a command on the CPU and the fake device, and returns both output directories."""

    def run(*cli_args):
        arguments = [*map(str, cli_args), "--precision", "fp32", "--device", "cpu", "--output"]
        main([*arguments, str(tmp_path / "cpu")])
        monkeypatch.setattr(detector, "resolve_device", lambda name: DEVICE)
        monkeypatch.setattr(
            torch, "autocast", lambda *args, **kwargs: nullcontext()
        )  # autocast rejects the meta device
        monkeypatch.setattr(evaluate, "get_default_num_workers", lambda device: 0)
        monkeypatch.setattr(evaluate, "count_multiply_adds", disable_dispatch_modes(evaluate.count_multiply_adds))
        with use_fake_device():
            main([*arguments, str(tmp_path / "device")])
        return tmp_path / "cpu", tmp_path / "device"

    return run


def test_fake_device_host_operations_raise():
    with use_fake_device():
        values = torch.arange(3.0, device=DEVICE)
        assert (values * torch.tensor(2.0)).tolist() == [0, 2, 4]
        with pytest.raises(AssertionError, match="mixes devices"):
            values + torch.ones(3)
        with pytest.raises((TypeError, RuntimeError)):
            values.numpy()


@pytest.mark.parametrize(
    "name", [x if x in ("tood",) else pytest.param(x, marks=pytest.mark.slow) for x in [*METHODS, "augfpn_faster_rcnn"]]
)
def test_evaluate_on_fake_device_matches_cpu(name, run_on_both_devices, digits, tmp_path):
    directories = run_on_both_devices("evaluate", write_checkpoint(name, tmp_path / "model.pth"), "--data", digits)
    expected, actual = (json.loads(next(directory.glob("*/metrics.json")).read_text()) for directory in directories)
    assert actual == pytest.approx(expected, rel=1e-3)
    assert actual["flops"] > 0


@pytest.mark.parametrize("options", [[], pytest.param(["--multi-scale"], marks=pytest.mark.slow)])
def test_predict_on_fake_device_matches_cpu(options, run_on_both_devices, digits, tmp_path):
    checkpoint = write_checkpoint("ota", tmp_path / "model.pth")
    directories = run_on_both_devices("predict", checkpoint, digits / "val/00000.jpg", "--score-threshold", 0, *options)
    expected, actual = (json.loads((directory / "detections.json").read_text()) for directory in directories)
    assert [x["score"] for x in actual] == pytest.approx([x["score"] for x in expected], abs=1e-4)
    assert len(actual) > 10


@pytest.mark.parametrize("name", ["tood", "rank_detr"])
def test_inspect_on_fake_device_writes_visualizations(name, run_on_both_devices, digits, tmp_path):
    checkpoint = write_checkpoint(name, tmp_path / "model.pth")
    _, directory = run_on_both_devices("inspect", checkpoint, digits / "val/00000.jpg", "--data", digits)
    assert {file.name for file in directory.iterdir()} == {"00000_alignment.png", "00000_assignment.png"}
