"""Reader for COCO JSON."""

import math
from functools import partial
from pathlib import Path
from typing import Any

from align_det.data.checks.problems import PARSE_ERRORS, DataError, Problem, describe_error
from align_det.data.datasets.split import Record, Split, SplitReaders, infer_roles, make_annotation, make_record
from align_det.data.formats import common, paths
from align_det.data.formats.labelme import is_labelme
from align_det.utils.file_io import is_file

UNUSED_REASONS = "no annotation file lists them", "they contain no split's boxes"
_OTHER_TASK_PREFIXES = ("captions_", "person_keypoints_", "panoptic_", "stuff_")
_BRUSH_MASK_REPAIR = "CVAT brush masks with iscrowd=1, read as single instances"


def find_splits(source: Path) -> SplitReaders:
    """Find the splits of a JSON file, or of the JSON files in `source`, its annotations/ or its split directories."""
    if source.is_file():
        is_coco = source.suffix.lower() == ".json" and not _is_other_format(source)
        files = {_get_split_name(source): source} if is_coco else {}
    else:
        directories = [source, *filter(None, [paths.find_child(source, "annotations")])]
        files = {_get_split_name(file): file for directory in directories for file in _find_annotation_files(directory)}
        for directory in paths.list_subdirectories(source):
            roboflow_file = directory / "_annotations.coco.json"
            candidates = _find_annotation_files(directory) if infer_roles(directory.name) else []
            if roboflow_file.is_file():
                files[directory.name] = roboflow_file
            elif len(candidates) == 1:
                files[directory.name] = candidates[0]
    return {name: partial(read_coco, file, name) for name, file in files.items()}


def read_coco(file: Path, name: str) -> Split:
    try:
        content = paths.read_json(file)
        if not (isinstance(content, dict) and isinstance(content.get("images"), list)):
            raise ValueError('not a COCO annotation file: expected an "images" list')
        categories, annotations = (paths.get_json_list(content, key) for key in ("categories", "annotations"))
    except ValueError as error:
        raise DataError([Problem(str(file), f"{error}. Export it again.")]) from None
    parser, finder = _CocoParser(file), _build_image_finder(file, name, content["images"])
    parser.read_categories(_remove_unused_supercategories(categories, annotations))
    parser.read_images(content["images"], finder)
    parser.read_annotations(annotations)
    return Split(
        str(file),
        tuple(parser.category_ids),
        parser.records,
        problems=parser.problems + finder.get_problems(file),
        category_ids=parser.category_ids,
        label_files=[str(file)],
        fallback_paths=finder.fallback_paths,
    )


