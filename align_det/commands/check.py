"""`align-det check`: report the statistics and the problems of a dataset."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Self, overload

import numpy as np

from align_det.data import Split
from align_det.data.checks.annotations import find_tiny_boxes
from align_det.data.checks.dataset import DatasetValidationResult, find_train_leakage, find_unused_files
from align_det.data.checks.problems import DataError, Problem, summarize_repairs
from align_det.data.dataset_mapper import DatasetMapper
from align_det.data.datasets.discovery import DatasetSource
from align_det.data.datasets.split import infer_roles, merge_class_names
from align_det.data.image_io import ImageReader
from align_det.errors import UserError
from align_det.training.build import create_output_directory
from align_det.training.job import Paths, to_path_list
from align_det.utils.env import isolate_global_state
from align_det.utils.file_io import write_image
from align_det.utils.text import escape_control_chars, format_table
from align_det.visualization import draw_batch

_PERCENTILES = (0, 5, 50, 95, 100)
_MAX_LISTED_PER_REPAIR = 10


@dataclass(frozen=True)
class DatasetReport:
    format: str
    classes: list[str]
    splits: dict[str, Split]
    problems: list[Problem]

    @classmethod
    def from_source(cls, source: str, *, decode_all: bool = False, background: Sequence[str] = ()) -> Self:
        dataset = DatasetSource.find(source)

        def read_split(name: str) -> Split:
            try:
                return dataset.read(name, decode_all=decode_all, background=background)
            except DataError:
                raise
            except UserError as error:  # as a DataError, it does not prevent reporting the other splits
                raise DataError([Problem(dataset.origin, str(error).removeprefix(f"{dataset.origin}: "))]) from None

        result = DatasetValidationResult.from_reader(read_split)
        splits, problems, reported = dict(result.splits), list(result.problems), set(result.problems)
        for title, name in _find_other_splits(dataset, result).items():
            try:
                split = splits[title] = read_split(name)
                split_problems = [*split.problems, *find_tiny_boxes(split), *_check_train_leakage(split, title, result)]
            except DataError as error:
                split_problems = error.problems
            repair = f"Problems in {title} that prevent its evaluation, but not training"
            problems += [replace(x, repair=x.repair or repair) for x in split_problems if x not in reported]
        if len(result.splits) == 2:  # otherwise, all files of the unreadable split would be reported as unused
            problems += find_unused_files(dataset, list(splits.values()))

        classes = merge_class_names(splits.values())
        splits = {name: split.with_classes(classes) for name, split in splits.items()}
        return cls(dataset.format, classes, splits, list(dict.fromkeys(problems)))

    @property
    def is_usable(self) -> bool:
        return not any(problem.is_fatal for problem in self.problems)

    def as_data(self) -> dict[str, Any]:
        splits = {name: _summarize_split(split) for name, split in self.splits.items()}
        problems = [asdict(problem) | {"fatal": problem.is_fatal} for problem in self.problems]
        return {"format": self.format, "classes": self.classes, "splits": splits, "problems": problems}

    def as_text(self) -> str:
        summaries = {name: _summarize_split(split) for name, split in self.splits.items()}
        counts = [[name, x["images"], x["boxes"], x["background_images"], x["origin"]] for name, x in summaries.items()]
        per_class = [[name, *(x["boxes_per_class"][name] for x in summaries.values())] for name in self.classes]
        sizes = [[name, *x["box_size_percentiles"].values()] for name, x in summaries.items()]
        return "\n\n".join(
            [
                f"Format: {self.format}",
                format_table(["Split", "Images", "Boxes", "Background", "Source"], counts),
                format_table(["Class", *summaries], per_class),
                "Box size in pixels (the square root of the area):",
                format_table(["Split", "Min", "5%", "Median", "95%", "Max"], sizes),
                "\n".join(map(escape_control_chars, self._format_problems())),
            ]
        )

    @isolate_global_state()
    def draw(self, folder: Path) -> list[Path]:
        """Write labels_SPLIT.jpg, a grid of up to 9 images with their boxes, for each split. Return the paths."""
        create_output_directory(folder, "--draw")
        files, reader, mapper = [], None, DatasetMapper([], "RGB", with_labels=True)
        for name, split in self.splits.items():
            reader = reader or ImageReader.from_files([record["file_name"] for record in split.records])
            invalid_files = {problem.file for problem in split.problems if problem.is_fatal}
            if records := [x for x in split.with_image_reader(reader).records if x["file_name"] not in invalid_files]:
                samples = list(map(mapper, records[:: -(-len(records) // 9)]))
                files.append(folder / f"labels_{name}.jpg")
                write_image(files[-1], draw_batch(samples, "RGB", self.classes))
        return files

    def _format_problems(self) -> list[str]:
        fatal = sorted((problem for problem in self.problems if problem.is_fatal), key=lambda problem: problem.file)
        repaired = [problem for problem in self.problems if not problem.is_fatal]
        lines = ["Handled when the dataset is loaded (the files are not modified):"] if repaired else []
        for repair in dict.fromkeys(problem.repair for problem in repaired):
            problems = [problem for problem in repaired if problem.repair == repair]
            lines += [*summarize_repairs(problems), *(f"  {problem}" for problem in problems[:_MAX_LISTED_PER_REPAIR])]
            if len(problems) > _MAX_LISTED_PER_REPAIR:
                lines.append("  ... (--json lists them all)")
        if fatal:
            return [*lines, f"Fatal problems: {len(fatal)}", *(f"  {problem}" for problem in fatal)]
        return [*lines, "No fatal problems." if repaired else "No problems."]


@overload
def check(data: str | PathLike, *, decode: bool = ..., background: Paths | None = ...) -> DatasetReport: ...  # type: ignore[overload-overlap]
@overload
def check(
    data: Sequence[str | PathLike], *, decode: bool = ..., background: Paths | None = ...
) -> list[DatasetReport]: ...
def check(data: Paths, *, decode: bool = False, background: Paths | None = None) -> Any:
    """Return a report of a dataset's statistics and problems (see `is_usable`), or a list of reports for a list.

    Args:
        data: a dataset directory or annotation file, or a list of them.
        decode: decode every image, not only the first 2,000 of each split.
        background: directories of the dataset whose images contain no objects.
    """
    directories, sources = to_path_list(background or None, "background"), to_path_list(data, "data")
    with isolate_global_state():
        reports = [DatasetReport.from_source(source, decode_all=decode, background=directories) for source in sources]
    return reports[0] if isinstance(data, str | PathLike) else reports


def _find_other_splits(dataset: DatasetSource, result: DatasetValidationResult) -> dict[str, str]:
    """Map report titles to the names of the splits that training does not read, except "trainval" unions."""
    used_names = {split.name for split in result.splits.values()}
    for role in ("train", "val"):
        with suppress(UserError):
            used_names |= {dataset.resolve_split_name(role) or "", dataset.unsplit_name or ""}
    names = sorted(name for name in dataset.readers if name not in used_names and "trainval" not in name.lower())
    test_names = [name for name in names if infer_roles(name) == {"test"}]
    return {"test" if [name] == test_names else name: name for name in names}


def _check_train_leakage(split: Split, title: str, result: DatasetValidationResult) -> list[Problem]:
    if "train" not in result.splits or "train" in infer_roles(title):
        return []
    train = result.splits["train"]
    leaked = find_train_leakage(split, train, result.splits.get("val"))
    repair = f"Images in both train and {title}, which `evaluate` excludes"
    return [Problem(file, f"is also in {train.origin}, as {original}.", repair) for file, original in leaked.items()]


def _summarize_split(split: Split) -> dict[str, Any]:
    annotations = [annotation for record in split.records for annotation in record["annotations"]]
    counts = Counter(annotation["category_id"] for annotation in annotations)
    areas = [(x2 - x1) * (y2 - y1) for x1, y1, x2, y2 in (annotation["bbox"] for annotation in annotations)]
    sizes = zip(_PERCENTILES, np.percentile(areas, _PERCENTILES) ** 0.5, strict=True) if annotations else []
    return {
        "images": len(split.records),
        "boxes": len(annotations),
        "background_images": sum(not record["annotations"] for record in split.records),
        "boxes_per_class": {name: counts[class_id] for class_id, name in enumerate(split.classes)},
        "box_size_percentiles": {str(percentile): round(size, 1) for percentile, size in sizes},
        "origin": split.origin,
    }
