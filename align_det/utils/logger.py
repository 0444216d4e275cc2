"""Console and file logging, and progress reporting."""

import logging
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from logging.handlers import MemoryHandler
from pathlib import Path

from detectron2.engine import HookBase
from detectron2.utils import comm
from detectron2.utils.events import EventStorage
from tqdm import tqdm

from align_det.utils.text import discard_stdout, escape_control_chars

logger = logging.getLogger(__name__)

_FILE_ONLY = "file_only"
_MINOR_METRIC_PATTERN = re.compile(r"^data_time$|/threshold-|^validation/loss_|loss_.*_(\d+|enc|dn|one2many)$")


class BufferedFileHandler(MemoryHandler):
    """Buffers records until `set_file`, which a run calls once its checks allow writing to the output directory."""

    def __init__(self) -> None:
        super().__init__(capacity=1)

    def set_file(self, file: Path) -> None:
        handler = logging.FileHandler(file, encoding="utf-8", errors="backslashreplace")
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        self.setTarget(handler)
        self.flush()


class _TqdmLoggingHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, _FILE_ONLY, False):
            return
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        try:
            tqdm.write(prefix + escape_control_chars(record.getMessage()), sys.stdout)
            sys.stdout.flush()
        except BrokenPipeError:
            discard_stdout()  # the command continues, since its results are files


@contextmanager
def configure_logging() -> Iterator[BufferedFileHandler]:
    """Send the package's log to the console and to the yielded handler, on rank 0 only."""
    package, file_handler = logging.getLogger("align_det"), BufferedFileHandler()
    previous = package.handlers, package.level, package.propagate
    package.handlers = [_TqdmLoggingHandler(), file_handler] if comm.is_main_process() else [logging.NullHandler()]
    package.setLevel(logging.INFO)
    package.propagate = False
    try:
        yield file_handler
    finally:
        package.handlers, level, package.propagate = previous
        package.setLevel(level)
        if file_handler.target:
            file_handler.target.close()


def create_progress_bar(description: str, **options: object) -> tqdm:
    disable = not (comm.is_main_process() and sys.stdout.isatty())
    return tqdm(desc=description, disable=disable, file=sys.stdout, leave=False, dynamic_ncols=True, **options)


def is_minor_metric(name: str) -> bool:
    """Return whether the metric is written to metrics.json but omitted from the log."""
    return bool(_MINOR_METRIC_PATTERN.search(name))


def get_current_metrics(storage: EventStorage) -> dict[str, float]:
    """Return this iteration's unsmoothed scalars. Detectron2's modules put smoothed ones in every iteration."""
    smoothed, latest = storage.smoothing_hints(), storage.latest()
    return {x: value for x, (value, iteration) in latest.items() if iteration == storage.iter and not smoothed[x]}


class ProgressHook(HookBase):
    """Shows a progress bar, and logs each set of metrics. The console gets those lines only if it has no bar."""

    def before_train(self) -> None:
        self.start_time = time.perf_counter()
        total, initial = self.trainer.max_iter, self.trainer.start_iter
        self.bar = create_progress_bar("Training", total=total, initial=initial, smoothing=0)

    def after_step(self) -> None:
        self.bar.update()
        trainer = self.trainer
        metrics = get_current_metrics(trainer.storage)
        if "total_loss" not in metrics:
            return
        num_done = trainer.iter + 1
        eta = (time.perf_counter() - self.start_time) / (num_done - trainer.start_iter) * (trainer.max_iter - num_done)
        logged = {name.rpartition("/")[2]: value for name, value in metrics.items() if not is_minor_metric(name)}
        values = "  ".join(f"{name} {value:.3g}" for name, value in logged.items())
        line = f"iter {num_done}/{trainer.max_iter}  eta {timedelta(seconds=round(eta))}  {values}"
        logger.info(line, extra={_FILE_ONLY: not self.bar.disable})
        self.bar.set_postfix_str(f"loss {metrics['total_loss']:.3f}")

    def after_train(self) -> None:
        self.bar.close()
