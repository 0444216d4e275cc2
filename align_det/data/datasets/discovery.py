"""Dataset loading: resolves sources to splits, merges several datasets, and loads unlabeled images."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from detectron2.data import DatasetCatalog

from align_det.data.checks.annotations import find_repeated_entries, validate_split
from align_det.data.checks.duplicates import find_duplicates
from align_det.data.checks.problems import Problem, raise_if_fatal
from align_det.data.dataset_mapper import filter_by_masks, remove_masks
from align_det.data.datasets.holdout import apply_holdout, parse_holdout
from align_det.data.datasets.split import (
    ROLE_WORDS,
    Record,
    Split,
    SplitReaders,
    infer_roles,
    make_record,
    merge_class_names,
)
from align_det.data.formats import coco, detection
from align_det.data.formats.common import describe_unsupported_source
from align_det.data.formats.paths import list_subdirectories
from align_det.data.image_io import ImageReader, find_images, verify_image
from align_det.errors import UserError
from align_det.utils.file_io import exists
from align_det.utils.memory import disable_gc
from align_det.utils.text import format_truncated_list

logger = logging.getLogger(__name__)

Source = str | Sequence[str] | None  # one or several datasets; None is COCO 2017
_SPLIT_NAME_KEYS = "dataloader.train.dataset.name=NAME and dataloader.test.dataset.name=NAME"


def load_split(
    source: Source,
    name: str,
    masks: bool = False,
    labeled_percent: float = 100,
    fold: int = 1,
    background: Sequence[str] = (),
    held_out: Sequence[str] | None = None,
) -> Split:
    """Read and validate one split. Raise a DataError that lists every problem without an unambiguous repair.

    Args:
        source: a dataset directory, an annotation file, or a name in Detectron2's DatasetCatalog. None is COCO 2017.
            For several sources, their splits are merged by class name.
        name: "train", "val", "test", or the dataset's own name for a split, such as "val2017".
        masks: whether to keep the instance masks.
        labeled_percent, fold: percentage of the images that keep their labels, and the seed that samples them.
        background: directories whose images have no labels because they contain no objects.
        held_out: the lines of a run's held_out.txt. The listed files become the "val" split.
    """
    splits = _read_sources(source, name, [background] if isinstance(background, str) else background, held_out)
    raise_if_fatal(problem for split in splits.values() for problem in split.problems)
    splits = {key: filter_by_masks(split) if masks else remove_masks(split) for key, split in splits.items()}
    split = merge_splits(splits) if len(splits) > 1 else splits.popitem()[1]
    raise_if_fatal(split.problems)
    split = split.withhold_labels(labeled_percent, fold)
    # Sorting makes training independent of the annotation format.
    split = replace(split, records=sorted(split.records, key=lambda record: record["file_name"]))
    return split.with_image_reader(ImageReader.from_files([record["file_name"] for record in split.records]))


def load_unlabeled(source: Source, validation: Split, labeled_source: Source) -> Split:
    """Load unlabeled images for semi-supervised training.

    Args:
        source: directories, which are searched recursively, or annotation files. None returns an empty split.
        validation: duplicates of this split's images are excluded.
        labeled_source: the labeled datasets. Duplicates of their test images are excluded too.
    """
    if not source:
        return Split("", (), [])
    files = dict.fromkeys(file for path in normalize_sources(source) for file in _list_images(path))
    origin = " + ".join(normalize_sources(source))

    eval_splits = [("validation", validation)]
    for dataset in map(DatasetSource.find, normalize_sources(labeled_source)):
        for name, read in dataset.readers.items():
            with suppress(UserError):  # an unreadable test split cannot be evaluated either
                eval_splits += [("test", read())] if "test" in infer_roles(name) else []
    records = [make_record(file, file) for file in files]
    for role, split in eval_splits:
        if leaked := find_duplicates(records, split.records):
            names = format_truncated_list((Path(file).name for file in sorted(leaked)), 3)
            logger.info("%s: excluded %d images that are in the %s split: %s.", origin, len(leaked), role, names)
            records = [record for record in records if record["file_name"] not in leaked]
    if not records:
        raise UserError(f"{origin}: contains only validation or test images. Pass other images to --unlabeled.")
    for record in records:
        (record["width"], record["height"]), _ = verify_image(record["file_name"], (0, 0), decode=False)
    return Split(origin, (), records).with_image_reader(validation.image_reader)


def normalize_sources(source: Source) -> list[str]:
    """Return the sources as a list, without those that resolve to the same path as an earlier one."""
    unique: dict[str, str] = {}
    for path in [source] if isinstance(source, str) else source or []:
        unique.setdefault(_resolve_source(str(path)), str(path))
    return list(unique.values())


def are_same_sources(first: Source, second: Source) -> bool:
    return set(map(_resolve_source, normalize_sources(first))) == set(map(_resolve_source, normalize_sources(second)))


def merge_splits(source_splits: Mapping[str, Split]) -> Split:
    """Concatenate one split per source. Classes are matched by name, and ordered by first occurrence."""
    splits = list(source_splits.values())
    classes, formats = merge_class_names(splits), {split.format for split in splits}
    records = [
        record | {"image_id": f"{index}/{record['image_id']}"}  # image ids are unique only within one dataset
        for index, split in enumerate(splits, start=1)
        for record in split.with_classes(classes).records
    ]
    merged = Split(
        " + ".join(split.origin for split in splits),
        tuple(classes),
        records,
        has_masks=all(split.has_masks for split in splits),
        format=formats.pop() if len(formats) == 1 else "merged",
        problems=[problem for split in splits for problem in split.problems],
        source_splits=source_splits,
    )
    return merged.with_problems(find_repeated_entries(merged))


@dataclass(frozen=True)
class DatasetSource:
    """One dataset's location and format, with a lazy reader per split."""

    origin: str
    format: str
    readers: SplitReaders

    @classmethod
    def find(cls, source: str | None) -> Self:
        if source is None:
            return cls._find_coco_2017()
        path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
        if not exists(path):
            if readers := detection.find_registered_splits(source):
                return cls(source, "detectron2", readers)
            raise UserError(
                f"{path}: no such file or directory, and no such name in Detectron2's DatasetCatalog. "
                "Pass a dataset directory or an annotation file."
            )
        formats = detection.detect_formats(path)
        if not formats:
            raise UserError(describe_unsupported_source(path))
        if len(formats) > 1:
            summary = " and ".join(f"{name} labels ({format_truncated_list(x)})" for name, x in formats.items())
            raise UserError(
                f"{path}: contains {summary}. Select one by passing its training split's file: a .json, data.yaml or "
                ".odgt file, or an image list in ImageSets/Main."
            )
        format_name, readers = formats.popitem()
        val_readers = detection.find_sibling_val_split(path, format_name, readers) if path.is_file() else {}
        return cls(str(path), format_name, readers | val_readers)

    @classmethod
    def _find_coco_2017(cls) -> Self:
        root = Path(os.environ.get("DETECTRON2_DATASETS", "datasets")).expanduser() / "coco"
        readers = coco.find_splits(root)
        if "val2017" not in readers:
            raise UserError(
                f"{root / 'annotations/instances_val2017.json'}: not found. Set DETECTRON2_DATASETS to the directory "
                "that contains coco/, or train on your own data with --data PATH."
            )
        readers_by_role = {role: readers[f"{role}2017"] for role in ROLE_WORDS if f"{role}2017" in readers}
        return cls(str(root), "coco", readers_by_role | readers)

    def read(
        self,
        name: str,
        *,
        decode_all: bool = False,
        background: Sequence[str] = (),
        held_out: Sequence[str] | None = None,
    ) -> Split:
        """Read and validate one split. Unlike `load_split`, return its fatal problems instead of raising them."""
        with disable_gc():
            has_holdout = name in ("train", "val") and (held_out is not None or self.unsplit_name is not None)
            if has_holdout and self.unsplit_name is None and name == "val":
                split = self._concatenate_splits()  # the run started before the dataset had a validation split
            else:
                split = self._read_unchecked((self.unsplit_name or "train") if has_holdout else name)
            problems = find_repeated_entries(split) + self._check_unlabeled_directories(split, name, background)
            split = split.with_problems(problems)
            if has_holdout:
                split = apply_holdout(split, name, held_out)
            if not (split.records or any(problem.is_fatal for problem in split.problems)):
                split = split.with_problems([Problem(split.origin, "has no images.")])
            return validate_split(split, self.iter_records, decode_all=decode_all)

    def iter_records(self) -> Iterator[Record]:
        """Yield the unvalidated records of every readable split."""
        for read in self.readers.values():
            with suppress(UserError):
                yield from read().records

    @property
    def unsplit_name(self) -> str | None:
        """The split from which validation images are held out, or None if the dataset has a validation split."""
        if self.resolve_split_name("val"):
            return None
        trainval = [x for x in self.readers if "trainval" in x.lower() or infer_roles(x) == {"train", "val"}]
        without_role = [name for name in self.readers if not infer_roles(name)]
        name = trainval[0] if len(trainval) == 1 else self.resolve_split_name("train")
        return name or (without_role[0] if len(without_role) == 1 else None)

    def resolve_split_name(self, name: str) -> str | None:
        """Return the key in `readers` for a split name or a role."""
        if name in self.readers:
            return name
        matches = [key for key in self.readers if name == key.lower()]
        matches = matches or [key for key in self.readers if infer_roles(key) == {name}]
        if len(matches) > 1:
            raise UserError(
                f"{self.origin}: {format_truncated_list(map(repr, matches))} could each be the {name} split. "
                f"Select one with {_SPLIT_NAME_KEYS}."
            )
        return matches[0] if matches else None

    def find_directory(self, directory: str) -> Path | None:
        """Resolve `directory` relative to the dataset, or else relative to the working directory."""
        root = Path(self.origin)
        candidates = (root.parent if root.is_file() else root) / directory, Path(directory).expanduser()
        return next((path.resolve() for path in candidates if exists(path)), None)

    def _read_unchecked(self, name: str) -> Split:
        if key := self.resolve_split_name(name):
            return replace(self.readers[key](), name=key, format=self.format)
        if name in DatasetCatalog:
            return replace(detection.read_registered(name), format=self.format)
        if self.format == "voc" and Path(self.origin, name) in list_subdirectories(Path(self.origin)):
            return self.find(f"{self.origin}/{name}")._read_unchecked("all")
        raise UserError(
            f"{self.origin}: has no {name!r} split, only {format_truncated_list(map(repr, self.readers), 8)}. "
            f"Select the splits with {_SPLIT_NAME_KEYS}."
        )

    def _concatenate_splits(self) -> Split:
        splits = [self._read_unchecked(name) for name in self.readers]
        classes = merge_class_names(splits)
        records = {record["file_name"]: record for split in splits for record in split.with_classes(classes).records}
        problems = [problem for split in splits for problem in split.problems]
        return Split(self.origin, tuple(classes), list(records.values()), format=self.format, problems=problems)

    def _check_unlabeled_directories(self, split: Split, name: str, background: Sequence[str]) -> list[Problem]:
        """Make unlabeled directories fatal: their objects would become background, and detections false positives."""
        marked = list(map(self._resolve_background, [background] if isinstance(background, str) else background))
        is_for_prediction = not split.num_boxes and infer_roles(name).isdisjoint({"train", "val"})
        problems = []
        for problem in split.unlabeled_directories:
            directory = Path(problem.file)
            if any(path.is_relative_to(x) for x in marked for path in (directory.resolve(), directory.absolute())):
                problems.append(replace(problem, cause="contains no objects.", repair="Images marked as background"))
            elif is_for_prediction:
                problems.append(replace(problem, repair="Images in an unlabeled split, which cannot be evaluated"))
            else:
                remedy = "Add the labels, move the directory out, or pass it to --background if it contains no objects."
                problems.append(replace(problem, cause=f"{problem.cause} {remedy}"))
        return problems

    def _resolve_background(self, directory: str) -> Path:
        if path := self.find_directory(directory):
            return path
        raise UserError(f"{directory}: no such directory in {self.origin} or the working directory. Fix --background.")


