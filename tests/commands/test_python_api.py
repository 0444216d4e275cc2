"""The commands as Python calls."""

import io
import json
import logging
import signal
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch

import align_det
from align_det import UserError, get_config
from align_det.config import to_primitive_config
from align_det.utils import memory
from tests.training.runs import (
    SMALL_RUN_ARGS,
    assert_same_run,
    build_train_kwargs,
    load_run_checkpoint,
    read_metrics,
    run_training,
)


def get_global_state():
    loggers = [logging.getLogger(name) for name in ("", "align_det", "detectron2", "detectron2.engine.train_loop")]
    return (
        [(list(x.handlers), list(x.filters), x.level, x.propagate) for x in loggers],
        [signal.getsignal(signum) for signum in (signal.SIGINT, signal.SIGTERM)],
        list(warnings.filters),
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
    )


@pytest.fixture(scope="module")
def run(digits, tmp_path_factory):
    return align_det.train(**build_train_kwargs(digits, tmp_path_factory.mktemp("call")))


def test_train_function_matches_cli(run, digits, tmp_path):
    assert_same_run(run.output_dir, run_training(digits, tmp_path))
    assert run.steps == 6
    assert run.stop_reason is None
    assert run.history == read_metrics(run.output_dir)
    assert run.metrics.items() >= load_run_checkpoint(run.output_dir, "model_best.pth")["metrics"].items()


def test_train_reused_config_object_leaves_config_and_global_state_unchanged(digits, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "ctypes", SimpleNamespace(CDLL=lambda *args: pytest.fail("The allocator was touched.")))
    cfg = get_config("demo")
    cfg.optimizer.lr = 3e-4
    before, state = to_primitive_config(cfg), get_global_state()
    for name in ("a", "${b}"):
        with torch.no_grad():
            run = align_det.train(**build_train_kwargs([digits], tmp_path / name, "train.max_iter=1") | {"config": cfg})
        assert run.output_dir == tmp_path / name
        assert load_run_checkpoint(tmp_path / name)["config"]["optimizer"]["lr"] == 3e-4
    with pytest.raises(UserError, match="already contains a run"):
        align_det.train(**build_train_kwargs(digits, tmp_path / "a"))
    assert_same_run(tmp_path / "a", tmp_path / "${b}")
    assert to_primitive_config(cfg) == before
    assert get_global_state() == state


@pytest.mark.slow
def test_train_first_call_in_process_leaves_global_state_unchanged(digits, tmp_path):
    program = f"""
import logging, warnings, align_det
before = list(warnings.filters), list(logging.root.handlers), logging.root.level
align_det.train(**{build_train_kwargs(str(digits), str(tmp_path), "train.max_iter=1")!r}).detector()
assert before == (warnings.filters, logging.root.handlers, logging.root.level)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_evaluate_run_returns_validation_metrics(run, tmp_path):
    metrics = align_det.evaluate(run, output=tmp_path, precision="fp32")  # the precision of the run's validation
    assert metrics["alignment/top10_iou"] == pytest.approx(run.metrics["alignment/top10_iou"])


def test_check_datasets_returns_reports(run, digits):
    assert [report.is_usable for report in align_det.check([digits, str(digits)])] == [True, True]
    assert align_det.check(digits).classes == run.detector().classes


def test_predict_run_returns_counts_and_detections(run, digits, tmp_path):
    image_file = digits / "val/00000.jpg"
    predictions = align_det.predict(run, [image_file, tmp_path / "absent.jpg"], tmp_path / "out", score_threshold=0)
    assert predictions.images == 1
    assert len(predictions.skipped) == 1
    assert len(predictions.detections()) == predictions.objects
    assert predictions.detections() == json.loads((tmp_path / "out/detections.json").read_text())


def test_evaluate_config_init_checkpoint_returns_validation_metrics(run, digits, tmp_path):
    metrics = align_det.evaluate_config(
        **build_train_kwargs(digits, tmp_path, f"train.init_checkpoint={run.output_dir}")
    )
    assert metrics["alignment/top10_iou"] == pytest.approx(run.metrics["alignment/top10_iou"])


def test_compare_config_objects_returns_metrics(digits, tmp_path):
    overrides = [*SMALL_RUN_ARGS[8:], "train.max_iter=1"]
    result = align_det.compare(
        {"mine": get_config("demo")}, data=digits, output=tmp_path, image_size=64, batch_size=4, overrides=overrides
    )
    (directory,) = tmp_path.glob("*/seed_0")
    assert result.metrics["mine"][0]["total_loss"] == read_metrics(directory)[-1]["total_loss"]
    assert result.failures == {}


def test_detector_encoded_bytes_match_file(run, digits):
    detector, image_file = run.detector(score_threshold=0), digits / "val/00000.jpg"
    content = image_file.read_bytes()
    for given in (content, bytearray(content), memoryview(content), io.BytesIO(content)):
        assert np.array_equal(detector.read_pixels(given), detector.read_pixels(image_file))
    assert torch.equal(detector(content).scores, detector(image_file).scores)
    assert len(detector([content, content])) == 2
    high_bit_depth = np.random.default_rng(0).integers(0, 4096, (20, 30, 3), np.uint16)
    assert np.array_equal(
        detector.read_pixels(cv2.imencode(".png", high_bit_depth)[1].tobytes()),
        detector.read_pixels(high_bit_depth[..., ::-1]),
    )
    with pytest.raises(UserError, match="5 bytes given: cannot be read as an image"):
        detector(b"hello")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": []}, "Give a path"),
        ({"data": None, "config": None}, "Give your dataset"),
        ({"config": {"model": 1}}, "not a dict"),
        ({"overrides": "train.sed=1"}, "Did you mean train.seed"),
        ({"hooks": [Path]}, "instance of Detectron2's HookBase"),
    ],
)
def test_train_invalid_argument_raises_before_writing(change, message, digits, tmp_path):
    with pytest.raises(UserError, match=message):
        align_det.train(**build_train_kwargs(digits, tmp_path / "run") | change)
    assert not (tmp_path / "run").exists()
