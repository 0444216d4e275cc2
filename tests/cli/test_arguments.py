"""Command-line flags reach the function or the job that they configure."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import MagicMock

import pytest

import align_det
from align_det.cli import main
from tests.helpers import CPU, ROOT
from tests.training.runs import parse_job


@pytest.mark.parametrize("name", ["runs/a", "1e3", "${name}, [b]"])
def test_train_output_flag_sets_output_dir_literally(name):
    assert parse_job("--config-file", "demo", "--output", name).load_settings().cfg.train.output_dir == name


def test_train_output_flag_with_override_uses_override():
    job = parse_job("--config-file", "demo", "train.output_dir=b", "--output", "a")
    assert job.load_settings().cfg.train.output_dir == "b"


def test_train_output_flag_empty_exits_with_usage_error(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--config-file", "demo", "--output", ""])
    assert "--output: the path is empty" in capsys.readouterr().err


@pytest.mark.parametrize("device", ["cpu", "cuda:1"])
def test_train_device_flag_sets_train_device(device):
    assert parse_job("--config-file", "demo", "--device", device).load_settings().cfg.train.device == device


def test_train_eval_only_with_resume_passes_both_to_job():
    expected = replace(parse_job("--data", "a"), resume=True, eval_only=True)
    assert parse_job("--data", "a", "--eval-only", "--resume") == expected


def test_compare_device_flag_sets_train_device(digits, tmp_path, monkeypatch):
    monkeypatch.setattr("align_det.commands.compare.resolve_device", lambda name: CPU)  # cuda:1 may not exist
    job = parse_job("demo", "--data", digits, "--output", tmp_path, "--device", "cuda:1", command="compare")
    assert job.load_settings().cfg.train.device == "cuda:1"


def test_predict_omitted_flags_are_not_passed_as_keywords(monkeypatch):
    monkeypatch.setattr(align_det, "predict", predict := MagicMock(**{"return_value.skipped": []}))
    main(["predict", "run", "--no-draw", "a.jpg", "--output", "out"])
    predict.assert_called_once_with(source="run", inputs=[Path("a.jpg")], output=Path("out"), draw=False)


def test_version_flag_without_torch_and_detectron2_prints_version():
    program = "import sys; sys.modules.update(torch=None, detectron2=None); from align_det.cli import main; main()"
    output = subprocess.check_output([sys.executable, "-c", program, "--version"], cwd=ROOT, text=True)
    assert output == f"align-det {align_det.__version__}\n"