def _resolve_source(source: str) -> str:
    path = os.path.expanduser(source)  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    return os.path.realpath(path) if exists(path) else source


def _read_sources(
    source: Source, name: str, background: Sequence[str], held_out: Sequence[str] | None
) -> dict[str, Split]:
    """Read one split per source. Every source must have "train" and "val"; other splits are optional."""
    datasets = {path: DatasetSource.find(path) for path in normalize_sources(source)} or {"": DatasetSource.find(None)}
    holdouts = parse_holdout(held_out or [], list(datasets))
    # Directories that no dataset has are passed on, so that the first dataset raises the error.
    unknown = [x for x in background if not any(dataset.find_directory(x) for dataset in datasets.values())]
    if not infer_roles(name) & {"train", "val"}:
        datasets = {path: dataset for path, dataset in datasets.items() if dataset.resolve_split_name(name)} or datasets
    splits = {}
    for path, dataset in datasets.items():
        directories = [*unknown, *filter(dataset.find_directory, background)]
        splits[path] = dataset.read(name, background=directories, held_out=holdouts.get(path))
    return splits


def _list_images(source: str) -> list[str]:
    path = Path(source).expanduser()
    if path.is_file():
        return [record["file_name"] for record in next(iter(DatasetSource.find(source).readers.values()))().records]
    files = list(map(str, find_images(path)))
    if not files:
        cause = "contains no images" if path.is_dir() else "no such directory"
        raise UserError(f"{path}: {cause}. Pass a directory of images to --unlabeled.")
    return files
