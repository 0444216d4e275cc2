"""Reader for Labelme JSON, which has one file per image."""

import math
import re
from pathlib import Path
from typing import Any

from align_det.data.checks.problems import PARSE_ERRORS, Problem, describe_error
from align_det.data.datasets.split import Record, SplitReaders, make_annotation, make_record
from align_det.data.formats import common, paths
from align_det.utils.file_io import is_file, list_files

UNUSED_REASONS = "they have no JSON file", "they belong to no split"
_BOX_SHAPES = ("rectangle", "mask", "oriented_rectangle", "rotation")  # the points of a mask are its box corners
_ZERO_AREA_SHAPES = ("point", "points", "line", "linestrip")
_RESERVED_LABELS = ("__ignore__", "_background_")


def search_splits(root: Path) -> SplitReaders:
    files = list_files(root, {".json"})
    labelme_files = set(filter(is_labelme, files))
    if not labelme_files:
        return {}
    # Also keep any JSON file that has an image, so that a corrupt one is reported instead of skipped.
    pairs = common.PairedFiles(root, _read_record, files)
    pairs.files = [file for file in files if file in labelme_files or pairs.find_matching_images(file)]
    return pairs.find_splits()


def is_labelme(file: Path) -> bool:
    keys = set(re.findall(rb'"(\w+)"\s*:', paths.read_header(file)))
    return bool(keys & {b"shapes", b"imagePath", b"imageData"}) and b"images" not in keys


def _read_record(file: Path, matching_images: list[Path], problems: list[Problem]) -> Record:
    content = paths.read_json(file)
    if not (isinstance(content, dict) and "shapes" in content):
        raise ValueError('not a Labelme file: expected a "shapes" list')
    image = file.parent / paths.normalize_separators(content.get("imagePath") or f"{file.stem}.jpg")
    if matching_images and not is_file(image):
        image = matching_images[0]
        cause = f"its imagePath {content.get('imagePath')!r} does not exist, so {image} is read."
        problems.append(Problem(str(file), cause, paths.FALLBACK_PATH_REPAIR))
    size = (int(content.get(key) or 0) for key in ("imageWidth", "imageHeight"))
    record = make_record(paths.normalize_path(image), file.stem, *size)

    annotations = []
    for index, shape in enumerate(paths.get_json_list(content, "shapes"), start=1):
        try:
            if annotation := _parse_shape(shape):
                annotations.append(annotation)
            else:
                cause = f"is a {shape.get('shape_type')} of {shape['label']!r}."
                problems.append(Problem(str(file), cause, common.UNSUPPORTED_SHAPE_REPAIR, f"shape {index}"))
        except PARSE_ERRORS as error:
            problems.append(Problem(str(file), f"{describe_error(error)}. Fix or remove it.", place=f"shape {index}"))
    return record | {"annotations": common.merge_polygon_groups(annotations)}


def _parse_shape(shape: dict[str, Any]) -> common.Annotation | None:
    name, shape_type = common.parse_class_name(shape["label"]), (shape.get("shape_type") or "polygon").strip().lower()
    points = [float(value) for x, y in shape["points"] for value in (x, y)]
    if name in _RESERVED_LABELS or shape_type in _ZERO_AREA_SHAPES:
        return None
    if shape_type == "polygon":
        group = shape.get("group_id")
        return common.make_polygon_annotation(points, name, None if group is None else str(group))
    if shape_type == "circle":
        x, y, edge_x, edge_y = points
        radius = math.hypot(edge_x - x, edge_y - y)
        return make_annotation([x - radius, y - radius, x + radius, y + radius], 0, name=name)
    if shape_type not in _BOX_SHAPES:
        raise ValueError(f"its shape_type {shape_type!r} is not a Labelme shape type")
    return make_annotation(common.compute_bounding_box(points), 0, name=name)
