"""Code shared by the readers: shape geometry, class ids, image-label pairing, XML, and unsupported formats."""

import math
import operator
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence, Sized
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from align_det.data.checks.problems import PARSE_ERRORS, Problem, describe_error
from align_det.data.datasets.split import (
    Record,
    Split,
    SplitReaders,
    get_sort_key,
    infer_roles,
    make_annotation,
    make_record,
    normalize_class_name,
)
from align_det.data.formats.paths import MAX_LABEL_FILE_BYTES, normalize_name, read_bytes, read_header
from align_det.data.image_io import find_images
from align_det.utils.file_io import walk_directory

Annotation = dict[str, Any]
# (label file, images with the same stem, problems to append to) -> a record whose annotations have a "name"
RecordReader = Callable[[Path, list[Path], list[Problem]], Record]

ROTATED_BOX_REPAIR = "Rotated boxes, replaced by their axis-aligned bounding box"
UNSUPPORTED_SHAPE_REPAIR = "Points, lines and other shapes without a box, not used"
_IMAGE_DIRECTORIES = {"images", "jpegimages", "image", "img", "imgs"}
_LABEL_DIRECTORIES = {"annotations", "annotation", "annots", "anns", "ann", "labels", "label", "xml", "xmls", "json"}
_DECLARED_ENCODING = re.compile(rb"""<\?xml[^>]*encoding\s*=\s*["']([\w.-]+)""")
_FIRST_TAG = re.compile(rb"<(?:[\w.-]+:)?([A-Za-z_][\w.-]*)")
_MAX_PROBED_FILES = 20  # per suffix

