"""Validation across splits, shared by `check` and `train`: leakage, class coverage and unused files."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from typing import Self

from align_det.data.checks.annotations import find_tiny_boxes
from align_det.data.checks.duplicates import find_duplicates
from align_det.data.checks.problems import DataError, Problem
from align_det.data.datasets.discovery import DatasetSource
from align_det.data.datasets.split import Split, merge_class_names, normalize_class_name
from align_det.data.formats import FILE_FORMATS
from align_det.data.formats.paths import get_dataset_root, list_directory
from align_det.data.image_io import IMAGE_SUFFIXES, UNSUPPORTED_SUFFIXES
from align_det.errors import UserError
from align_det.utils.file_io import exists, walk_directory
from align_det.utils.text import format_truncated_list

_LONG_WORD = re.compile(r"[^\W\d_]{5,}")
_PLURAL_OR_SEPARATOR = re.compile(r"(?<=\w{3})s$|[\s_-]")
_LABEL_SUFFIXES = {".csv", ".json", ".odgt", ".txt", ".xml"}
_DOCUMENTATION_FILE = re.compile(r"(readme|licen[cs]e|copying|notes?|citation|changelog|requirements)\b", re.IGNORECASE)
_Listing = tuple[str, list[str]]  # a directory and its file names


@dataclass(frozen=True)
class DatasetValidationResult:
    splits: dict[str, Split]  # "train" and "val", if they could be read
    problems: list[Problem]  # includes the problems of `splits`
    leaked_files: frozenset[str] = frozenset()  # training images that duplicate a validation image

    @classmethod
    def from_reader(cls, read: Callable[[str], Split], *, as_published: bool = False) -> Self:
        """Validate `read("train")` and `read("val")`. `as_published` skips the leakage check, for benchmarks."""
        splits, problems = {}, list[Problem]()
        for role in ("train", "val"):
            try:
                splits[role] = read(role)
                problems += splits[role].problems
            except DataError as error:
                problems += error.problems
        if len(splits) < 2 or any(problem.is_fatal for problem in problems):
            return cls(splits, list(dict.fromkeys(problems)))

        train, val = splits["train"], splits["val"]
        may_overlap = as_published or train.origin == val.origin
        leaked = {} if may_overlap else find_duplicates([*train.records, *train.unlabeled], val.records)
        kept = replace(train, records=[record for record in train.records if record["file_name"] not in leaked])
        repair = "Images that are in two splits, excluded from training"
        problems += [Problem(file, f"is also in {val.origin}, as {other}.", repair) for file, other in leaked.items()]
        if kept.records:
            problems += _check_class_coverage(kept, val)
        else:
            cause = f"all its images are also in {val.origin}. Make the splits disjoint."
            problems.append(Problem(train.origin, cause))
        problems += [*_check_fallback_collisions(train, val), *_check_class_names(train, val)]
        problems += [*find_tiny_boxes(train), *find_tiny_boxes(val)]
        return cls(splits, list(dict.fromkeys(problems)), frozenset(leaked))

    def get_training_splits(self) -> tuple[Split, Split]:
        """Return (train, val) without `leaked_files`, with the same classes and the same image reader."""
        train, val = self.splits["train"], self.splits["val"]
        records = [record for record in train.records if record["file_name"] not in self.leaked_files]
        unlabeled = [record for record in train.unlabeled if record["file_name"] not in self.leaked_files]
        classes = merge_class_names([train, val])
        train = replace(train, records=records, unlabeled=unlabeled)
        return train.with_classes(classes), val.with_classes(classes).with_image_reader(train.image_reader)


def find_train_leakage(split: Split, train: Split, val: Split | None) -> dict[str, str]:
    """Map files of `split` to the training files that they duplicate, except those excluded as duplicates of `val`."""
    duplicates = find_duplicates(split.records, [*train.records, *train.unlabeled])
    originals = set(duplicates.values())
    candidates = [record for record in (*train.records, *train.unlabeled) if record["file_name"] in originals]
    excluded = find_duplicates(candidates, val.records) if val and val.origin != train.origin else {}
    return {file: original for file, original in duplicates.items() if original not in excluded}


def find_similar_names(classes: Sequence[str]) -> list[tuple[str, str]]:
    """Find likely typos: pairs of names that are equal after deleting a letter from one or both."""
    groups = defaultdict(list)
    for name in classes:
        text = normalize_class_name(name)
        # Digits and short words must match exactly: "bear" is not a typo of "pear".
        indices = [index for word in _LONG_WORD.finditer(text) for index in range(*word.span())]
        spellings = [text, *(text[:index] + text[index + 1 :] for index in indices)]
        for spelling in dict.fromkeys(_PLURAL_OR_SEPARATOR.sub("", spelling) for spelling in spellings):
            groups[spelling].append(name)
    return list(dict.fromkeys(pair for names in groups.values() for pair in combinations(names, 2)))


def find_unused_files(dataset: DatasetSource, splits: Sequence[Split]) -> list[Problem]:
    """Report the files that no split uses, per directory and file type. Splits missing from `splits` are read here."""
    if dataset.format not in FILE_FORMATS:
        return []
    files = [file for split in splits for file in _iter_referenced_files(split)]
    for name in dataset.readers.keys() - {split.name for split in splits}:
        with suppress(UserError):
            files += _iter_referenced_files(dataset.readers[name]())

    image_reason, label_reason = FILE_FORMATS[dataset.format].UNUSED_REASONS
    file_types = [
        (IMAGE_SUFFIXES, "Images", image_reason),
        (UNSUPPORTED_SUFFIXES, "Images", "their format is unsupported. Convert them to JPEG or PNG"),
        (_LABEL_SUFFIXES, "Label files and image lists", label_reason),
    ]
    problems: list[Problem] = []

    def report_error(error: OSError) -> None:
        problems.append(Problem(error.filename, f"cannot be listed ({error.strerror}).", "Unreadable directories"))

    listings = _remove_used_files(_iter_listings(Path(dataset.origin), files, report_error), files)
    if listings:  # the targets of used symlinks are also used
        listings = _remove_used_files(listings, map(os.path.realpath, filter(os.path.islink, files)))
    for directory, names in listings:
        for suffixes, file_type, reason in file_types:
            if unused := [name for name in names if Path(name).suffix.lower() in suffixes]:
                cause = f"not used ({format_truncated_list(unused)}): {reason}."
                problems.append(Problem(directory, cause, f"{file_type} not used", count=len(unused)))
        links = (Path(directory, name) for name in names if "." not in name and not exists(Path(directory, name)))
        problems += [Problem(str(link), "is a broken symlink.", "Broken symlinks") for link in links]
    return problems


def _check_class_coverage(train: Split, val: Split) -> Iterator[Problem]:
    train_counts, crowd_counts = _count_instances(train, crowd=False), _count_instances(train, crowd=True)
    if not train_counts:
        remedy = ": all its boxes have iscrowd=1. Set iscrowd=0 for single objects" if crowd_counts else ". Label some"
        yield Problem(train.origin, f"has no labeled objects to train on{remedy}.")
        return
    repair = "Classes without training instances, which cannot be learned"
    classes = merge_class_names([train, val])
    val_counts = _count_instances(val.with_classes(classes), crowd=False)
    for name in classes:
        if crowd_counts[name] and not train_counts[name]:
            yield Problem(train.origin, f"every {name!r} has iscrowd=1, so none is trained on.", repair)
        elif val_counts[name] and not train_counts[name]:
            yield Problem(train.origin, f"has no {name!r} to train on, and validation has {val_counts[name]}.", repair)
        elif name not in train.classes:
            yield Problem(val.origin, f"its class {name!r} is not in the training split.", repair)
    if not val_counts:
        yield Problem(val.origin, "has no labeled objects.", "Validation splits that cannot be evaluated")


def _count_instances(split: Split, *, crowd: bool) -> Counter[str]:
    annotations = (annotation for record in split.records for annotation in record["annotations"])
    counts = Counter(x["category_id"] for x in annotations if bool(x.get("iscrowd")) == crowd)
    return Counter({split.classes[class_id]: count for class_id, count in counts.items()})


def _check_fallback_collisions(train: Split, val: Split) -> Iterator[Problem]:
    """Report different paths that resolve to one image by fallback. One entry then has another image's labels."""
    train_files = {record["file_name"] for record in train.records}
    for file in (record["file_name"] for record in val.records if record["file_name"] in train_files):
        train_path, val_path = (split.fallback_paths.get(file, file) for split in (train, val))
        if train_path != val_path:
            cause = f"matches both {train_path!r} in {train.origin} and {val_path!r} in {val.origin}."
            yield Problem(file, f"{cause} Correct the nonexistent path.")


