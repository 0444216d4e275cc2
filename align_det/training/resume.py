"""Selection and validation of the checkpoint to resume from. A run never overwrites another, or a user's files."""

import logging
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from detectron2.utils import comm
from omegaconf import DictConfig

from align_det.checkpoint import Checkpoint, RunDirectory, read_checkpoint
from align_det.checkpoint.format import POSTPROCESSING_PREFIXES, diff_configs
from align_det.checkpoint.safe_load import CorruptFileError
from align_det.data import Split
from align_det.errors import UserError, get_first_line
from align_det.utils.text import format_truncated_list

logger = logging.getLogger(__name__)

# The saved weights, optimizer state and data position depend on these keys. Any other change takes effect on resume.
_IMMUTABLE_KEYS = (
    *("model.", "optimizer._target_", "optimizer.amsgrad", "train.ema.enabled", "train.init_checkpoint"),
    *("dataloader.train.total_batch_size", "dataloader.train.unlabeled_batch_size"),
)
_UNLOGGED_KEYS = ("train.recipe.", "train.output_dir", "optimizer.params.base_lr", "dataloader.evaluator.dataset.")
_DATA_DESCRIPTIONS = {
    "train": "the training images or their labels",
    "val": "the validation images or their labels",
    "unlabeled": "the unlabeled images",
}


def find_resume_checkpoint(run: RunDirectory, *, resume: bool) -> Checkpoint | None:
    """Return the newest intact checkpoint, or None to start from iteration 0."""
    if file := run.find_conflicting_file():
        raise UserError(f"{file}: a run in this directory would overwrite that file. Choose another --output.")
    if not resume:
        if run.has_results():
            raise UserError(
                f"{run.path}: already contains a run. Pass --resume to continue it, or choose another --output."
            )
        return None

    checkpoints, errors = [], []
    for file in run.list_resumable_checkpoints():
        try:
            checkpoints.append(read_checkpoint(file))
        except CorruptFileError as error:
            errors.append(error)
        else:
            if file == run.last_checkpoint:
                break
    checkpoints = [checkpoint for checkpoint in checkpoints if checkpoint.training]
    if not checkpoints and (errors or run.has_checkpoints()):
        cause = errors[0] if errors else f"{run.path}: contains no checkpoint with optimizer state."
        raise UserError(f"{cause} No other checkpoint can be resumed: start a new run in another --output.")
    newest = max(checkpoints, key=lambda checkpoint: checkpoint.iteration, default=None)
    for failure in errors:
        logger.warning("%s is corrupt, so the run falls back to %s.", failure.file, newest and newest.origin)
    return newest


@contextmanager
def propagate_errors_to_ranks() -> Iterator[None]:
    """Raise on every rank if the block raises on any. Every rank must enter it, and it must run no collective."""
    try:
        yield
    except Exception as error:
        comm.all_gather(get_first_line(error))
        raise
    for rank, message in enumerate(comm.all_gather(None)):
        if message is not None:
            raise UserError(f"Rank {rank} cannot start: {message}")


def check_resume_state_matches(run: RunDirectory, resumed: Checkpoint | None) -> None:
    """Raise on every rank unless all resume from the same state. Otherwise their collectives would not match."""
    if comm.get_world_size() == 1:
        return
    state = {"iteration": resumed.iteration if resumed else 0}
    if resumed:
        checksum = 0
        for tensor in resumed.model.values():
            checksum = zlib.crc32(tensor.flatten().contiguous().view(torch.uint8).numpy().data, checksum)
        state["weight checksum"] = checksum
        state["held_out.txt checksum"] = zlib.crc32(ascii(run.read_holdout()).encode())
        state["model_best.pth present"] = run.best_checkpoint.is_file()
    main_state, *other_states = comm.all_gather(state)
    for rank, other_state in enumerate(other_states, start=1):
        for name, value in main_state.items():
            if other_state[name] != value:
                raise UserError(
                    f"{run.path}: the ranks would resume from different states ({name}: {value} on rank 0, "
                    f"{other_state[name]} on rank {rank}). Put train.output_dir on a shared file system, or copy it "
                    "from machine 0 to every other machine."
                )


def check_resumable(checkpoint: Checkpoint, cfg: DictConfig, classes: list[str], data_ids: dict[str, str]) -> None:
    """Raise if the config or the classes are incompatible with `checkpoint`, and log every other change."""
    changes = diff_configs(DictConfig(checkpoint.config), cfg)
    immutable = [x for x in changes if x.has_prefix(_IMMUTABLE_KEYS) and not x.has_prefix(POSTPROCESSING_PREFIXES)]
    conflicts = [change.description for change in immutable]
    if checkpoint.classes != classes:
        old_names, new_names = format_truncated_list(checkpoint.classes or []), format_truncated_list(classes)
        conflicts.insert(0, f"the classes were {old_names} and are now {new_names}")
    if checkpoint.iteration > cfg.train.max_iter:
        conflicts.append(f"it is at iteration {checkpoint.iteration} and train.max_iter is now {cfg.train.max_iter}")
    if conflicts:
        raise UserError(
            f"{checkpoint.origin}: cannot be resumed, because {'; '.join(conflicts[:3])}. Restore that, or start a new "
            f"run from these weights with train.init_checkpoint={checkpoint.origin} and another --output."
        )
    for change in changes:
        if not change.has_prefix(_UNLOGGED_KEYS):
            logger.info("Changed since the checkpoint: %s.", change.description)
    for name, stored_id in (checkpoint.training or {}).get("data_ids", {}).items():
        if data_ids.get(name) != stored_id:
            logger.info("Changed since the checkpoint: %s.", _DATA_DESCRIPTIONS[name])


def compute_data_ids(train: Split, val: Split, unlabeled: Split | None) -> dict[str, str]:
    """Return the fingerprint of each split. Checkpoints store the keys."""
    splits = {"train": train, "val": val, "unlabeled": unlabeled}
    return {name: split.compute_fingerprint() for name, split in splits.items() if split is not None}


def log_already_finished(run: RunDirectory, cfg: DictConfig) -> None:
    epochs, max_iter = cfg.train.epochs, cfg.train.max_iter
    override = f"train.max_iter={2 * max_iter}" if epochs is None else f"--epochs {2 * epochs:g}"
    logger.info("%s has finished its %d iterations. To train longer, resume with %s.", run.path, max_iter, override)
