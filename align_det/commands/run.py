"""The result of `train`, which the commands that take a trained model accept as their source."""

import json
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, Self

from align_det.checkpoint import RunDirectory
from align_det.inference import Detector


@dataclass(frozen=True)
class Run:
    """A finished run. It is accepted wherever a run directory is.

    Args:
        output_dir: the run directory.
        steps: the number of completed iterations.
        stop_reason: the reason that a hook gave for stopping early, if any.
        metrics: the metrics of the best checkpoint, which `detector` loads.
        history: the lines of metrics.json.
    """

    output_dir: Path
    steps: int
    stop_reason: str | None
    metrics: dict[str, float] = field(repr=False)
    history: list[dict[str, float]] = field(repr=False)

    @classmethod
    def from_directory(cls, output_dir: Path) -> Self:
        directory = RunDirectory(output_dir.absolute())
        history = directory.read_metrics()
        by_iteration = {int(line["iteration"]) + 1: line for line in history}
        num_iterations = max(by_iteration, default=0)
        metrics = by_iteration.get(num_iterations, {})
        if directory.best_checkpoint.is_file() and directory.analysis_file.is_file():
            best = json.loads(directory.analysis_file.read_text())
            metrics = by_iteration.get(best["steps"], {}) | best["metrics"]
        return cls(directory.path, num_iterations, directory.read_stop_reason(), metrics, history)

    def detector(self, **options: Any) -> Detector:
        """Call `Detector.load` with `options`. `trust` defaults to True, since the caller trained this run."""
        options.setdefault("trust", True)
        return Detector.load(self.output_dir, **options)

    def __fspath__(self) -> str:
        return str(self.output_dir)


def load_detector(source: str | PathLike, options: dict[str, Any]) -> Detector:
    return source.detector(**options) if isinstance(source, Run) else Detector.load(source, **options)
