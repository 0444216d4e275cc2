"""The examples of the Python API page run as they are written."""

import runpy
import sys
from unittest.mock import Mock

import pytest

import align_det
from align_det.training.job import TrainOptions
from tests.docs.test_manual import run_page, workspace  # noqa: F401
from tests.training.runs import build_train_kwargs, read_metrics

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("workspace")]


@pytest.fixture(autouse=True)
def shorten_runs(monkeypatch):
    """Train for one iteration, as `run_page` does for commands."""
    before = TrainOptions.to_overrides
    brief = ["dataloader.image_size=64", "train.epochs=None", "train.max_iter=1", "train.init_checkpoint="]
    monkeypatch.setattr(TrainOptions, "to_overrides", lambda *args: [*before(*args), *brief, "train.device=cpu"])


def test_python_page_snippets_run(tmp_path, monkeypatch):
    names = run_page("python.md")
    assert names["scores"]["bbox/AP"] == pytest.approx(names["run"].metrics["bbox/AP"])
    assert names["exported"].file.is_file()
    assert list(names["comparison"].metrics) == ["shallow", "usual"]

    assert names["stopped_run"].steps == 1
    assert "validation/total_loss" in read_metrics(tmp_path / "output/early_stopping")[-1]
    assert "EarlyStopping cannot end this run" in (tmp_path / "output/best/log.txt").read_text()

    monkeypatch.setitem(sys.modules, "wandb", Mock())
    writer = runpy.run_path("wandb_writer.py")["WandbWriter"](project="birds")
    run = align_det.train(**build_train_kwargs("my_set", "runs/c"), writers=[writer])
    (logged,), keywords = writer.run.log.call_args
    assert logged | {"iteration": keywords["step"]} == run.history[-1]
    writer.run.finish.assert_called_once()
