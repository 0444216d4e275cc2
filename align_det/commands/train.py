"""`align-det train`: train the model of a config, or evaluate it with `--eval-only`."""

import json
from collections.abc import Sequence
from os import PathLike, fspath
from typing import Any

from detectron2.engine import HookBase
from detectron2.utils.events import EventWriter
from omegaconf import DictConfig

from align_det.commands.run import Run
from align_det.engine.launch import LaunchConfig
from align_det.errors import UserError
from align_det.training.job import Job, Paths, TrainOptions

Config = str | PathLike | DictConfig  # a shipped config's name, a file, or a result of `get_config`


def train(
    config: Config | None = None,
    *,
    data: Paths | None = None,
    output_dir: str | PathLike | None = None,
    epochs: float | None = None,
    minutes: float | None = None,
    batch_size: int | None = None,
    image_size: int | None = None,
    precision: str | None = None,
    device: str | None = None,
    unlabeled: Paths | None = None,
    teacher: str | PathLike | None = None,
    background: Paths | None = None,
    overrides: Sequence[str] = (),
    hooks: Sequence[HookBase] = (),
    writers: Sequence[EventWriter] = (),
    resume: bool = False,
    num_gpus: int = 1,
    num_machines: int = 1,
    machine_rank: int = 0,
    dist_url: str = "auto",
) -> Run:
    """Train a detector.

    Args:
        config: defaults to finetune/best. A config object is not modified.
        data: one dataset, or several to merge.
        epochs, minutes: the training budget. Give at most one.
        teacher: a trained run, which generates pseudo-labels for this one.
        overrides: such as "optimizer.lr=5e-4". They are applied after the other keywords.
        hooks, writers: added to `train.hooks` and `train.writers`.
    """
    if config is None and data is None:
        raise UserError("Give your dataset as data=PATH, or a paper's recipe as config=NAME.")
    shorthands = TrainOptions(
        data, background, unlabeled, epochs, batch_size, image_size, precision, device, output_dir, minutes, teacher
    )
    job = Job(normalize_config(config), shorthands.to_overrides(overrides), resume, hooks=hooks, writers=writers)
    return Run.from_directory(job.run(LaunchConfig(num_gpus, num_machines, machine_rank, dist_url)))


def evaluate_config(
    config: Config | None,
    *,
    overrides: Sequence[str] = (),
    num_gpus: int = 1,
    num_machines: int = 1,
    machine_rank: int = 0,
    dist_url: str = "auto",
    **shorthands: Any,
) -> dict[str, float]:
    """Evaluate `train.init_checkpoint`, or the run in `output_dir`, with the config's evaluator (`--eval-only`).

    It takes `resume` and the keywords of `train` that set config values. Only machine rank 0 gets the metrics.
    """
    resume = shorthands.pop("resume", False)  # selects the stored config of a run that used the default recipe
    job = Job(normalize_config(config), TrainOptions(**shorthands).to_overrides(overrides), resume, eval_only=True)
    file = job.run(LaunchConfig(num_gpus, num_machines, machine_rank, dist_url)) / "evaluation" / "metrics.json"
    return json.loads(file.read_text()) if file.is_file() else {}


def normalize_config(config: Config | None) -> str | DictConfig | None:
    """Validate the type of `config`, and convert a path to the string that `Job` expects."""
    if isinstance(config, str | PathLike):
        return fspath(config)
    if config is None or isinstance(config, DictConfig):
        return config
    raise UserError(f"A config is a name, a file or a result of get_config, not a {type(config).__name__}.")