def _check_class_names(train: Split, val: Split) -> Iterator[Problem]:
    for first, second in find_similar_names(merge_class_names([train, val])):
        origin = train.origin if second in train.classes else val.origin
        cause = f"{first!r} and {second!r} differ by at most one letter. If they are one class, rename one."
        yield Problem(origin, cause, "Classes with similar names, not merged")


def _iter_referenced_files(split: Split) -> Iterator[str]:
    yield from (record["file_name"] for records in (split.records, split.unlabeled) for record in records)
    yield from split.label_files
    yield from (problem.file for problem in split.problems)  # already reported


def _group_by_real_directory(files: Iterable[str]) -> dict[str, set[str]]:
    groups: dict[str, set[str]] = defaultdict(set)
    real_groups: dict[str, set[str]] = defaultdict(set)
    for directory, name in map(os.path.split, files):
        groups[directory].add(name)
    for directory, names in groups.items():
        if exists(directory or "."):
            real_groups[os.path.realpath(directory)] |= names
    return real_groups


def _remove_used_files(listings: Iterable[_Listing], used_files: Iterable[str]) -> list[_Listing]:
    used, remaining = _group_by_real_directory(used_files), []
    for directory, names in listings:
        unused = set(names) - used.get(os.path.realpath(directory), set())
        remaining.append((directory, sorted(name for name in unused if not _DOCUMENTATION_FILE.match(name))))
    return [(directory, names) for directory, names in remaining if names]


def _iter_listings(source: Path, files: list[str], on_error: Callable[[OSError], None]) -> Iterator[_Listing]:
    """Walk the dataset. If `source` is a file, which may lie among unrelated data, walk only the trees of `files`."""
    if source.is_dir():
        yield from walk_directory(source, on_error)
        return
    root = get_dataset_root(source)
    top, directories = root.absolute(), {Path(x).absolute() for x in {os.path.split(file)[0] for file in files}}
    yield str(root), [file.name for file in list_directory(root, *IMAGE_SUFFIXES)]
    for name in sorted({x.relative_to(top).parts[0] for x in directories if top in x.parents} - {".."}):
        if exists(root / name):
            yield from walk_directory(root / name, on_error)
