"""Format detection for files and directories, and the reader for datasets in Detectron2's DatasetCatalog."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode

from align_det.data.checks.problems import DataError, Problem, describe_error
from align_det.data.datasets.split import ROLE_WORDS, Split, SplitReaders, infer_roles, make_annotation, make_record
from align_det.data.formats import FILE_FORMATS
from align_det.data.formats.paths import list_directory, list_subdirectories
from align_det.data.formats.yolo_config import is_yolo_config
from align_det.data.image_io import IMAGE_SUFFIXES
from align_det.errors import UserError
from align_det.utils.file_io import walk_directory
from align_det.utils.text import format_truncated_list

_ROOT_FILE_SUFFIXES = (".data", ".names", ".xml", "classes.txt")  # these files mark a dataset's root directory
_Finders = dict[str, Callable[[Path], SplitReaders]]
_STANDARD_FINDERS: _Finders = {name: FILE_FORMATS[name].find_splits for name in ("coco", "voc", "yolo", "crowdhuman")}
_FALLBACK_FINDERS: _Finders = {name: FILE_FORMATS[name].search_splits for name in ("voc", "yolo", "labelme", "cvat")}


def detect_formats(path: Path) -> dict[str, SplitReaders]:
    """Return each format's splits. Standard layouts win, so a labeling tool's files may lie beside their export."""
    if formats := _run_finders(_STANDARD_FINDERS, path):
        return formats
    # Searching the whole tree would ignore the splits that a nested dataset defines.
    roots = _find_dataset_roots(path)
    if len(roots) > 1:
        raise UserError(f"{path}: contains several datasets ({format_truncated_list(roots)}). Pass one to --data.")
    if roots and roots != [path]:
        return detect_formats(roots[0])
    # Extracting an archive often adds one directory level.
    subdirectories = list_subdirectories(path)
    nested = [directory for directory in subdirectories if directory.name[0] != "_" and not infer_roles(directory.name)]
    if len(nested) != 1:
        return _run_finders(_FALLBACK_FINDERS, path)
    formats = _run_finders(_STANDARD_FINDERS, nested[0])
    if len(subdirectories) == 1 and not list_directory(path, *IMAGE_SUFFIXES, *_ROOT_FILE_SUFFIXES):
        return formats or _run_finders(_FALLBACK_FINDERS, nested[0])
    # XML files in the nested directory may label images outside it.
    return _run_finders(_FALLBACK_FINDERS, path) if formats.keys() <= {"voc"} else formats


def find_sibling_val_split(file: Path, format_name: str, file_readers: SplitReaders) -> SplitReaders:
    """Find the dataset's validation split if `file` is only its training split, as passed to select a format."""
    if format_name != "yolo" and [infer_roles(name) for name in file_readers] == [{"train"}]:
        for directory in file.absolute().parents[:3]:
            with suppress(UserError):
                readers = (_FALLBACK_FINDERS | _STANDARD_FINDERS)[format_name](directory)
                if file_readers.keys() <= readers.keys():
                    return {name: read for name, read in readers.items() if infer_roles(name) == {"val"}}
    return {}


def find_registered_splits(name: str) -> SplitReaders:
    """Find `name` in DatasetCatalog, and the registered names that replace its "train" with "val" or "test"."""
    if name not in DatasetCatalog:
        return {}
    names = {next(iter(infer_roles(name)), name): name}
    for role in ("val", "test") if "train" in name else ():
        siblings = (re.sub("train(ing|val)?", word, name) for word in ROLE_WORDS[role])
        if matches := [sibling for sibling in siblings if sibling in DatasetCatalog]:
            names[role] = matches[0]
    return {split: partial(read_registered, registered) for split, registered in names.items()}


def read_registered(name: str) -> Split:
    try:
        entries = DatasetCatalog.get(name)
    except OSError as error:
        cause = f"is registered, but its files cannot be read ({error}). Is DETECTRON2_DATASETS set?"
        raise DataError([Problem(name, cause)]) from None
    metadata = MetadataCatalog.get(name)
    max_class_id = max((x["category_id"] for entry in entries for x in entry.get("annotations", [])), default=0)
    classes = tuple(map(str, metadata.get("thing_classes") or range(max_class_id + 1)))
    ids = {classes[class_id]: key for key, class_id in metadata.get("thing_dataset_id_to_contiguous_id", {}).items()}

    records, problems = [], []
    for index, entry in enumerate(entries):
        size = entry.get("width", 0), entry.get("height", 0)
        records.append(make_record(entry["file_name"], entry.get("image_id", index), *size))
        for instance in entry.get("annotations", []):
            try:
                class_id, is_crowd = instance["category_id"], bool(instance.get("iscrowd"))
                if not 0 <= class_id < len(classes):
                    raise ValueError(f"it has category_id={class_id}, but thing_classes has {len(classes)} names")
                x, y, third, fourth = box = list(map(float, instance["bbox"]))
                if instance["bbox_mode"] not in (BoxMode.XYXY_ABS, BoxMode.XYWH_ABS):
                    raise ValueError("its bbox_mode is neither XYXY_ABS nor XYWH_ABS")
                box = box if instance["bbox_mode"] == BoxMode.XYXY_ABS else [x, y, x + third, y + fourth]
                extra = {key: instance[key] for key in ("area", "segmentation", "difficult") if instance.get(key)}
                records[-1]["annotations"].append(make_annotation(box, class_id, crowd=is_crowd, **extra))
            except (KeyError, ValueError) as error:
                cause = f"{describe_error(error)}. Fix the registered function."
                problems.append(Problem(name, cause, place=entry["file_name"]))
    return Split(name, classes, records, problems=problems, category_ids=ids)


def _run_finders(finders: _Finders, path: Path) -> dict[str, SplitReaders]:
    return {name: readers for name, find in finders.items() if (readers := find(path))}


def _find_dataset_roots(path: Path) -> list[Path]:
    """Find the directories that contain ImageSets/ or a YOLO config."""
    roots = set()
    for parent, names in walk_directory(path):
        directory = Path(parent)
        if directory.name.lower() == "imagesets":
            roots.add(directory.parent)
        if any(is_yolo_config(directory / name) for name in names if name.lower().endswith((".yaml", ".yml", ".data"))):
            roots.add(directory)
    return [path] if path in roots else sorted(roots)