_NUMBER = r"-?[\d.]+(?:e-?\d+)?"
_CONVERT, _EXPORT = "Convert it to COCO JSON", "Export COCO JSON, Pascal VOC or YOLO"
_ADD_CLASS_NAMES = "Add a data.yaml, or a classes.txt with one name per line, in class id order"
# Suffixes -> (pattern in the file header, format name, remedy). The first match wins.
_UNSUPPORTED_FORMATS = {
    (".json",): [
        (r'^\s*\[.*"(rectanglelabels|completed_by|annotator|from_name)"', "Label Studio JSON", 'Export "COCO"'),
        (r'^\s*\[.*"annotations".*"coordinates"', "CreateML JSON", _EXPORT),
        (r'"_via_|"shape_attributes"', "VGG Image Annotator JSON", "Export the annotations in COCO format"),
        (r'"dm_format_version"|"categories"\s*:\s*\{\s*"label"', "Datumaro JSON", 'Export "COCO 1.0"'),
        (r'"classTitle"|"geometryType"', "Supervisely JSON", "Export to COCO"),
        (r'"asset"\s*:.*"regions"', "VoTT JSON", "Export Pascal VOC"),
        (r'"box2d"', "BDD100K (Scalabel) JSON", _CONVERT),
    ],
    (".json", ".ndjson"): [(r'"data_row"|"DataRow ID"', "Labelbox JSON", _CONVERT)],
    (".jsonl", ".manifest"): [
        (r'"source-ref"', "SageMaker Ground Truth manifest", _CONVERT),
        (r'"objects"|"suffix"', "JSON Lines (Hugging Face or vision-language model)", _CONVERT),
    ],
    (".xml",): [(r"<dataset>.*<images>", "dlib XML", _CONVERT)],
    (".csv",): [
        (r"ImageID.*XMin", "Open Images CSV", _CONVERT),
        (r"(?i)x_?min|bbox|region_shape|([,;][\d.]+){4}", "boxes in CSV", _EXPORT),
    ],
    (".txt",): [
        (rf"^[A-Za-z]\S*( {_NUMBER}){{14}}", "KITTI labels", _CONVERT),
        (rf"(?m)^({_NUMBER} ){{8}}[A-Za-z]", "DOTA labels", _CONVERT),
        (rf"^({_NUMBER},){{7}}{_NUMBER}", "MOT or VisDrone labels", _CONVERT),
        (r"^\S+\.\w+( \d+(,\d+){4})+", "YOLO Keras labels", _EXPORT),
        (rf"^\s*\d+([ \t]+{_NUMBER}){{4}}", "YOLO labels without class names", _ADD_CLASS_NAMES),
    ],
    (".tfrecord", ".tfrecords", ".record"): [("", "TFRecords", _EXPORT)],
    (".parquet",): [("", "Parquet table", "Save its images as files, and its labels as COCO JSON")],
    (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar"): [("", "archive", "Extract it")],
}


def compute_bounding_box(coordinates: Sequence[float]) -> list[float]:
    """Return the xyxy box that encloses the points [x0, y0, x1, y1, ...]."""
    if not coordinates or len(coordinates) % 2 or not all(map(math.isfinite, coordinates)):
        raise ValueError("its points are not pairs of finite numbers")
    xs, ys = coordinates[::2], coordinates[1::2]
    return [min(xs), min(ys), max(xs), max(ys)]


def compute_rotated_bounds(box: list[float], degrees: float, *, is_ellipse: bool = False) -> list[float]:
    """Return the axis-aligned bounds of an xyxy box, or of its inscribed ellipse, rotated about its center."""
    x1, y1, x2, y2 = make_annotation(box, 0)["bbox"]  # validates the box
    if not math.isfinite(degrees):
        raise ValueError("its rotation is not finite")
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    norm: Any = math.hypot if is_ellipse else operator.add
    half_width, half_height = (x2 - x1) / 2, (y2 - y1) / 2
    extent_x, extent_y = norm(half_width * cos, half_height * sin), norm(half_width * sin, half_height * cos)
    x, y = x1 + half_width, y1 + half_height
    return [round(value, 2) for value in (x - extent_x, y - extent_y, x + extent_x, y + extent_y)]


def make_polygon_annotation(coordinates: list[float], name: str, group: Hashable = None) -> Annotation:
    return make_annotation(compute_bounding_box(coordinates), 0, name=name, segmentation=[coordinates], group=group)


def merge_polygon_groups(annotations: Iterable[Annotation]) -> list[Annotation]:
    """Merge polygons with the same class and group id, which outline one partly occluded instance."""
    instances: dict[Hashable, Annotation] = {}
    for index, annotation in enumerate(annotations):
        group = annotation.pop("group", None)
        merged = instances.setdefault(index if group is None else (annotation["name"], group), annotation)
        if merged is not annotation:
            merged["bbox"] = compute_bounding_box(merged["bbox"] + annotation["bbox"])
            merged["segmentation"] += annotation["segmentation"]
    return list(instances.values())


def parse_class_name(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float) or not str(value).strip():
        raise ValueError(f"its class has no name (got {value!r})")
    return str(value).strip()


def assign_class_ids(records: list[Record], listed: Sequence[str] = ()) -> tuple[str, ...]:
    """Replace each annotation's "name" with a "category_id" in place, and return the class names.

    The `listed` classes come first. The others follow in alphabetical order, each in its most frequent spelling.
    """
    annotations = [annotation for record in records for annotation in record["annotations"]]
    classes = list(dict.fromkeys(listed))
    counts = Counter(annotation["name"] for annotation in annotations if annotation["name"] not in classes)
    spellings = {normalize_class_name(name): name for name, _ in reversed(counts.most_common())}
    unlisted = spellings.keys() - set(map(normalize_class_name, classes))
    classes += sorted((spellings[key] for key in unlisted), key=get_sort_key)
    exact_ids = {name: class_id for class_id, name in enumerate(classes)}
    normalized_ids = {normalize_class_name(name): class_id for name, class_id in exact_ids.items()}
    for annotation in annotations:
        name = annotation.pop("name")
        annotation["category_id"] = exact_ids[name] if name in exact_ids else normalized_ids[normalize_class_name(name)]
    return tuple(classes)


class PairedFiles:
    """Pairs per-image label files with images by stem, and groups them into splits.

    The image is looked up in the label's directory, then in the parallel image directory, then anywhere under `root`.
    """

    def __init__(self, root: Path, read_record: RecordReader, files: Sequence[Path]) -> None:
        self.root, self.read_record, self.files = root, read_record, files
        self._get_subset_key = cache(self._compute_subset_key)
        self._get_split_name = cache(partial(find_split_name, root))

        groups: dict[Path, list[Path]] = {}
        for image in find_images(root):
            groups.setdefault(image.parent, []).append(image)
        # If a directory is named images/ or similar, the other ones contain masks or previews.
        image_directories = {x for x in groups if _IMAGE_DIRECTORIES & set(map(str.lower, x.relative_to(root).parts))}
        if image_directories:
            kept = image_directories | {file.parent for file in files}
            groups = {directory: images for directory, images in groups.items() if directory in kept}
        self.images_by_directory = groups

        self._subset_keys = set(map(self._get_subset_key, groups))
        self._images: dict[tuple[object, str], list[Path]] = defaultdict(list)
        for directory, images in groups.items():
            for image in images:
                for scope in (directory, self._get_subset_key(directory), None):
                    self._images[scope, normalize_name(image.stem)].append(image)

    def find_matching_images(self, file: Path) -> list[Path]:
        """Return the images of one directory with the label file's stem. They differ in suffix or letter case."""
        for scope in (file.parent, self._get_subset_key(file.parent), None):
            images = self._images.get((scope, normalize_name(file.stem)), [])
            is_unambiguous = images and all(image.parent == images[0].parent for image in images)
            if is_unambiguous and not self._are_in_different_subsets(file.parent, images[0].parent):
                return [image for image in images if image.stem == file.stem] or images
        return []

    def find_splits(self) -> SplitReaders:
        """Group the label files by the split name in their own path, or else in their image's path."""
        groups = defaultdict(list)
        for file in self.files:
            directories = [file.parent, *(image.parent for image in self.find_matching_images(file))]
            groups[next(filter(None, map(self._get_split_name, directories)), None)].append(file)
        default_name = get_default_split_name(groups)
        return {name or default_name: partial(self._read_group, name, files) for name, files in groups.items()}

    def read(self, origin: Path, files: Iterable[Path], problems: list[Problem]) -> Split:
        records, files = [], list(files)
        for file in files:
            try:
                records.append(self.read_record(file, self.find_matching_images(file), problems))
            except PARSE_ERRORS as error:
                problems.append(Problem(str(file), f"{describe_error(error)}. Fix the file, or export it again."))
        classes, label_files = assign_class_ids(records), list(map(str, files))
        return Split(str(origin), classes, ensure_unique_ids(records), problems=problems, label_files=label_files)

    def _read_group(self, name: str | None, files: list[Path]) -> Split:
        origin = Path(os.path.commonpath([file.parent for file in files]))
        split = self.read(origin, files, [])
        labeled = {image.parent for file in self.files for image in self.find_matching_images(file)}
        labeled |= {Path(record["file_name"]).parent for record in split.records}
        background, problems = [], []
        reason = f"no {files[0].suffix} file under {self.root} has a matching name"
        for directory, images in self.images_by_directory.items():
            if directory not in labeled and self._infer_roles(directory) == infer_roles(name or ""):
                background += [make_record(image, image.stem) for image in images]
                problems.append(make_unlabeled_problem(directory, len(images), reason))
        return replace(
            split,
            origin=f"{origin} ({name})" if name and name not in origin.parts else str(origin),
            records=ensure_unique_ids(split.records + background),
            unlabeled_directories=problems,
        )

    def _infer_roles(self, directory: Path) -> set[str]:
        return infer_roles(self._get_split_name(directory) or "")

    def _are_in_different_subsets(self, labels: Path, images: Path) -> bool:
        """Compare splits and subset keys, so that a label in day1/ whose image is missing does not match day2/."""
        label_roles, image_roles = self._infer_roles(labels), self._infer_roles(images)
        key = self._get_subset_key(labels)
        has_other_images = key in self._subset_keys and self._get_subset_key(images)[: len(key)] != key
        return bool(label_roles and image_roles and label_roles != image_roles) or has_other_images

    def _compute_subset_key(self, directory: Path) -> tuple[str, ...]:
        """Return a key that is equal for Annotations/day1 and JPEGImages/day1, or val/labels and valid/images."""
        parts = (normalize_name(part) for part in directory.relative_to(self.root).parts)
        return tuple("val" if x == "valid" else x for x in parts if x not in _IMAGE_DIRECTORIES | _LABEL_DIRECTORIES)


def find_split_name(root: Path, directory: Path) -> str | None:
    """Return the first path component between `root` and `directory` that names a split."""
    return next(filter(infer_roles, directory.relative_to(root).parts), None)


def get_default_split_name(groups: Sized) -> str:
    """Return the split name for files outside every split directory."""
    return "other" if len(groups) > 1 else "all"


def make_unlabeled_problem(directory: Path, num_images: int, reason: str) -> Problem:
    return Problem(str(directory), f"none of its {num_images} images has labels: {reason}.", count=num_images)


def ensure_unique_ids(records: list[Record]) -> list[Record]:
    """Use the file paths as image ids if any two ids collide."""
    if len({record["image_id"] for record in records}) < len(records):
        return [record | {"image_id": record["file_name"]} for record in records]
    return records


def read_root_tag(file: Path) -> str:
    """Return the lowercase root tag of an XML file, reading only its header."""
    header = re.sub(rb"(?s)<!--.*?-->", b"", read_header(file).replace(b"\0", b""))  # UTF-16 pads ASCII with NUL
    match = _FIRST_TAG.search(header)
    return match[1].decode().lower() if match else ""


def read_xml(file: Path, max_bytes: int = MAX_LABEL_FILE_BYTES) -> ElementTree.Element:
    """Parse an untrusted XML file. Raise ValueError with the cause on failure."""
    content = read_bytes(file, max_bytes).lstrip()
    try:
        return ElementTree.fromstring(content, ElementTree.XMLParser(target=_SafeTreeBuilder()))
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise ValueError(_describe_encoding_error(content, error) or str(error)) from None


def get_xml_text(node: ElementTree.Element, path: str, default: str | None = None) -> str:
    text = node.findtext(path, "").strip() or default
    if text is None:
        raise ValueError(f"it has no <{path}>")
    return text


def detect_unsupported_format(file: Path) -> str | None:
    """Return "NAME. REMEDY" if the file is in a known but unsupported format."""
    suffix = file.suffix.lower()
    candidates = [entry for suffixes, group in _UNSUPPORTED_FORMATS.items() if suffix in suffixes for entry in group]
    header = read_header(file).decode("utf-8-sig", "replace") if candidates else ""
    if suffix == ".json" and re.search(r'"(images|licenses|image_id)"\s*:', header):
        return None  # COCO, to which a converter may have added keys of the source format
    for pattern, name, remedy in candidates:
        if re.search(pattern, header, re.DOTALL):
            return f"{name}. {remedy}"
    return None


def describe_unsupported_source(source: Path) -> str:
    """Return the error message for a file or directory that no reader recognizes."""
    tree = (Path(directory, name) for directory, names in walk_directory(source) for name in sorted(names))
    num_probed: Counter[str] = Counter()
    for file in [source] if source.is_file() else tree:
        num_probed[file.suffix] += 1
        if num_probed[file.suffix] <= _MAX_PROBED_FILES and (description := detect_unsupported_format(file)):
            return f"{file}: unsupported format: {description}."
    return (
        f"{source}: found no COCO, VOC, YOLO, CrowdHuman, Labelme or CVAT labels. "
        "Pass the dataset's root directory; docs/data.md shows the supported layouts."
    )


def _describe_encoding_error(content: bytes, error: Exception) -> str | None:
    declared = _DECLARED_ENCODING.search(content[:200])
    encoding = declared[1].decode() if declared else "UTF-8"
    if "encoding" in str(error):  # diagnosed by the XML parser
        return f"its declared encoding is incorrect or unsupported ({error}). Save it as UTF-8"
    try:
        content.decode(encoding)
    except UnicodeDecodeError:
        expected = f"its declared encoding, {encoding}" if declared else "UTF-8, and declares no other encoding"
        return f"it is not in {expected}. Save it as UTF-8"
    except LookupError:
        return f"its declared encoding, {encoding}, is unknown. Save it as UTF-8"
    return None


class _SafeTreeBuilder(ElementTree.TreeBuilder):
    """Lowercases names, strips namespaces, and rejects a DOCTYPE to prevent entity expansion."""

    def start(self, tag: str, attributes: dict[str, str]) -> ElementTree.Element:
        return super().start(tag.rpartition("}")[2].lower(), {key.lower(): x for key, x in attributes.items()})

    def end(self, tag: str) -> ElementTree.Element:
        return super().end(tag.rpartition("}")[2].lower())

    def doctype(self, *declaration: Any) -> None:
        raise ValueError("it has a DOCTYPE, which allows unbounded entity expansion and which labels do not need")
