"""The format-independent representation of a dataset split, and the matching of class and split names."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from hashlib import sha256
from math import inf, isfinite
from pathlib import Path
from typing import Any, Self

import numpy as np
from detectron2.structures import BoxMode

from align_det.data.checks.problems import Problem
from align_det.data.image_io import ImageReader
from align_det.errors import UserError
from align_det.utils.text import format_truncated_list

Record = dict[str, Any]  # one image, in Detectron2's dataset format
ROLE_WORDS = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}
_WORD_SEPARATOR = re.compile(r"(?<=[^\W_])[\s_-](?=[^\W_])")
_XYXY = BoxMode.XYXY_ABS


@dataclass(frozen=True)
class Split:
    """One split of a dataset: its class names, and one record per image in Detectron2's dataset format."""

    origin: str  # path or name of the labels, for messages
    classes: tuple[str, ...]
    records: list[Record]
    has_masks: bool = False  # if True, every annotation has a "segmentation"
    unlabeled: Sequence[Record] = ()  # images whose labels are withheld
    format: str = ""
    problems: Sequence[Problem] = ()
    category_ids: Mapping[str, Any] = field(default_factory=dict)  # class name -> the format's own id, if it has one
    is_held_out: bool = False  # a holdout of the training images, since the dataset has no validation split
    image_reader: ImageReader = field(default_factory=ImageReader)  # the records store its white level, unless "auto"

    # Provenance, for the checks across splits.
    name: str = ""  # key in `DatasetSource.readers`
    source_splits: Mapping[str, "Split"] = field(default_factory=dict)  # by source, if several were merged
    label_files: Sequence[str] = ()  # includes image lists and YOLO configs
    fallback_paths: Mapping[str, str] = field(default_factory=dict)  # resolved image -> nonexistent path as written
    unlabeled_directories: Sequence[Problem] = ()  # their images are in `records`, as background

    @property
    def num_boxes(self) -> int:
        return sum(len(record["annotations"]) for record in self.records)

    def compute_fingerprint(self) -> str:
        """Hash the class names, the image names and the annotations."""
        labels = [(Path(record["file_name"]).name, record["annotations"]) for record in self.records]
        return sha256(json.dumps([self.classes, labels], sort_keys=True, default=str).encode()).hexdigest()

    def withhold_labels(self, labeled_percent: float, fold: int) -> Self:
        """Keep the labels of `labeled_percent`% of the images, sampled with seed `fold` as in semi-supervised COCO."""
        if labeled_percent == 100:
            return self
        order = np.random.RandomState(fold).permutation(len(self.records))
        num_labeled = int(labeled_percent / 100 * len(order))
        if not 0 < num_labeled < len(order):
            raise UserError(
                f"{self.origin}: {labeled_percent}% of its {len(order)} images leaves the labeled or the unlabeled "
                "subset empty. Change dataloader.labeled_percent."
            )
        labeled, rest = ([self.records[index] for index in sorted(chunk)] for chunk in np.split(order, [num_labeled]))
        origin = f"{self.origin} ({labeled_percent:g}%, fold {fold})"
        unlabeled = [record | {"annotations": [], "withheld": record["annotations"]} for record in rest]
        return replace(self, origin=origin, records=labeled, unlabeled=unlabeled)

    def with_problems(self, problems: Iterable[Problem]) -> Self:
        return replace(self, problems=[*self.problems, *problems])

    def with_image_reader(self, reader: ImageReader) -> Self:
        """Return a copy whose records `read_record` decodes with `reader`."""
        if reader == self.image_reader:
            return self
        options = {"white_level": reader.white_level}
        records, unlabeled = ([record | options for record in group] for group in (self.records, self.unlabeled))
        return replace(self, records=records, unlabeled=unlabeled, image_reader=reader)

    def find_extra_classes(self, classes: Sequence[str]) -> list[str]:
        """Return the split's classes that match none of `classes`."""
        class_ids = match_class_names(self.classes, classes)
        return [name for name, class_id in zip(self.classes, class_ids, strict=True) if class_id is None]

    def with_classes(self, classes: Sequence[str]) -> Self:
        """Return a copy whose class ids index `classes`. Classes are matched by name."""
        new_ids = match_class_names(self.classes, classes)
        matches = [(name, new_id) for name, new_id in zip(self.classes, new_ids, strict=True) if new_id is not None]
        category_ids = {classes[index]: self.category_ids[name] for name, index in matches if name in self.category_ids}
        if new_ids == list(range(len(new_ids))):
            return replace(self, classes=tuple(classes), category_ids=category_ids)

        used_ids = {annotation["category_id"] for record in self.records for annotation in record["annotations"]}
        if unknown := sorted(self.classes[class_id] for class_id in used_ids if new_ids[class_id] is None):
            actual, expected = format_truncated_list(map(repr, unknown)), format_truncated_list(map(repr, classes))
            raise UserError(
                f"{self.origin}: has objects of {actual}, but the model's classes are {expected}. "
                "Use the data that the model was trained for, or rename the classes."
            )
        records = [
            record | {"annotations": [x | {"category_id": new_ids[x["category_id"]]} for x in record["annotations"]]}
            for record in self.records
        ]
        return replace(self, classes=tuple(classes), records=records, category_ids=category_ids)


SplitReaders = dict[str, Callable[[], Split]]  # split name -> lazy reader


def merge_class_names(splits: Iterable[Split]) -> list[str]:
    """Return the union of the splits' classes, in order of first occurrence."""
    classes: list[str] = []
    for split in splits:
        classes += split.find_extra_classes(classes)
    return classes


def match_class_names(names: Sequence[str], classes: Sequence[str]) -> list[int | None]:
    """Return each name's index in `classes`, or None. An exact match takes precedence over a normalized one."""
    exact_ids = {name: class_id for class_id, name in enumerate(classes)}
    normalized_ids = {normalize_class_name(name): class_id for name, class_id in exact_ids.items() if name not in names}
    return [exact_ids.get(name, normalized_ids.get(normalize_class_name(name))) for name in names]


def normalize_class_name(name: str) -> str:
    """Normalize word separators and letter case. Single-letter names keep their case."""
    return _WORD_SEPARATOR.sub(" ", get_sort_key(name))


def get_sort_key(name: str) -> str:
    name = unicodedata.normalize("NFC", name)
    return name.casefold() if len(name) > 1 else name


def infer_roles(split_name: str) -> set[str]:
    """Return the roles ("train", "val", "test") that the words of `split_name` indicate."""
    words = set(re.findall("[a-z]+", split_name.lower()))
    return {role for role, spellings in ROLE_WORDS.items() if not words.isdisjoint(spellings)}


def make_record(file: object, image_id: object, width: int = 0, height: int = 0) -> Record:
    """Create a record without annotations. `validate_split` replaces a size of 0 with the image's size."""
    return {"file_name": str(file), "image_id": image_id, "width": width, "height": height, "annotations": []}


def make_annotation(box: list[float], class_id: int, *, crowd: bool = False, **extra: Any) -> dict[str, Any]:
    """Create an annotation from an xyxy box. Raise ValueError if the box is inverted or not finite."""
    if not (0 <= box[2] - box[0] < inf and 0 <= box[3] - box[1] < inf):
        cause = "has a negative width or height" if all(map(isfinite, box)) else "is not finite"
        raise ValueError(f"its box {cause}")
    return {"bbox": box, "bbox_mode": _XYXY, "category_id": class_id, "iscrowd": int(crowd), **extra}
