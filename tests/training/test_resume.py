"""Best checkpoint selection, resuming with changed data or after the last iteration, and a closed stdout."""

import json
import os
import shutil
from contextlib import redirect_stdout

import pytest

from align_det.evaluation.evaluator import MetricMonitor
from align_det.training.validator import Validator
from tests.helpers import assert_close, get_error_message
from tests.training.runs import load_run_checkpoint, read_metrics, run_training

SHORT = "train.max_iter=2"


@pytest.fixture(scope="module")
def finished_run(digits, tmp_path_factory):
    return run_training(digits, tmp_path_factory.mktemp("run"), SHORT)


@pytest.fixture
def run(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


def test_best_metric_miss_rate_selects_minimum(digits, tmp_path, monkeypatch):
    rates, evaluate = iter([60.0, 40.0, 50.0]), Validator.__call__
    monkeypatch.setattr(Validator, "__call__", lambda *args: evaluate(*args) | {"crowdhuman/MR": next(rates)})
    run_training(digits, tmp_path, "train.max_iter=3", "train.eval_period=1", "train.best_metric=crowdhuman/MR")
    best = load_run_checkpoint(tmp_path, "model_best.pth")
    assert best["iteration"] == 2
    assert best["metrics"]["crowdhuman/MR"] == 40


def test_metric_monitor_without_mode_infers_direction():
    modes = {"bbox/AP-wrong": "max", "student/alignment/wrong": "min", "crowdhuman/AP": "max", "mine/score": "max"}
    assert {metric: MetricMonitor.from_config(metric, None).mode for metric in modes} == modes


def test_metric_monitor_min_mode_prefers_lower_value():
    assert MetricMonitor.from_config("mine/error", "min").is_improvement({"mine/error": 1}, best={"mine/error": 2})


def test_metric_monitor_metric_without_direction_raises_user_error():
    assert "does not measure model quality" in get_error_message(MetricMonitor.from_config, "best_f1/threshold", None)


def test_metric_monitor_unknown_mode_raises_user_error():
    assert "Use one of: max, min" in get_error_message(MetricMonitor.from_config, "bbox/AP", "least")


def test_resume_logs_changed_labels_but_not_moved_dataset(run, digits, tmp_path):
    data = shutil.copytree(digits, tmp_path / "data")
    assert "their labels" not in (run_training(data, run, "--resume", "train.max_iter=3") / "log.txt").read_text()
    labels = json.loads((data / "train.json").read_text())
    labels["annotations"][0]["bbox"][2] -= 1
    (data / "train.json").write_text(json.dumps(labels))
    log = (run_training(data, run, "--resume", "train.max_iter=4") / "log.txt").read_text()
    assert "Changed since the checkpoint: the training images or their labels." in log
    assert "the validation images" not in log


@pytest.mark.parametrize("best", ["intact", "corrupt", pytest.param("missing", marks=pytest.mark.slow)])
def test_resume_finished_run_restores_best_checkpoint_without_training(run, finished_run, digits, best, capsys):
    if best != "intact":
        (run / "model_best.pth").unlink()
    if best == "corrupt":
        (run / "model_best.pth").write_bytes(b"x")
    capsys.readouterr()
    run_training(digits, run, SHORT, "--resume")
    output = capsys.readouterr().out
    assert "has finished its 2 iterations. To train longer, resume with train.max_iter=4." in output
    assert "Training for" not in output
    assert ("Evaluating" in output) == (best != "intact")
    assert_close(
        load_run_checkpoint(run, "model_best.pth")["model"],
        load_run_checkpoint(finished_run, "model_best.pth")["model"],
    )
    assert read_metrics(run) == read_metrics(finished_run)


def test_train_stdout_closed_finishes(digits, tmp_path):
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    with os.fdopen(write_fd, "w") as pipe, redirect_stdout(pipe):
        run_training(digits, tmp_path, "train.max_iter=1")
    assert "Finished in" in (tmp_path / "log.txt").read_text()
