"""`make bench` stays runnable, here without MMDetection."""

import sys

import pytest
import timm

from benchmarks.side_by_side.__main__ import Shape, Suite, format_row
from benchmarks.side_by_side.ours import write_weights
from benchmarks.side_by_side.turns import Worker, run_interleaved


@pytest.mark.slow
def test_run_interleaved_with_failing_worker_times_others_and_reports_error(tmp_path):
    write_weights(tmp_path, timm.create_model("resnet50"))
    settings = Suite("", tmp_path, rounds=1).inputs("FCOS", Shape("", 2, 64, (64, 96)))
    settings |= {"batch": 2, "precision": "fp32"}
    sides = {
        "ours": Worker(sys.executable, "ours", "train", settings),
        "torchvision": Worker(sys.executable, "others", "train", settings),
        "broken": Worker(sys.executable, "others", "absent", {}),
    }
    results = run_interleaved(sides, rounds=1, counted="ours")
    assert [(len(x.seconds), x.error) for x in results.values()] == [(1, ""), (1, ""), (0, "KeyError: 'absent'")]
    assert results["ours"].flops > 1e9
    assert "failed: KeyError" in format_row("Step", "broken", results["broken"], results["ours"], limit=1e11)
