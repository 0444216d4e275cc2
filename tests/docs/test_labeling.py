"""The page on labeling runs as it is written."""

import json
import shutil

import pytest
import torch

from tests.docs.test_manual import run_page, workspace  # noqa: F401


@pytest.mark.slow
def test_labeling_page_commands_write_outputs(workspace):  # noqa: F811
    shutil.copytree("my_set/val", "more_images")
    checkpoint = torch.load("runs/a/model_best.pth")  # after one iteration, only a low threshold leaves any boxes
    torch.save(checkpoint | {"metrics": {"best_f1/threshold": 0.01}}, "runs/a/model_best.pth")
    assert run_page("labeling.md")["detector"].class_thresholds["seven"] == 0.5
    assert len(json.loads((workspace / "output/batch/label_studio_tasks.json").read_text())) == 5
    assert len(list(workspace.glob("output/audit/folds/*/run/model_final.pth"))) == 2
    assert (workspace / "output/audit/suspects.html").is_file()
