"""Read and write the files in the output directory of a training run."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from align_det.checkpoint.format import Checkpoint
from align_det.errors import UserError
from align_det.utils.file_io import atomic_write

_CONFIG_HEADER = "# The config of an align_det run."
_RUN_FILE_NAMES = (
    *("config.yaml", "metrics.json", "log.txt", "last_checkpoint", "held_out.txt"),
    *("first_batch.jpg", "detections.jpg", "analysis.json", "report.html", "ended_early.txt"),
)
_LOCK_TIMEOUT_SECONDS = 3  # the processes of a killed run may still be exiting


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    @property
    def best_checkpoint(self) -> Path:
        return self.path / "model_best.pth"

    @property
    def final_checkpoint(self) -> Path:
        return self.path / "model_final.pth"

    @property
    def analysis_file(self) -> Path:
        return self.path / "analysis.json"

    @property
    def report_file(self) -> Path:
        return self.path / "report.html"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.json"

    @property
    def config_file(self) -> Path:
        return self.path / "config.yaml"

    @property
    def last_checkpoint(self) -> Path | None:
        name = self._read_text("last_checkpoint")
        return next((file for file in self._list_checkpoints() if file.name == name), None)

    @property
    def inference_checkpoint(self) -> Path | None:
        if self.best_checkpoint.is_file():
            return self.best_checkpoint
        return next(iter(self.list_resumable_checkpoints()), None)

    def list_resumable_checkpoints(self) -> list[Path]:
        """Return the final and the periodic checkpoints: the last saved one first, then the newest to the oldest."""
        files = sorted((file for file in self._list_checkpoints() if file != self.best_checkpoint), reverse=True)
        return sorted(files, key=lambda file: file != self.last_checkpoint)

    def has_checkpoints(self) -> bool:
        return bool(self._list_checkpoints())

    def has_results(self) -> bool:
        return self.has_checkpoints() or (self.metrics_file.is_file() and self.metrics_file.stat().st_size > 0)

    def has_run_config(self) -> bool:
        return self.config_file.is_file() and self.config_file.read_bytes().startswith(_CONFIG_HEADER.encode())

    def find_conflicting_file(self) -> Path | None:
        """Return a file that training would overwrite and that align_det did not write, if there is one."""
        if self.has_run_config() or (self.last_checkpoint and not self.config_file.exists()):
            return None
        return next((self.path / name for name in _RUN_FILE_NAMES if (self.path / name).exists()), None)

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Lock the directory, and delete partial checkpoints. The OS releases the lock of a killed process."""
        try:
            lock = FileLock(self.path / ".lock").acquire(_LOCK_TIMEOUT_SECONDS)
        except Timeout:
            raise UserError(f"{self.path}: another run is using this directory. Choose another --output.") from None
        with lock:
            for partial_file in self.path.glob(".model_*.partial"):
                partial_file.unlink()
            yield

    def write_config(self, text: str) -> None:
        self._write_file(self.config_file.name, f"{_CONFIG_HEADER}\n{text}".encode())

    def read_holdout(self) -> list[str] | None:
        """Return the paths of the holdout images, or None if the dataset had its own validation split."""
        file = self.path / "held_out.txt"
        return list(map(os.fsdecode, file.read_bytes().splitlines())) if file.is_file() else None

    def write_holdout(self, files: list[str]) -> None:
        """Write the holdout list. If `files` is empty, delete the list of an earlier attempt."""
        self._write_file("held_out.txt", b"".join(os.fsencode(file) + b"\n" for file in files) or None)

    def read_stop_reason(self) -> str | None:
        """Return the reason that a hook gave for stopping the run early, if any."""
        return self._read_text("ended_early.txt")

    def write_stop_reason(self, reason: str | None) -> None:
        self._write_file("ended_early.txt", None if reason is None else os.fsencode(reason) + b"\n")

    def save_resumable(self, checkpoint: Checkpoint, *, final: bool, max_to_keep: int | None) -> None:
        """Save `checkpoint`, update last_checkpoint, and keep only the newest `max_to_keep` periodic checkpoints."""
        # Detectron2 names a checkpoint by the zero-based index of its last iteration.
        name = self.final_checkpoint.name if final else f"model_{checkpoint.iteration - 1:07d}.pth"
        checkpoint.save(self.path / name)
        self._write_file("last_checkpoint", name.encode())
        if max_to_keep:
            # A higher number remains from before a fallback to an older checkpoint, and does not count as newer.
            files = [file for file in self._list_checkpoints() if re.fullmatch(r"model_\d{7}\.pth", file.name)]
            for file in [file for file in files if file.name <= name][:-max_to_keep]:
                file.unlink()

    def read_metrics(self) -> list[dict[str, float]]:
        """Return the last complete line of each iteration, sorted: a hook may write a scalar after its iteration."""
        lines = {}
        for text in self.metrics_file.read_bytes().splitlines(keepends=True) if self.metrics_file.is_file() else []:
            with suppress(ValueError):
                if text.endswith(b"\n"):
                    line = json.loads(text)
                    lines[line["iteration"]] = line
        return [lines[iteration] for iteration in sorted(lines)]

    def truncate_metrics(self, iteration: int) -> list[float]:
        """Delete incomplete lines and those from `iteration` on, and return the iterations that remain."""
        lines = [line for line in self.read_metrics() if line["iteration"] < iteration]
        self._write_file(self.metrics_file.name, "".join(f"{json.dumps(line)}\n" for line in lines).encode())
        return [line["iteration"] for line in lines]

    def _list_checkpoints(self) -> list[Path]:
        return sorted(self.path.glob("model_*.pth"))

    def _read_text(self, name: str) -> str | None:
        file = self.path / name
        return os.fsdecode(file.read_bytes()).strip() if file.is_file() else None

    def _write_file(self, name: str, content: bytes | None) -> None:
        """Replace the file atomically, or delete it if `content` is None."""
        if content is None:
            (self.path / name).unlink(missing_ok=True)
        else:
            with atomic_write(self.path / name) as stream:
                stream.write(content)
