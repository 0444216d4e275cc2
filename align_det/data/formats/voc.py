"""Reader for Pascal VOC."""

import re
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from xml.etree.ElementTree import Element

from align_det.data.checks.problems import DataError, Problem
from align_det.data.datasets.split import Record, Split, SplitReaders, infer_roles, make_annotation, make_record
from align_det.data.formats import common, paths
from align_det.data.formats.common import get_xml_text
from align_det.errors import UserError
from align_det.utils.file_io import is_file, list_files
from align_det.utils.text import format_truncated_list

UNUSED_REASONS = "they have no XML file, or are in no split's image list", "they belong to no split"
_LIST_NAME = re.compile(r"(train|val|valid|trainval|test)(_list)?", re.IGNORECASE)  # image lists outside ImageSets/
_MAX_PROBED_FILES = 5  # per directory


def find_splits(source: Path) -> SplitReaders:
    """Find the splits of a VOC tree (year directory and image lists optional), an image list, or XML beside images."""
    if source.is_file():
        readers = find_splits(source.resolve().parents[2]) if source.parent.name.lower() == "main" else {}
        return {name: read for name, read in readers.items() if name == source.stem}
    roots = sorted(root for pattern in ("VOC[0-9]*/", "VOCdevkit/VOC[0-9]*/") for root in source.glob(pattern))
    if len(roots) > 1:
        raise UserError(f"{source}: contains several VOC years ({format_truncated_list(roots)}). Pass one to --data.")
    root = roots[0] if roots else source

    labels = paths.find_child(root, "Annotations")
    files = list_files(labels, {".xml"}) if labels else []
    if _has_voc_files(files):
        return _build_readers(root, files)
    directories = [root, *(directory for directory in paths.list_subdirectories(root) if infer_roles(directory.name))]
    listings = (paths.list_directory(paths.find_child(x, "Annotations") or x, ".xml") for x in directories)
    return search_splits(root) if any(map(_has_voc_files, listings)) else {}


def search_splits(root: Path) -> SplitReaders:
    """Find the splits of the VOC files at any depth under `root`."""
    groups = defaultdict(list)
    for file in list_files(root, {".xml"}):
        groups[file.parent].append(file)
    files = [file for group in groups.values() if _has_voc_files(group) for file in group]
    return _build_readers(root, files) if files else {}


def _has_voc_files(files: list[Path]) -> bool:
    probed = files[:_MAX_PROBED_FILES]
    return any(common.read_root_tag(x) == "annotation" or b"<bndbox" in paths.read_header(x).lower() for x in probed)


def _build_readers(root: Path, files: list[Path]) -> SplitReaders:
    pairs = common.PairedFiles(root, partial(_read_record, paths.find_child(root, "JPEGImages", "images")), files)
    readers: SplitReaders = {name: partial(_read_listed_split, pairs, x) for name, x in _find_split_lists(root).items()}
    return readers or pairs.find_splits()


def _find_split_lists(root: Path) -> dict[str, list[Path]]:
    image_sets = paths.find_child(root, "ImageSets")
    if not image_sets:
        return {file.stem: [file] for file in paths.list_directory(root, ".txt") if _LIST_NAME.fullmatch(file.stem)}
    files = paths.list_directory(paths.find_child(image_sets, "Main") or image_sets, ".txt")
    if split_lists := {file.stem: [file] for file in files if not _is_class_list(file)}:
        return split_lists
    class_lists = defaultdict(list)  # VoTT writes only per-class lists: cat_train.txt, cat_val.txt, ...
    for file in files:
        class_lists[file.stem.rpartition("_")[2]].append(file)
    return class_lists


def _is_class_list(file: Path) -> bool:
    """Detect a list of VOC's classification task, such as cat_train.txt, whose lines all end with a presence flag."""
    try:
        return "_" in file.stem and all(_strip_flag(line) != line for _, line in paths.read_image_list(file))
    except DataError:
        return False


def _strip_flag(line: str) -> str:
    *name, flag = line.rsplit(maxsplit=1)
    return name[0] if name and flag in ("1", "0", "-1") else line