class _CocoParser:
    """Converts COCO entries to records. Ids are also indexed as strings, since tools mix 7 and "7" in one file."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self.problems: list[Problem] = []
        self.category_ids: dict[str, Any] = {}
        self.records: list[Record] = []
        self._class_ids: dict[Any, int] = {}
        self._images: dict[Any, Record] = {}
        self._reported: set[tuple[str, str]] = set()  # ids of invalid entries; their annotations are not reported again

    def read_categories(self, entries: list[Any]) -> None:
        names: dict[Any, str] = {}
        for entry in entries:
            try:
                name = common.parse_class_name(entry["name"])
                if names.setdefault(entry["id"], name) != name:
                    raise ValueError("another category has the same id")
            except PARSE_ERRORS as error:
                self._report_error(entry, error, "category_id")
        # Published COCO models order their classes by category id.
        class_ids: dict[str, int] = {}
        for key in sorted(names, key=lambda key: (len(str(key)), str(key))):
            self.category_ids.setdefault(names[key], key)
            self._class_ids[key] = self._class_ids[str(key)] = class_ids.setdefault(names[key], len(class_ids))

    def read_images(self, entries: list[Any], finder: paths.ImageFinder) -> None:
        for entry in entries:
            try:
                if entry["id"] in self._images:
                    raise ValueError("another image has the same id")
                if not isinstance(entry["file_name"], str):
                    raise ValueError("its file_name is not a string")
                width, height = int(float(entry.get("width") or 0)), int(float(entry.get("height") or 0))
                record = make_record(finder.find(entry["file_name"]), entry["id"], width, height)
                self._images[entry["id"]] = self._images[str(entry["id"])] = record
                self.records.append(record)
            except PARSE_ERRORS as error:
                self._report_error(entry, error, "image_id")

    def read_annotations(self, entries: list[Any]) -> None:
        images, class_ids = self._images, self._class_ids
        for entry in entries:
            try:
                record = images.get(entry["image_id"]) or images.get(str(entry["image_id"]))
                if record is None:
                    raise ValueError('its image_id is not in "images"')
                class_id = class_ids.get(entry["category_id"])
                if class_id is None:
                    class_id = class_ids.get(str(entry["category_id"]))
                if class_id is None:
                    raise ValueError('its category_id is not in "categories"')
                annotation = _parse_annotation(entry, class_id)
                if isinstance(entry.get("attributes"), dict):
                    self._apply_cvat_attributes(entry["attributes"], annotation, record["file_name"])
                record["annotations"].append(annotation)
            except PARSE_ERRORS as error:
                ids = {(key, str(entry.get(key))) for key in ("image_id", "category_id") if isinstance(entry, dict)}
                if ids.isdisjoint(self._reported):
                    self._report_error(entry, error)

    def _apply_cvat_attributes(self, attributes: dict[str, Any], annotation: common.Annotation, image: str) -> None:
        box, mask = annotation["bbox"], annotation.get("segmentation")
        degrees = 0 if mask else float(attributes.get("rotation") or 0)  # masks are stored already rotated
        if degrees:
            self.problems.append(Problem(image, f"box {box} is rotated by {degrees:g}.", common.ROTATED_BOX_REPAIR))
            annotation["bbox"] = common.compute_rotated_bounds(box, degrees)
        if annotation["iscrowd"] and isinstance(mask, dict) and "occluded" in attributes:
            self.problems.append(Problem(image, f"the mask at {box} has iscrowd=1.", _BRUSH_MASK_REPAIR))
            annotation["iscrowd"] = 0

    def _report_error(self, entry: Any, error: Exception, id_key: str = "") -> None:
        cause = f"{describe_error(error)}. Fix or remove it."
        if isinstance(entry, dict):
            self._reported.add((id_key, str(entry.get("id"))))
            entry = {key: value for key, value in entry.items() if key != "segmentation"}
        self.problems.append(Problem(str(self.file), cause, place=f"entry {entry!s:.200}"))


def _parse_annotation(entry: dict[str, Any], class_id: int) -> common.Annotation:
    mask, xywh = entry.get("segmentation"), entry.get("bbox")
    if not xywh and mask and isinstance(mask, list):
        box = common.compute_bounding_box([float(value) for polygon in mask for value in polygon])
    elif type(xywh) is list and len(xywh) == 4:
        x, y, width, height = map(float, xywh)
        box = [x, y, x + width, y + height]
    else:
        raise ValueError("its bbox is not [x, y, width, height]")
    annotation = make_annotation(box, class_id, crowd=int(entry.get("iscrowd") or 0) != 0)
    area = float(entry.get("area") or 0)
    if 0 < area < math.inf:
        annotation["area"] = area
    if mask:
        annotation["segmentation"] = mask
    return annotation


def _remove_unused_supercategories(categories: list[Any], annotations: list[Any]) -> list[Any]:
    """Remove the category that Roboflow adds as the supercategory of all others, unless it has instances."""
    entries = [entry for entry in categories if isinstance(entry, dict)]
    names = {str(entry.get("supercategory")) for entry in entries}
    parents = [x for x in entries if x.get("supercategory") == "none" and str(x.get("name")) in names - {"none"}]
    if not parents:
        return categories
    used_ids = {str(entry.get("category_id")) for entry in annotations if isinstance(entry, dict)}
    return [entry for entry in categories if entry not in parents or str(entry.get("id")) in used_ids]


def _get_split_name(file: Path) -> str:
    return file.stem.removeprefix("instances_").removeprefix("image_info_")


def _is_other_format(file: Path) -> bool:
    return is_labelme(file) or common.detect_unsupported_format(file) is not None


def _find_annotation_files(directory: Path) -> list[Path]:
    """List COCO files, skipping other formats' JSON metadata and Datumaro's image tags (labels_SPLIT.json)."""
    files = [x for x in paths.list_directory(directory, ".json") if not x.name.startswith(_OTHER_TASK_PREFIXES)]
    tag_files = {file.name.replace("instances_", "labels_", 1) for file in files if file.name.startswith("instances_")}

    def is_coco(file: Path) -> bool:
        if file.name in tag_files or _is_other_format(file):
            return False
        header = paths.read_header(file, 2**20)
        return bool(len(files) < 20 and infer_roles(file.stem)) or b'"images"' in header or b'"annotations"' in header

    return list(filter(is_coco, files))


def _build_image_finder(file: Path, name: str, entries: list[Any]) -> paths.ImageFinder:
    """Choose the standard image directory that contains the most sampled entries. Split directories win ties."""
    entries = entries[:: len(entries) // 20 + 1]
    sample = [paths.normalize_separators(str(entry.get("file_name"))) for entry in entries if isinstance(entry, dict)]
    root, roles = paths.get_dataset_root(file), infer_roles(name)
    images = paths.find_child(root, "images") or root / "images"
    subdirectories = [*paths.list_subdirectories(root), *paths.list_subdirectories(images)]
    candidates = [root / name, images / name, root / name.replace("-dev", "")]
    candidates += [directory for directory in subdirectories if roles and infer_roles(directory.name) == roles]
    candidates += [*(directory / "images" for directory in candidates), images, root / "data", root, file.parent]
    candidates = [directory for directory in dict.fromkeys(candidates) if directory.is_dir()]

    def count_exact_matches(directory: Path) -> int:
        return sum(is_file(paths.join_path(directory, path)) for path in sample)

    def count_subpath_matches(directory: Path) -> int:
        variants = ((path, *paths.iter_subpaths(path)) for path in sample)
        return sum(any(is_file(paths.join_path(directory, path)) for path in group) for group in variants)

    # Neither count ignores letter case. ImageFinder does, so the directory only has to be the best candidate.
    fallback = max(candidates, key=count_subpath_matches)
    exact = max(candidates, key=count_exact_matches)
    return paths.ImageFinder([exact if count_exact_matches(exact) else fallback], [fallback])
