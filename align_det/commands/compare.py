"""`align-det compare`: train several configs on one dataset for the same epochs, and tabulate the results."""

import json
import logging
import math
import re
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from omegaconf import DictConfig

from align_det.checkpoint import RunDirectory
from align_det.checkpoint.format import diff_configs
from align_det.commands.train import Config, normalize_config
from align_det.config import build_from_config, load_config
from align_det.config.auto_values import restore_derivable_markers
from align_det.config.compose import has_teacher
from align_det.config.loading import list_shipped_configs, read_stored_config, serialize_config
from align_det.config.migration import migrate_config_file
from align_det.config.resolve import TRAINING_RULES, resolve_config
from align_det.data import Split
from align_det.engine.launch import LaunchConfig
from align_det.engine.precision import resolve_device
from align_det.errors import UserError
from align_det.inference import Detector
from align_det.inference.model_loading import TrainedModel, count_parameters
from align_det.reports.comparison import ComparisonRow, write_comparison
from align_det.training.build import create_output_directory, select_precision
from align_det.training.datasets import DataInputs
from align_det.training.job import Job, Paths, TrainOptions
from align_det.training.user_hooks import extract_hook_entries
from align_det.utils.env import isolate_global_state
from align_det.utils.file_io import atomic_write
from align_det.utils.logger import configure_logging
from align_det.utils.text import quote_override

logger = logging.getLogger(__name__)

_NUM_TIMED_IMAGES = 20
_MUTABLE_KEYS = (
    *("train.output_dir", "train.device", "train.micro_batch_size", "train.compile", "train.replay"),
    *("dataloader.train.num_workers", "train.writers"),
)


@dataclass(frozen=True)
class Entry:
    """One compared config: a file or a shipped name, optionally followed by space-separated overrides."""

    name: str
    job: Job

    @classmethod
    def parse(
        cls, name: str, config: str | DictConfig, shared: Sequence[str], teacher_overrides: Sequence[str]
    ) -> "Entry":
        entry_overrides: list[str] = []
        if isinstance(config, str) and not Path(config).is_file():
            config, *entry_overrides = re.split(r"\s+(?=[\w.\[\]]+=)", config.strip())
        job = Job(config, [*shared, *entry_overrides], resume=True)
        if has_teacher(job.load_settings().cfg.model):  # configs without a teacher remain supervised baselines
            job = replace(job, overrides=[*teacher_overrides, *job.overrides])
        return cls(name, job)

    def with_epochs(self, epochs: float) -> "Entry":
        """Return the entry with `train.epochs` set, unless an override sets it or `train.max_iter`."""
        has_length = any(re.match(r"train\.(epochs|max_iter)=", override) for override in self.job.overrides)
        return self if has_length else replace(self, job=self.job.with_overrides(f"train.epochs={epochs}"))

    def get_run_directory(self, output: Path, seed: int) -> RunDirectory:
        stem = Path(self.job.config).stem if isinstance(self.job.config, str) else "config"
        if self.name in list_shipped_configs():
            return RunDirectory(output / self.name.replace("/", "_") / f"seed_{seed}")
        return RunDirectory(output / f"{stem}-{sha256(ascii(self.name).encode()).hexdigest()[:6]}" / f"seed_{seed}")


@dataclass(frozen=True)
class Comparison:
    output: Path
    metrics: dict[str, dict[int, dict[str, float]]]  # of the final weights, by config and seed
    failures: dict[Path, str]  # the error message of each failed run, by run directory


@isolate_global_state()
def compare(
    configs: Sequence[Config] | Mapping[str, Config],
    *,
    data: Paths,
    output: str | PathLike = "output/comparison",
    seeds: int = 1,
    overrides: Sequence[str] = (),
    num_gpus: int = 1,
    **shorthands: Any,
) -> Comparison:
    """Train each config under the same budget, and write one table. Call it again to resume.

    Args:
        configs: a name may be followed by space-separated overrides. A mapping's keys name the table's rows.
        shorthands: the keywords of `train` that set config values. They and `overrides` apply to all configs.
    """
    options = TrainOptions(data, **shorthands)
    shared = replace(options, unlabeled=None).to_overrides(overrides)
    teacher_overrides = TrainOptions(unlabeled=options.unlabeled).to_overrides([])
    entries = [Entry.parse(name, config, shared, teacher_overrides) for name, config in _name_configs(configs).items()]
    output, launch_config = Path(output).expanduser(), LaunchConfig(num_gpus)
    if seeds < 1:
        raise UserError(f"--seeds is {seeds}. It must be at least 1.")
    dataloader = entries[0].job.load_settings().cfg.dataloader
    train, val = build_from_config(dataloader.train.dataset), build_from_config(dataloader.test.dataset)
    epochs = _resolve_epochs(entries[0], output)
    entries = [entry.with_epochs(epochs) for entry in entries]
    fingerprints = train.compute_fingerprint(), val.compute_fingerprint()
    for entry in entries:
        _record_request(entry, fingerprints, output)

    failures = {}
    for seed in range(seeds):  # seed-major order, so that an interrupted comparison stays balanced
        for entry in entries:
            run = entry.get_run_directory(output, seed)
            failure = None if _is_finished(run) else _train_entry(entry, seed, run, launch_config)
            if failure:
                failures[run.path] = failure

    rows = [_build_row(entry, seeds, output, val) for entry in entries]
    if not any(row.runs for row in rows):
        raise UserError("No run finished, so there is nothing to compare.")
    with configure_logging():
        caption = f"Trained on {train.origin}, and evaluated on {len(val.records)} images of {val.origin}."
        write_comparison(output, rows, caption)
    return Comparison(output, {row.name: row.runs for row in rows}, failures)


