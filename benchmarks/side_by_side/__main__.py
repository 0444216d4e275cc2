"""Runs align_det and its peers in turns on a CPU, on the same inputs, and prints a Markdown row for each comparison.

python -m benchmarks.side_by_side MMDETECTION_PYTHON [PATTERN] [--rounds N]

`make check-gpu` times a GPU.
"""

import argparse
import os
import re
import statistics
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import timm
import torch

from align_det.data.loaders import ResumableBatchSampler
from align_det.engine.precision import Precision, resolve_device
from benchmarks.side_by_side.inputs import write_dataset
from benchmarks.side_by_side.ours import write_weights
from benchmarks.side_by_side.turns import Result, Worker, run_interleaved
from benchmarks.timing import measure_median_seconds

WEIGHTS = "resnet50.tv_in1k"
BEST = Precision.resolve(resolve_device("cpu"), "auto")
HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"}  # PyTorch's own remedy for page faults, which a tuned peer gets


@dataclass(frozen=True)
class Shape:
    name: str
    batch: int
    side: int | None  # None: the files are of every size, and stay so
    file_size: tuple[int, int] = (480, 630)

    def write(self, directory: Path, steps: int) -> None:
        count = steps * self.batch
        heights = np.random.default_rng(0).integers(320, 640, count).tolist()
        sizes = [
            self.file_size if self.side else (height, height + 40 + 53 * n % 240) for n, height in enumerate(heights)
        ]
        batches = ResumableBatchSampler(np.ones(count, bool), self.batch, seed=0).iter_batches(0)
        write_dataset(directory, sizes, [index for _ in range(steps) for index, _ in next(batches)])


USUAL, LARGE = Shape("2x512x672", 2, 512), Shape("1x800x1333", 1, 800, (384, 640))
SMALL, VARYING = Shape("8x256x336", 8, 256), Shape("2 of varying size", 2, None)


