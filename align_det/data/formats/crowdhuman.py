"""Reader for CrowdHuman .odgt files, which have one JSON object per line. It uses the full-body boxes."""

import json
from functools import partial
from pathlib import Path
from typing import Any

from align_det.data.checks.problems import PARSE_ERRORS, DataError, Problem, describe_error
from align_det.data.datasets.split import Split, SplitReaders, make_annotation, make_record
from align_det.data.formats import paths

UNUSED_REASONS = "no .odgt file lists them", "they belong to no split"


def find_splits(source: Path) -> SplitReaders:
    if source.is_file():
        files = [source] if source.suffix.lower() == ".odgt" else []
    else:
        directories = source, paths.find_child(source, "annotations") or source
        files = [file for directory in directories for file in paths.list_directory(directory, ".odgt")]
    return {file.stem.removeprefix("annotation_"): partial(read_crowdhuman, file) for file in files}


def read_crowdhuman(file: Path) -> Split:
    try:
        lines = paths.enumerate_lines(paths.read_text(file, paths.MAX_SPLIT_FILE_BYTES))
    except ValueError as error:
        raise DataError([Problem(str(file), f"{error}. Save it again.")]) from None
    root = paths.get_dataset_root(file)
    images, records, problems = paths.find_child(root, "Images") or root / "Images", [], []
    for location, line in lines:
        try:
            entry = json.loads(line)
            annotations = list(map(_parse_annotation, entry.get("gtboxes") or []))
            records.append(make_record(images / f"{entry['ID']}.jpg", entry["ID"]) | {"annotations": annotations})
        except PARSE_ERRORS as error:
            cause = f"{describe_error(error)}. Each line must be the JSON object of one image."
            problems.append(Problem(str(file), cause, place=location))
    return Split(str(file), ("person",), records, problems=problems, label_files=[str(file)])


def _parse_annotation(entry: dict[str, Any]) -> dict[str, Any]:
    x, y, width, height = map(float, entry["fbox"])
    if entry["tag"].lower() == "person" and not int((entry.get("extra") or {}).get("ignore", 0)):
        return make_annotation([x, y, x + width, y + height], 0)
    return make_annotation([x, y, x + width, y + height], 0, crowd=True, ignore=True)