def _read_listed_split(pairs: common.PairedFiles, image_lists: list[Path]) -> Split:
    files_by_name = defaultdict(list)
    for file in pairs.files:
        path = file.relative_to(pairs.root).with_suffix("").as_posix()
        for name in (path, *paths.iter_subpaths(path)):
            files_by_name[paths.normalize_name(name)].append(file)

    files: dict[Path, str] = {}
    problems: list[Problem] = []
    for image_list in image_lists:
        for location, line in paths.read_image_list(image_list):
            name, matches = _match_list_entry(paths.normalize_separators(line), files_by_name)
            if len(matches) != 1:
                candidates = f"{format_truncated_list(matches, 2)} could each be the" if matches else "no"
                cause = f"{candidates} XML file for {line!r}. Add the file or its directory name, or remove the line."
            elif files.setdefault(matches[0], name) != name:
                cause = f"{line!r} and {files[matches[0]]!r} both resolve to {matches[0]}. Correct or remove one."
            else:
                continue
            problems.append(Problem(str(image_list), cause, place=location))
    split = pairs.read(image_lists[0], files, problems)
    return replace(split, label_files=[*split.label_files, *map(str, image_lists)])


def _match_list_entry(line: str, files_by_name: dict[str, list[Path]]) -> tuple[str, list[Path]]:
    """Return the name and the XML files for a line of the form NAME, NAME FLAG, IMAGE_PATH or IMAGE_PATH XML_PATH."""
    without_suffix = [str(path.parent / path.stem) for path in map(PurePosixPath, (line, line.split()[-1]))]
    for name in (line, _strip_flag(line), *without_suffix):
        for subpath in (name, *paths.iter_subpaths(name)):
            if files := files_by_name.get(paths.normalize_name(subpath)):
                return name, [file for file in files if file.stem == subpath.rpartition("/")[2]] or files
    return line, []


def _read_record(image_directory: Path | None, file: Path, images: list[Path], problems: list[Problem]) -> Record:
    root = common.read_xml(file)
    if root.tag != "annotation" and root.find(".//bndbox") is None:
        raise ValueError(f"not a Pascal VOC file: its root element is <{root.tag}>, expected <annotation>")
    if len(root.findall(".//annotation")) > 1:
        raise ValueError("it describes several images, but Pascal VOC has one file per image")
    width, height = (round(float(get_xml_text(root, f".//size/{side}", default="0"))) for side in ("width", "height"))

    # Matching by stem takes precedence, since <filename> goes stale when files are renamed.
    name = paths.normalize_separators(get_xml_text(root, ".//filename", default=f"{file.stem}.jpg")).rpartition("/")[2]
    expected = [directory / name for directory in (file.parent, image_directory or file.parent)]
    images = [image for image in images if image.name == name] or images or list(filter(is_file, expected)) or expected
    record = make_record(images[-1], file.stem, width, height)
    for index, node in enumerate(filter(_is_object, root.iter()), start=1):
        try:
            record["annotations"].append(_parse_object(node))
            if _parse_rotation(node):
                problems.append(Problem(str(file), "its box is rotated.", common.ROTATED_BOX_REPAIR, f"object {index}"))
        except ValueError as error:
            problems.append(Problem(str(file), f"{error}. Fix or remove it.", place=f"object {index}"))
    return record


def _is_object(node: Element) -> bool:
    """Detect an object node at any depth, since some tools wrap them in <objects> or <item>."""
    if node.find("bndbox") is not None:
        return node.tag != "part"  # a person's head, hands and feet
    return node.tag == "object" and node.find("item") is None and node.find("object") is None


def _parse_object(node: Element) -> common.Annotation:
    if len(node.findall("bndbox")) > 1:
        raise ValueError("it has several <bndbox> elements, expected one")
    x1, y1, x2, y2 = (float(get_xml_text(node, f"bndbox/{side}")) for side in ("xmin", "ymin", "xmax", "ymax"))
    box = [x1 - 1, y1 - 1, x2, y2]  # VOC coordinates are 1-based and inclusive
    if degrees := _parse_rotation(node):
        box = common.compute_rotated_bounds(box, degrees)
    extra = {"difficult": True} if get_xml_text(node, "difficult", default="0").lower() in ("1", "true") else {}
    return make_annotation(box, 0, name=get_xml_text(node, "name")) | extra


def _parse_rotation(node: Element) -> float:
    """Return CVAT's rotation attribute, in degrees."""
    return float(get_xml_text(node, "attributes/attribute[name='rotation']/value", default="0"))
