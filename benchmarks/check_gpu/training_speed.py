"""Our RetinaNet's iteration time beside Detectron2's, through `train_net.py` and with data loading."""

import statistics
import sys

from benchmarks.check_gpu.workspace import Workspace, require
from benchmarks.side_by_side.inputs import write_dataset
from benchmarks.side_by_side.turns import Worker, run_interleaved

_NUM_IMAGES = 96


def check_speed(workspace: Workspace, compile_mode: str | None, target: float) -> str:
    """Time R50 on 2 images of 800x1333, against the faster of Detectron2's two memory formats under AMP."""
    directory = workspace.make_directory()
    write_dataset(directory / "data", [(384, 640)] * _NUM_IMAGES, range(_NUM_IMAGES))
    short_side, iterations_per_round, num_rounds = (800, 40, 3) if workspace.has_gpu else (64, 1, 1)
    shared = {"model": "RetinaNet", "batch": 2, "side": short_side, "calls_per_round": iterations_per_round}
    shared |= {"data": str(directory / "data"), "weights": str(workspace.resnet_weights), "output": str(directory)}
    ours = {"precision": "auto", "antialias": True, "overrides": [f"train.compile={compile_mode}"]}
    peer = {"precision": "fp16" if workspace.has_gpu else "fp32"}
    sides = {
        "align_det": Worker(sys.executable, "ours", "train", shared | ours),
        "Detectron2": Worker(sys.executable, "others", "train", shared | peer),
        "channels-last": Worker(sys.executable, "others", "train", shared | peer | {"tuned": True}),
    }
    results = run_interleaved(sides, num_rounds, warm_up=2, together=True)
    for name, result in results.items():
        require(not result.error, f"{name}: {result.error}")
    if workspace.has_gpu:
        state = results["align_det"].answer
        require(state["is_captured"], "fell back from CUDA graphs to eager mode")
        require(state["is_compiled"] == bool(compile_mode), "fell back from compiled modules to eager mode")

    seconds = {name: statistics.median(result.seconds) for name, result in results.items()}
    figures = "; ".join(f"{name} {1e3 * seconds[name]:.1f} ms, {results[name].gigabytes:.1f} GB" for name in sides)
    our_seconds = seconds.pop("align_det")
    return workspace.require_speedup(min(seconds.values()) / our_seconds, target, figures)