def _resolve_epochs(entry: Entry, output: Path) -> float:
    """Return the number of epochs that `train` would run `entry` for. A started run keeps its own, on any device."""
    settings, run = entry.job.load_settings(), entry.get_run_directory(output, seed=0)
    inputs = DataInputs(settings.cfg, resolve_device(settings.cfg.train.device), overridden=settings.overridden)
    if run.has_run_config() and run.has_results():
        inputs.resumed_config = read_stored_config(run.config_file)
    resolve_config(settings.cfg, inputs, TRAINING_RULES)
    # Rounded down, since `train.max_iter` is rounded up from it.
    return math.floor(1e6 * settings.cfg.train.max_iter / inputs.loader.iters_per_epoch) / 1e6


def _record_request(entry: Entry, fingerprints: tuple[str, str], output: Path) -> None:
    """Write request.json. Raise UserError if existing runs used other settings or labels."""
    cfg, directory = entry.job.load_settings().cfg, entry.get_run_directory(output, 0).path.parent
    for name in ("hooks", "writers"):
        extract_hook_entries(cfg.train, name)
    request = directory / "request.json"
    if request.is_file() and any(RunDirectory(run).has_results() for run in directory.glob("seed_*")):
        stored = json.loads(request.read_text())
        stored_cfg = DictConfig(migrate_config_file(stored["config"], str(request)))
        restore_derivable_markers(stored_cfg)
        if stored_cfg.dataloader.white_level == "legacy":  # the request predates this setting
            stored_cfg.dataloader.white_level = cfg.dataloader.get("white_level")
        changes = [diff.description for diff in diff_configs(stored_cfg, cfg) if not diff.has_prefix(_MUTABLE_KEYS)]
        if tuple(stored["labels"]) != fingerprints:
            changes.append("the dataset's labels have changed")
        if changes:
            raise UserError(f"{directory}: holds runs of another comparison: {changes[0]}. Choose another --output.")
    create_output_directory(directory, "--output")
    with atomic_write(request) as stream:
        stream.write(json.dumps({"config": serialize_config(cfg), "labels": fingerprints}).encode())


def _is_finished(run: RunDirectory) -> bool:
    """Return whether the run has written its last iteration's metrics and the report that follows them."""
    lines = run.read_metrics()
    if not (lines and run.final_checkpoint.is_file() and run.report_file.is_file()):
        return False
    reached_max_iter = lines[-1]["iteration"] + 1 == load_config(str(run.config_file)).train.max_iter
    return reached_max_iter or run.read_stop_reason() is not None


def _train_entry(entry: Entry, seed: int, run: RunDirectory, launch_config: LaunchConfig) -> str | None:
    """Train one seed. Return the error message on a UserError, and otherwise None."""
    with configure_logging():
        logger.info("== %s, seed %d ==", entry.name, seed)
    job = entry.job.with_overrides(f"train.seed={seed}", f"train.output_dir={quote_override(str(run.path))}")
    try:
        job.run(launch_config)
    except UserError as error:
        with configure_logging():
            logger.warning("%s failed; continuing with the other runs: %s", run.path, error)
        return str(error)
    return None


def _build_row(entry: Entry, seeds: int, output: Path, val: Split) -> ComparisonRow:
    directories = {seed: entry.get_run_directory(output, seed) for seed in range(seeds)}
    runs = {seed: run for seed, run in directories.items() if _is_finished(run)}
    results = {}
    for seed, run in runs.items():
        lines = [line for line in run.read_metrics() if "time" in line]
        num_iterations = np.diff([line["iteration"] for line in lines], prepend=-1)
        minutes = float(num_iterations @ [line["time"] for line in lines]) / 60
        results[seed] = lines[-1] | {"minutes": minutes} | _measure_cost(entry.job, run, val)
    reports = {seed: run.report_file.relative_to(output).as_posix() for seed, run in runs.items()}
    return ComparisonRow(entry.name, results, reports)


def _measure_cost(job: Job, run: RunDirectory, val: Split) -> dict[str, float]:
    """Measure the parameter count and the median `Detector` latency from file to boxes. Nothing is cached."""
    cfg, size = job.load_settings().cfg, load_config(str(run.config_file)).dataloader.image_size
    precision = select_precision(cfg, resolve_device(cfg.train.device))
    detector = Detector(TrainedModel.load(run.final_checkpoint, cfg, image_size=size), precision)
    seconds = []
    for record in [val.records[0], *val.records[:_NUM_TIMED_IMAGES]]:
        start = time.perf_counter()
        detector(record["file_name"])
        seconds.append(time.perf_counter() - start)
    return {"milliseconds": 1e3 * statistics.median(seconds[1:]), "parameters": count_parameters(detector.model) / 1e6}


def _name_configs(configs: Any) -> dict[str, Any]:
    if isinstance(configs, str | PathLike | DictConfig) or not configs:
        raise UserError("Give the configs to compare as a list, or as a dictionary from their names.")
    if isinstance(configs, Mapping):
        return {str(name): normalize_config(config) for name, config in configs.items()}
    numbered = enumerate(map(normalize_config, configs), start=1)
    return {config if isinstance(config, str) else f"config_{index}": config for index, config in numbered}
