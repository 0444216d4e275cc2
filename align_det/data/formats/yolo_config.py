"""Parsers for YOLO dataset configs: data.yaml, Darknet .data files and class lists."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from align_det.data.checks.problems import DataError, Problem
from align_det.data.datasets.split import infer_roles
from align_det.data.formats import paths
from align_det.utils.file_io import is_file

_MAX_YAML_BYTES = 2**20
_MAX_CLASSES = 100_000


@dataclass(frozen=True)
class YoloConfig:
    file: Path
    classes: tuple[str, ...]
    entries: dict[str, list[str]] = field(default_factory=dict)  # split name -> directories, image lists and images
    base: str = ""  # the directory that `entries` are relative to; both are unresolved
    long_row_format: str | None = None  # "keypoints" or "polygons", if the config declares it
    class_list: Path | None = None  # the file with the class names, if it is not `file`
    problems: tuple[Problem, ...] = ()


def is_yolo_config(file: Path) -> bool:
    if file.suffix.lower() == ".data":
        return re.search(rb"(?im)^\s*names\s*=", paths.read_header(file)) is not None
    if file.suffix.lower() not in (".yaml", ".yml"):
        return False
    header = paths.read_header(file, _MAX_YAML_BYTES).lower().lstrip(b"\xef\xbb\xbf")
    keys = set(re.findall(rb"(?m)^(names|nc|train)\b", header))
    return file.stem.lower() in ("data", "dataset") or b"names" in keys or keys == {b"nc", b"train"}


def is_class_list(file: Path) -> bool:
    return file.name.lower() in ("classes.txt", "_darknet.labels") or file.suffix.lower() == ".names"


def read_yolo_config(file: Path) -> YoloConfig:
    if is_class_list(file):
        return YoloConfig(file, _read_class_list(file))
    with _convert_errors(file):
        return _read_darknet_config(file) if file.suffix.lower() == ".data" else _read_yaml_config(file)


@contextmanager
def _convert_errors(file: Path) -> Iterator[None]:
    try:
        yield
    except (RecursionError, ValueError, yaml.YAMLError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else " ".join(str(error).split())
        raise DataError([Problem(str(file), f"{cause}. Fix the file.")]) from None


def _read_class_list(file: Path) -> tuple[str, ...]:
    with _convert_errors(file):
        names = [line.strip() for line in paths.read_text(file).rstrip().splitlines()]
        if "" in names:
            raise ValueError(f"line {names.index('') + 1} is empty, which makes the class ids after it ambiguous")
        if not names or len(set(names)) < len(names):
            raise ValueError("it must list unique class names, one per line")
        return tuple(names)


def _read_darknet_config(file: Path) -> YoloConfig:
    pairs = (line.partition("=") for line in paths.read_text(file).splitlines() if not line.lstrip().startswith("#"))
    settings = {key.strip().lower(): paths.normalize_separators(value) for key, _, value in pairs}
    raw_path = settings.pop("names", "")
    candidates = (file.parent / path for path in (raw_path, *paths.iter_subpaths(raw_path)))
    class_list = next(filter(None, map(paths.CaseInsensitiveResolver(), candidates)), None)
    if class_list is None or not is_file(class_list):
        raise ValueError(f"its class list {raw_path!r} does not exist")
    classes = _read_class_list(class_list)
    if settings.get("classes", str(len(classes))) != str(len(classes)):
        raise ValueError(f'"classes" does not match the {len(classes)} names in {class_list.name}')
    entries = {key: [path] for key, path in settings.items() if path.lower().endswith(".txt") and key != "labels"}
    if not entries:
        raise ValueError('it has no "train" image list')
    return YoloConfig(file, classes, entries, class_list=class_list)


class _StringLoader(yaml.BaseLoader):
    """Loads scalars such as `no` and `01` as strings, and unquoted nulls as "". Aliases are shared, not expanded."""

    def construct_scalar(self, node: Any) -> str:
        return "" if node.style is None and node.value in ("~", "null", "Null", "NULL") else node.value.strip()


def _read_yaml_config(file: Path) -> YoloConfig:
    content = yaml.load(paths.read_text(file, _MAX_YAML_BYTES), _StringLoader)
    settings = {key.lower(): value for key, value in content.items()} if isinstance(content, dict) else {}
    entries = {key: value for key, value in settings.items() if infer_roles(key) and "_" not in key}
    entries = {key: [value] if isinstance(value, str) else value for key, value in entries.items()}
    if not all(map(_is_string_list, [[settings.get("path", "")], *entries.values()])):
        raise ValueError("each split must be a path, or a list of paths")
    entries = {key: list(filter(None, raw_paths)) for key, raw_paths in entries.items() if any(raw_paths)}

    names, problems = settings.get("names"), []
    class_list = None if names else _find_class_list(file.parent)
    if names:
        classes = _parse_names(names)
    elif class_list:
        classes = _read_class_list(class_list)
    else:
        classes = _generate_class_names(settings.get("nc"))
        problems.append(Problem(str(file), 'has "nc" and no "names".', "Classes without names, named by class id"))
    if settings.get("nc") not in (None, "", str(len(classes))):
        raise ValueError(f'"nc" does not match the {len(classes)} "names"')
    if not entries:
        raise ValueError('it has no "train" path')

    row_format = "polygons" if settings.get("task") in ("segment", "obb") else None
    row_format = "keypoints" if settings.get("kpt_shape") else row_format
    return YoloConfig(file, classes, entries, settings.get("path", ""), row_format, class_list, tuple(problems))


def _find_class_list(root: Path) -> Path | None:
    files = paths.list_directory(root, ".txt", ".names")
    if labels := paths.find_child(root, "labels"):
        files += paths.list_directory(labels, "classes.txt")
    return next(filter(is_class_list, files), None)


def _parse_names(names: Any) -> tuple[str, ...]:
    if isinstance(names, dict) and set(names) == set(map(str, range(len(names)))):
        names = [names[str(class_id)] for class_id in range(len(names))]
    if not (_is_string_list(names) and len(set(names)) == len(names)):
        raise ValueError('"names" must list the classes without duplicates, or map 0, 1, 2, ... to them')
    if "" in names:
        raise ValueError(f'class {names.index("")} has no name in "names"')
    return tuple(names)


def _generate_class_names(num_classes: Any) -> tuple[str, ...]:
    if not (isinstance(num_classes, str) and num_classes.isdecimal() and 0 < int(num_classes) <= _MAX_CLASSES):
        raise ValueError('"names" must list the classes, or "nc" must be the number of classes')
    return tuple(map(str, range(int(num_classes))))


def _is_string_list(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)