@dataclass(frozen=True)
class Suite:
    mmdetection: str
    directory: Path
    rounds: int

    def cases(self) -> Iterator[tuple[str, partial]]:
        for task, title in [("train", "Step"), ("infer", "Inference")]:
            models = ["TOOD", "ATSS", "FCOS", "RetinaNet", "DINO", "Faster R-CNN"] + ["OTA"] * (task == "train")
            shapes = [LARGE, SMALL] + [VARYING] * (task == "train")
            for model, shape in [*((model, USUAL) for model in models), *(("TOOD", shape) for shape in shapes)]:
                name = shape.name if task == "train" else "2x" + shape.name.partition("x")[2]
                yield f"{title}, {model}, {name}", partial(self.model, task, model, shape)
        for name, assigner in [("TAL", "TaskAligned"), ("ATSS", "ATSS"), ("ASA", "Adaptive")]:
            for boxes in (8, 100, 500):
                settings = {
                    "assigner": f"{assigner}Assigner",
                    "boxes": boxes,
                    "calls_per_round": 1 if name == "ASA" and boxes >= 100 else 20,  # the peer's then takes seconds
                }
                yield f"Assignment and losses, {name}, {boxes} boxes", partial(self.part, "assign", settings)
        for views in ("plain", "weak and strong"):
            yield f"Loading, {views}", partial(self.loading, views)
        yield "COCO evaluation", self.scoring

    def model(self, task: str, model: str, shape: Shape) -> dict[str, Result]:
        if task == "train":
            settings = self.inputs(model, shape) | {"batch": shape.batch}
        else:
            calls = 8 if shape is SMALL else 1  # one would be too short to time
            settings = self.inputs(model, replace(shape, batch=2), calls) | {"calls_per_round": calls}
        ours = partial(Worker, sys.executable, "ours", task)
        sides = {"ours": ours(settings | {"precision": BEST.name})}
        if BEST.name != "fp32":
            sides["ours, fp32"] = ours(settings | {"precision": "fp32"})
        if (task, model) == ("infer", "TOOD"):
            sides["ours, predict"] = ours(settings | {"precision": BEST.name, "through": "predict"})
        peers = {"MMDetection": (self.mmdetection, "mmdetection")} if model != "Faster R-CNN" else {}
        peers |= {"Detectron2": (sys.executable, "others")} if model in ("RetinaNet", "Faster R-CNN") else {}
        for name, program in peers.items():
            sides[name] = Worker(*program, task, settings | {"precision": "fp32"})
            for precision in dict.fromkeys(["fp32", BEST.name]):
                tuned = settings | {"precision": precision, "tuned": True}
                sides[f"{name}, tuned, {precision}"] = Worker(*program, task, tuned, HUGE_PAGES)
        return run_interleaved(sides, self.rounds, counted="ours" if shape.side else None)

    def part(self, task: str, settings: dict, **environment: str) -> dict[str, Result]:
        programs = {"ours": (sys.executable, "ours"), "MMDetection": (self.mmdetection, "mmdetection")}
        return run_interleaved(
            {name: Worker(*x, task, settings, environment) for name, x in programs.items()}, self.rounds
        )

    def loading(self, views: str) -> dict[str, Result]:
        settings = {"data": self.inputs("", USUAL, 4)["data"], "views": views, "calls_per_round": 40}
        return self.part("load", settings, OMP_NUM_THREADS="1", OPENCV_FOR_THREADS_NUM="1")

    def scoring(self) -> dict[str, Result]:
        sides = {
            name: Worker(sys.executable, x, "score", {}) for name, x in [("ours", "ours"), ("pycocotools", "others")]
        }
        results = run_interleaved(sides, rounds=1, warm_up=0)
        assert results["ours"].answer == results["pycocotools"].answer, results
        return results

    def inputs(self, model: str, shape: Shape, iters_per_round: int = 1) -> dict:
        data = Path(tempfile.mkdtemp(dir=self.directory))
        shape.write(data / "set", (self.rounds + 3) * iters_per_round)
        paths = {"data": data / "set", "weights": self.directory / "imagenet.pth", "output": data}
        return {"model": model, "side": shape.side} | {name: str(path) for name, path in paths.items()}


def measure_peak_flops() -> float:
    """Of a large matrix product in the default precision."""
    matrix = torch.randn(3072, 3072, dtype=BEST.dtype)
    return 2 * len(matrix) ** 3 / measure_median_seconds({"": lambda: matrix @ matrix}, 3)[""]


def format_row(title: str, name: str, result: Result, ours: Result, limit: float) -> str:
    if result.error or ours.error:
        return f"| {title} | {name} | failed: {(result.error or ours.error)[:160]} | | | |"
    seconds, ratios = statistics.median(result.seconds), np.divide(result.seconds, ours.seconds)
    relative = f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"
    if result is ours:
        relative = f"{ours.flops / seconds / limit:.0%} of the limit" if ours.flops > 1e9 else ""
    return f"| {title} | {name} | {seconds:.4g} s | {relative} | {result.gigabytes:.2f} GB | {result.launch:.1f} s |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mmdetection", help="the Python of MMDetection's environment")
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the cases to run")
    parser.add_argument("--rounds", type=int, default=3)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # for every side
    args, limit = parser.parse_args(), measure_peak_flops()
    print(
        f"{BEST.device.type}, {torch.get_num_threads()} threads, {BEST.name}: the limit is {limit / 1e9:.0f} GFLOP/s."
    )
    print("\n| Case | Side | Time | Times ours | Peak memory | Launch |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        write_weights(Path(directory), timm.create_model(WEIGHTS, pretrained=True))
        for title, measure in Suite(args.mmdetection, Path(directory), args.rounds).cases():
            if re.search(args.pattern, title, re.IGNORECASE):
                for name, result in (results := measure()).items():
                    print(format_row(title * (name == "ours"), name, result, results["ours"], limit), flush=True)


if __name__ == "__main__":
    main()
