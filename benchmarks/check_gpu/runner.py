"""Check that align_det works on this GPU, and print one table of the results. It needs no network and no dataset.

python -m benchmarks.check_gpu [--device cpu] [--only PATTERN] [--output DIR]
"""

import argparse
import multiprocessing
import os
import re
import signal
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from align_det.errors import get_first_line
from benchmarks.check_gpu import golden, inference_speed, training, training_speed
from benchmarks.check_gpu.workspace import Workspace

_TIMEOUT_SECONDS = 300
_CORES_PER_CHECK, _GPU_BYTES_PER_CHECK = 2, 6e9


@dataclass(frozen=True)
class Check:
    name: str
    function: Callable[[Workspace], str]  # returns its figures, or raises
    is_timed: bool = False  # a timed check has the machine to itself


@dataclass(frozen=True)
class CheckResult:
    name: str
    has_passed: bool
    figures: str
    seconds: float

    def format_row(self) -> str:
        status = "pass" if self.has_passed else "FAIL"
        return f"| {self.name} | {status} | {self.figures.replace('|', '/')} | {self.seconds:.0f} s |"


CHECKS = [
    Check("Two ranks", training.check_two_ranks),
    Check("Kill and resume", training.check_resume),
    *(Check(name, partial(training.check_recipe, recipe=name)) for name in training.RECIPES),
    Check("TOOD in fp16", partial(training.check_recipe, recipe="TOOD", precision="fp16")),
    Check("Golden detections in fp32", golden.check_golden_detections),
    Check("Inference speed", inference_speed.check_inference_speed, is_timed=True),
    Check("Iteration speed, captured", partial(training_speed.check_speed, compile_mode=None, target=2), True),
    Check("Iteration speed, compiled", partial(training_speed.check_speed, compile_mode="default", target=3), True),
]


def run_check(check: Check, workspace: Workspace, output: Path, timeout: float = _TIMEOUT_SECONDS) -> CheckResult:
    """Run `check` in a process group of its own, with its log in `output`, and kill the group after `timeout`."""
    context, start = multiprocessing.get_context("spawn"), time.perf_counter()
    receiver, sender = context.Pipe(duplex=False)
    log_file = output / (re.sub(r"\W+", "_", check.name.lower()) + ".log")
    process = context.Process(target=_run_in_subprocess, args=(check, workspace, log_file, sender))
    process.start()
    sender.close()
    process.join(timeout)
    exit_code = process.exitcode
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()  # if it has not created its group yet
    process.join()
    has_passed, figures = False, f"timed out after {timeout:g} s" if exit_code is None else f"exit code {exit_code}"
    with suppress(EOFError):
        if exit_code == 0 and receiver.poll():
            has_passed, figures = receiver.recv()
    return CheckResult(check.name, has_passed, figures, time.perf_counter() - start)


def _run_in_subprocess(check: Check, workspace: Workspace, log_file: Path, sender: Connection) -> None:
    os.setpgrp()
    with log_file.open("w") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    if not check.is_timed:
        torch.set_num_threads(min(torch.get_num_threads(), _CORES_PER_CHECK))
    try:
        sender.send((True, check.function(workspace)))
    except Exception as error:
        traceback.print_exc()
        sender.send((False, get_first_line(error)))


def run_checks(checks: Sequence[Check], workspace: Workspace, output: Path) -> Iterator[CheckResult]:
    """Run the untimed checks in parallel, and then the timed ones one by one."""
    num_jobs = len(os.sched_getaffinity(0)) / _CORES_PER_CHECK
    if workspace.has_gpu:
        num_jobs = min(num_jobs, torch.cuda.get_device_properties(0).total_memory / _GPU_BYTES_PER_CHECK)
    run = partial(run_check, workspace=workspace, output=output)
    with ThreadPoolExecutor(max(1, int(num_jobs))) as pool:
        try:
            yield from pool.map(run, [check for check in checks if not check.is_timed])
            for check in checks:
                if check.is_timed:
                    yield pool.submit(run, check).result()
        finally:  # Ctrl-C reaches only this process group
            pool.shutdown(wait=False, cancel_futures=True)
            for process in multiprocessing.active_children():
                process.kill()


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses at a small size")
    parser.add_argument("--only", default="", metavar="PATTERN", help="a regular expression for the checks' names")
    parser.add_argument("--output", type=Path, default=Path("output/check_gpu"), help="for results.md and the logs")
    args = parser.parse_args(argv)
    if args.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not torch.cuda.is_available():
        parser.error(f"PyTorch {torch.__version__} sees no GPU. `make check-gpu DEVICE=cpu` rehearses the checks")
    checks = [check for check in CHECKS if re.search(args.only, check.name, re.IGNORECASE)]
    if not checks:
        parser.error(f"--only matches none of: {'; '.join(check.name for check in CHECKS)}")

    start, lines, num_passed = time.perf_counter(), [], 0
    args.output.mkdir(parents=True, exist_ok=True)

    def report(line: str) -> None:
        print(line, flush=True)
        lines.append(line)
        (args.output / "results.md").write_text("\n".join(lines) + "\n")

    hardware = torch.cuda.get_device_name() if args.device == "cuda" else "CPU, without CUDA graphs or speed targets"
    report(f"{hardware}; {len(os.sched_getaffinity(0))} cores; PyTorch {torch.__version__}.\n")
    report("| Check | Result | Figures | Time |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        workspace = Workspace(Path(directory), args.device)
        workspace.write_inputs()
        for result in run_checks(checks, workspace, args.output):
            report(result.format_row())
            num_passed += result.has_passed
    report(f"\n{num_passed} of {len(checks)} checks passed in {time.perf_counter() - start:.0f} s.")
    print(f"The table and each check's log are in {args.output}.")
    return int(num_passed < len(checks))
