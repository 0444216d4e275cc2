"""`make check-gpu`, rehearsed on the CPU."""

import os
import subprocess
import sys
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from benchmarks.check_gpu.runner import CHECKS, Check, run_check
from benchmarks.check_gpu.training import MonitorHook
from benchmarks.check_gpu.workspace import CheckError, Workspace, require
from tests.helpers import ROOT


@pytest.mark.slow
def test_check_gpu_on_cpu_passes_every_check(tmp_path):
    command = [sys.executable, "-m", "benchmarks.check_gpu", "--device", "cpu", "--output", str(tmp_path)]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    assert (tmp_path / "results.md").read_text().count("| pass |") == len(CHECKS)


# The check's process imports its function, so these take stand-in arguments for the workspace.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "argument", "timeout", "expected"),
    [
        (partial(require, False), "wrong result", 120, "wrong result"),
        (os._exit, 3, 120, "exit code 3"),
        (time.sleep, 600, 1, "timed out after 1 s"),
    ],
)
def test_run_check_with_failing_function_reports_cause(function, argument, timeout, expected, tmp_path):
    result = run_check(Check("Example", function), argument, tmp_path, timeout)
    assert f"| Example | FAIL | {expected} |" in result.format_row()


def test_monitor_hook_after_eager_fallback_on_gpu_raises():
    hook = MonitorHook()
    precision = SimpleNamespace(device=torch.device("cuda"))
    hook.trainer = SimpleNamespace(precision=precision, replayer=SimpleNamespace(graphs=None), iter=7)
    with pytest.raises(CheckError, match="fell back to eager mode at iteration 7"):
        hook.after_step()


def test_require_speedup_below_target_on_gpu_raises(tmp_path):
    with pytest.raises(CheckError, match=r"1\.90x \(target 2x\)"):
        Workspace(tmp_path, "cuda").require_speedup(1.9, 2, "")
