"""Loading and checking of a run's splits, and exclusion of a model's training images from its evaluation."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from omegaconf import DictConfig, OmegaConf

from align_det.checkpoint import RunDirectory
from align_det.config import build_from_config
from align_det.config.resolve import RuleInputs
from align_det.data import Split, TrainLoader, load_split
from align_det.data.checks.dataset import DatasetValidationResult, find_train_leakage, find_unused_files
from align_det.data.checks.problems import Problem, raise_if_fatal, summarize_repairs
from align_det.data.datasets.discovery import DatasetSource, Source, are_same_sources, normalize_sources
from align_det.data.datasets.holdout import serialize_holdout
from align_det.data.datasets.split import infer_roles, normalize_class_name
from align_det.data.image_io import ImageReader, validate_white_level
from align_det.errors import UserError
from align_det.inference import Detector
from align_det.training.build import get_num_workers
from align_det.utils.text import format_truncated_list

logger = logging.getLogger(__name__)

_MAX_LOGGED_PROBLEMS = 5


class DataInputs(RuleInputs):
    """A run's splits and loader. Each is built on first access, from `cfg` as resolved up to that point.

    Args:
        cfg: the config that is being resolved.
        device: the training device.
        held_out: the holdout list of a resumed run whose dataset has no validation split.
        inputs: further attributes of `RuleInputs`.
    """

    def __init__(
        self, cfg: DictConfig, device: torch.device, held_out: Sequence[str] | None = None, **inputs: Any
    ) -> None:
        super().__init__(device_type=device.type, **inputs)
        self.cfg, self.device, self.held_out = cfg, device, held_out

    @cached_property
    def splits(self) -> tuple[Split, Split]:
        return load_splits(self.cfg.dataloader, self.held_out)

    @cached_property
    def train_split(self) -> Split:  # type: ignore[override]
        return self.splits[0]

    @cached_property
    def val_split(self) -> Split:  # type: ignore[override]
        return self.splits[1]

    @cached_property
    def unlabeled_split(self) -> Split | None:
        node = self.cfg.dataloader.train
        has_unlabeled = OmegaConf.select(node, "unlabeled.validation") is not None
        return build_from_config(node.unlabeled, validation=self.val_split) if has_unlabeled else None

    @cached_property
    def loader(self) -> TrainLoader:  # type: ignore[override]
        node = self.cfg.dataloader.train
        unlabeled = {} if self.unlabeled_split is None else {"unlabeled": self.unlabeled_split}
        num_workers = get_num_workers(node, self.device)
        loader = build_from_config(node, dataset=self.train_split, num_workers=num_workers, **unlabeled)
        if not isinstance(loader, TrainLoader):
            raise UserError(
                f"dataloader.train builds a {type(loader).__name__}, which cannot start at a given iteration. "
                "Use align_det.data.TrainLoader or a subclass."
            )
        return loader


def load_splits(dataloader: DictConfig, held_out: Sequence[str] | None = None) -> tuple[Split, Split]:
    """Load, check and log the training and validation splits, with the same classes. An error covers both."""
    nodes = {"train": dataloader.train.dataset, "val": dataloader.test.dataset}
    options = {} if held_out is None else {"held_out": held_out}
    result = DatasetValidationResult.from_reader(
        lambda role: build_from_config(nodes[role], **options), as_published=dataloader.source is None
    )
    raise_if_fatal(result.problems)

    train, val = result.get_training_splits()
    white_level = validate_white_level(dataloader.get("white_level", "auto"))
    if white_level != "auto":
        train, val = (split.with_image_reader(ImageReader(white_level)) for split in (train, val))
    if train.origin == val.origin:
        logger.warning("The validation split is the training split, so its metrics do not measure generalization.")
    log_split("Training", train)
    log_split("Validation", val)
    logged = {*train.problems, *val.problems}
    problems = [problem for problem in result.problems if problem not in logged]
    problems += _check_unused_data(dataloader.source, result.splits["train"], result.splits["val"])
    for source_split in train.source_splits.values():
        if missing := train.find_extra_classes(source_split.classes):
            names = format_truncated_list(missing)
            logger.info("%s has no class %s, so its images count as negatives for it.", source_split.origin, names)
    if problems:
        logger.info("Other problems (`align-det check` lists them in full):")
        log_problems(problems, origins=(train.origin, val.origin))
    logger.info("Classes: %s.", format_truncated_list(train.classes, 12))
    return train, val


def _check_unused_data(source: Source, train: Split, val: Split) -> list[Problem]:
    """Log the splits that the run does not read, and return a problem for the files that no split uses."""
    problems = []
    for name_or_path in normalize_sources(source):
        used = [split.source_splits.get(name_or_path, split) for split in (train, val)]
        if used[0].name:
            dataset = DatasetSource.find(name_or_path)
            problems += find_unused_files(dataset, used)
            if unused := [name for name in dataset.readers if name not in (used[0].name, used[1].name)]:
                logger.info("Unused splits in %s: %s.", dataset.origin, format_truncated_list(unused))
    return problems


def log_split(purpose: str, split: Split) -> None:
    logger.info("%s: %d images with %d boxes, from %s.", purpose, len(split.records), split.num_boxes, split.origin)
    for source_split in split.source_splits.values():
        logger.info("  %d are from %s.", len(source_split.records), source_split.origin)
    if split.is_held_out:
        logger.info("The dataset has no validation split, so these images are held out, selected by file name.")
    num_background = sum(not record["annotations"] for record in split.records)
    if split.num_boxes and num_background:
        logger.info("  Images with no objects, used as background: %d.", num_background)
    log_problems(split.problems)


def log_problems(problems: Sequence[Problem], origins: Collection[str] = ()) -> None:
    """Log a count for each repair, and in full the problems of the splits in `origins`, such as an empty class."""
    for line in summarize_repairs(problems):
        logger.info("  %s", line)
    for problem in [problem for problem in problems if problem.file in origins][:_MAX_LOGGED_PROBLEMS]:
        logger.warning("%s", problem)


@dataclass(frozen=True)
class TrainingData:
    """A checkpoint's training data, from primitive config values. No node is built, since it could name any code."""

    source: Source = None  # None for COCO 2017, which is used as published, and for another project's weights
    train_name: str = "train"
    val_name: str = "val"
    background: tuple[str, ...] = ()
    held_out: list[str] | None = None

    @classmethod
    def from_config(cls, config: dict[str, Any] | None, checkpoint: str) -> Self:
        cfg = DictConfig(config or {})

        def get_value(key: str) -> Any:
            return OmegaConf.select(cfg, f"dataloader.{key}")

        if not get_value("source"):
            return cls()
        origin, background = Path(checkpoint).expanduser(), get_value("background") or ()
        return cls(
            normalize_sources(get_value("source")),
            get_value("train.dataset.name") or "train",
            get_value("test.dataset.name") or "val",
            (background,) if isinstance(background, str) else tuple(background),
            RunDirectory(origin if origin.is_dir() else origin.parent).read_holdout(),
        )

    def has_source(self, source: Source) -> bool:
        return self.source is not None and are_same_sources(source, self.source)

    def read_split(self, source: Source, name: str, *, masks: bool = False, background: Sequence[str] = ()) -> Split:
        """Load a split. If `source` is the training dataset, apply the run's holdout and background directories."""
        if self.has_source(source):
            return load_split(source, name, masks, background=[*self.background, *background], held_out=self.held_out)
        return load_split(source, name, masks, background=background)

    def exclude_training_images(self, split: Split, source: Source, name: str) -> Split:
        """Return `split`, which was loaded as `name` from `source`, without duplicates of training images."""
        if self.source is None or not split.num_boxes:
            return split
        if self.has_source(source) and name == self.val_name != self.train_name:  # already excluded from training
            if serialize_holdout(split) and self.held_out is None:
                logger.warning(
                    "The run's held_out.txt is missing, so the metrics are valid only if no image was added."
                )
            return split
        try:
            train, val = (self.read_split(self.source, split_name) for split_name in (self.train_name, self.val_name))
        except UserError as error:
            reason = str(error).partition("\n")[0]
            logger.warning("The training data cannot be read, so the evaluation may include its images: %s", reason)
            return split

        duplicates = find_train_leakage(split, train, val)
        summary = f"{split.origin}: the model was trained on {len(duplicates)} of its {len(split.records)} images"
        is_all_leaked = len(duplicates) == len(split.records)
        if is_all_leaked and infer_roles(name) in ({"val"}, {"test"}):
            raise UserError(
                f"{summary}, so none can be evaluated. Use other images, or pass --split {self.train_name}."
            )
        if is_all_leaked or (duplicates and "train" in name.lower()):  # the caller requested training metrics
            logger.warning("%s, so the metrics do not measure generalization.", summary)
            return split
        repair = "Images that the model was trained on, excluded from the metrics"
        problems = [
            Problem(file, f"is also in {train.origin}, as {original}.", repair) for file, original in duplicates.items()
        ]
        records = [record for record in split.records if record["file_name"] not in duplicates]
        return replace(split, records=records).with_problems(problems)


def remap_split_to_model(split: Split, detector: Detector) -> Split:
    """Return `split` with the class IDs and the white level of `detector`."""
    classes, split = detector.classes, split.with_image_reader(detector.image_reader)
    are_classes_known = set(map(normalize_class_name, split.classes)) <= set(classes)
    if detector.trained.has_class_names or are_classes_known:
        return split.with_classes(classes)
    if len(split.classes) != len(classes):
        raise UserError(
            f"{split.origin}: has {len(split.classes)} classes, but the model has {len(classes)} and does not name "
            "them. Use the data that it was trained for."
        )
    return split  # the model's unnamed classes are assumed to be the split's, in order
