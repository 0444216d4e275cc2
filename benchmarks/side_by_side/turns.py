"""Interleave timed rounds of worker processes, so that the machine's noise affects them equally."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

_MARK = "@turn "


@dataclass(frozen=True)
class Worker:
    python: str
    module: str  # in this package
    task: str  # a function in it
    settings: dict[str, Any]
    environment: dict[str, str] = field(default_factory=dict)


@dataclass
class Result:
    launch: float = 0.0  # seconds until its first turn could begin
    seconds: list[float] = field(default_factory=list)  # of each turn after the warm-up
    gigabytes: float = 0.0  # the peak: resident, or allocated on a GPU
    flops: float = 0.0  # what one more turn computed, if it was asked to count
    answer: object = None  # what it computed, where the sides must agree
    error: str = ""


def run_interleaved(
    sides: dict[str, Worker], rounds: int, counted: str | None = None, warm_up: int = 1, together: bool = False
) -> dict[str, Result]:
    """Start the workers and run `warm_up` rounds, sequentially or `together`, then time `rounds` rounds."""
    results = {name: Result() for name in sides}
    with ExitStack() as held, ThreadPoolExecutor(len(sides) if together and sides else 1) as threads:
        programs = {}

        def start(name: str) -> None:
            began, programs[name] = time.perf_counter(), _Program(sides[name], held)
            programs[name].wait(results[name])
            results[name].launch = time.perf_counter() - began
            for _ in range(warm_up):
                programs[name].run_round("time", results[name])

        list(threads.map(start, sides))
        for _ in range(rounds):
            for name, result in results.items():
                if report := programs[name].run_round("time", result):
                    result.seconds.append(report["seconds"])
                    result.gigabytes, result.answer = report["gigabytes"], report["answer"]
        if counted:
            results[counted].flops = programs[counted].run_round("count", results[counted]).get("flops", 0)
    return results


class _Program:
    def __init__(self, side: Worker, held: ExitStack) -> None:
        self.log = held.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        command = [side.python, "-m", f"{__package__}.{side.module}", side.task, json.dumps(side.settings)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.log, "text": True}
        self.process = held.enter_context(subprocess.Popen(command, env=os.environ | side.environment, **pipes))
        held.callback(self.process.kill)

    def run_round(self, request: str, result: Result) -> dict[str, float]:
        if result.error:
            return {}
        print(request, file=self.process.stdin, flush=True)
        return self.wait(result)

    def wait(self, result: Result) -> dict[str, float]:
        for line in self.process.stdout:
            if _MARK in line:
                return json.loads(line.partition(_MARK)[2])
        self.log.seek(0)
        result.error = ["it ended", *self.log.read().strip().splitlines()][-1]
        return {}


class RoundTimer:
    """A worker calls this before each unit of work. It blocks until that worker's next round."""

    def __init__(self, calls_per_round: int = 1) -> None:
        self.calls_per_round, self.calls = calls_per_round, 0
        self.start, self.counter, self.answer = time.perf_counter(), None, None

    def __call__(self, *_: object, **__: object) -> None:
        self.calls += 1
        if (self.calls - 1) % self.calls_per_round:
            return
        peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])  # rusage inherits
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_allocated()
        report = {"seconds": (time.perf_counter() - self.start) / self.calls_per_round, "gigabytes": peak / 1e9}
        report["answer"] = self.answer
        if self.counter:
            report["flops"] = self.counter.get_total_flops() / self.calls_per_round
        print(_MARK + json.dumps(report), file=sys.__stdout__, flush=True)
        if input() == "count":
            in_place = {torch.ops.aten.baddbmm_: lambda total, a, b, **_: 2 * a[0] * a[1] * a[2] * b[2]}
            self.counter = FlopCounterMode(display=False, custom_mapping=in_place).__enter__()
        self.start = time.perf_counter()

    def repeat(self, work: Callable[[], object]) -> None:
        while True:
            self()
            work()


def serve(tasks: dict[str, Any]) -> None:
    """Run the task that a worker's command line names."""
    settings = json.loads(sys.argv[2])
    tasks[sys.argv[1]](RoundTimer(settings.pop("calls_per_round", 1)), **settings)
