"""Split and image discovery for YOLO and Darknet datasets."""

import os
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from align_det.data.checks.problems import DataError, Problem
from align_det.data.datasets.split import Split, SplitReaders, infer_roles
from align_det.data.formats import paths
from align_det.data.formats.common import find_split_name, get_default_split_name
from align_det.data.formats.yolo_config import YoloConfig, is_class_list, is_yolo_config, read_yolo_config
from align_det.data.formats.yolo_labels import read_yolo_labels
from align_det.data.image_io import IMAGE_SUFFIXES, find_images
from align_det.errors import UserError
from align_det.utils.file_io import list_files
from align_det.utils.text import format_truncated_list

UNUSED_REASONS = "they are in no split's directories or image lists", "their images are missing, or in no split"


@dataclass(frozen=True)
class _SplitEntry:
    """A directory, image list or image that a YOLO config assigns to a split."""

    raw_path: str
    path: Path | None  # None if it was not found
    is_fallback: bool = False


def find_splits(source: Path) -> SplitReaders:
    """Find the splits of a YOLO config, of a directory with one, or of images/ and labels/ with a classes.txt."""
    files = [source] if source.is_file() else paths.list_directory(source, ".yaml", ".yml")
    if config_files := list(filter(is_yolo_config, files)):
        return _find_configured_splits(source, config_files)
    images, labels = paths.find_child(source, "images"), paths.find_child(source, "labels")
    is_standard = images and labels and any(paths.find_child(x, "classes.txt") for x in (source, labels))
    return search_splits(source) if is_standard else {}


def search_splits(root: Path) -> SplitReaders:
    """Find the splits of a Darknet dataset, or of any tree of images and labels that has a class list."""
    if config_files := list(filter(is_yolo_config, paths.list_directory(root, ".data"))):
        return _find_configured_splits(root, config_files)
    files = list_files(root, {".txt", ".names", ".labels"})
    class_lists = list(filter(is_class_list, files))
    if not class_lists or len(class_lists) == len(files):
        return {}
    splits = _infer_splits(root)
    return {name: partial(_read_inferred_split, root, name, sources, class_lists) for name, sources in splits.items()}


def _infer_splits(root: Path) -> dict[str, list[Path]]:
    """Map each split name to its image list, or else to its images."""
    image_lists = [x for x in paths.list_directory(root, ".txt") if infer_roles(x.stem) and _is_image_list(x)]
    if image_lists:
        return {file.stem: [file] for file in image_lists}
    groups, get_split_name = defaultdict(list), cache(partial(find_split_name, root))
    for image in find_images(paths.find_child(root, "images", "JPEGImages") or root):
        groups[get_split_name(image.parent)].append(image)
    return {name or get_default_split_name(groups): images for name, images in groups.items()}


def _is_image_list(file: Path) -> bool:
    first_line = paths.read_header(file).decode("utf-8-sig", "replace").strip().partition("\n")[0]
    return first_line.strip().lower().endswith(tuple(IMAGE_SUFFIXES))


def _read_inferred_split(root: Path, name: str, sources: list[Path], class_lists: list[Path]) -> Split:
    # LabelImg writes a classes.txt into every directory that it labels, and they can differ.
    roles = infer_roles(name)
    split_lists = [x for x in class_lists if roles and infer_roles(find_split_name(root, x.parent) or "") == roles]
    shared_lists = [file for file in class_lists if not find_split_name(root, file.parent)]
    first, *others = map(read_yolo_config, split_lists or shared_lists or class_lists)
    if conflicts := [other.file for other in others if other.classes != first.classes]:
        cause = f"lists different classes than {conflicts[0]}. Use the class ids of one list, and remove the other."
        raise DataError([Problem(str(first.file), cause)])
    split = _read_split(f"{root} ({name})", sources, first, root)
    return replace(split, label_files=[*split.label_files, *(str(other.file) for other in others)])


def _find_configured_splits(source: Path, files: list[Path]) -> SplitReaders:
    if len(files) > 1:
        raise UserError(f"{source}: has several YOLO configs ({format_truncated_list(files)}). Pass one to --data.")
    config, resolve_case = read_yolo_config(files[0]), paths.CaseInsensitiveResolver()
    base = resolve_case(config.file.parent / paths.normalize_separators(config.base))
    splits = {
        name: [_resolve_entry(config, base, raw_path, resolve_case) for raw_path in raw_paths]
        for name, raw_paths in config.entries.items()
    }
    _check_fallback_collisions(config.file, [entry for entries in splits.values() for entry in entries])

    def get_real_paths(name: str) -> set[str]:
        return {os.path.realpath(x.path) if x.path else x.raw_path for x in splits.get(name, [])}

    def is_real(name: str) -> bool:
        if infer_roles(name) == {"val"}:
            return get_real_paths(name) != get_real_paths("train")  # a copy of the training paths is a placeholder
        return name != "test" or any(entry.path for entry in splits[name])  # exports list "test" even if it is absent

    root = paths.normalize_path(base or config.file.parent)
    return {name: partial(_read_configured_split, config, root, name, x) for name, x in splits.items() if is_real(name)}


def _resolve_entry(
    config: YoloConfig, base: Path | None, raw_path: str, resolve_case: paths.CaseInsensitiveResolver
) -> _SplitEntry:
    """Resolve a path, falling back to subpaths: for other machines' paths, and for the spurious "../" of exports."""
    directory, path = config.file.parent, paths.normalize_separators(raw_path)
    full_path = Path(paths.normalize_separators(config.base), path).as_posix()
    if resolved := resolve_case(directory / full_path):
        return _SplitEntry(full_path, paths.normalize_path(resolved))
    is_external_base = base and not directory.resolve().is_relative_to(base.resolve())
    candidates = [base / subpath for subpath in paths.iter_subpaths(path)] if base else []
    candidates += [] if is_external_base else [directory / subpath for subpath in paths.iter_subpaths(full_path)]
    if len(Path(path).parts) > 1:  # a bare images/ would contain every split
        candidates = [x for x in candidates if x.name != "images" or not _has_split_directories(x)]
    resolved = next(filter(None, map(resolve_case, candidates)), None)
    return _SplitEntry(full_path, resolved and paths.normalize_path(resolved), is_fallback=True)


def _has_split_directories(directory: Path) -> bool:
    return any(infer_roles(subdirectory.name) for subdirectory in paths.list_subdirectories(directory))


def _check_fallback_collisions(file: Path, entries: list[_SplitEntry]) -> None:
    groups = defaultdict(list)
    for entry in entries:
        if entry.path:
            groups[os.path.realpath(entry.path)].append(entry)
    for group in groups.values():
        fallback = next((entry for entry in group if entry.is_fallback), None)
        other = next((entry for entry in group if fallback and entry.raw_path != fallback.raw_path), None)
        if fallback and other:
            cause = f"{fallback.raw_path!r} does not exist, and {other.raw_path!r} already resolves to {fallback.path}."
            raise DataError([Problem(str(file), f"{cause} Correct the nonexistent path.")])


def _read_configured_split(config: YoloConfig, root: Path, name: str, entries: list[_SplitEntry]) -> Split:
    file, sources, problems = config.file, [], list(config.problems)
    for entry in entries:
        if entry.path is None:
            remedy = "Correct that path" + (", or remove it to use a holdout" if "val" in infer_roles(name) else "")
            raise DataError([Problem(str(file), f"found no {entry.raw_path!r} under {root}. {remedy}.")])
        if entry.is_fallback:
            cause = f"{entry.raw_path!r} does not exist, so {entry.path} is read."
            problems.append(Problem(str(file), cause, paths.FALLBACK_PATH_REPAIR, place=name))
        sources.append(entry.path)
    return _read_split(f"{file} ({name})", sources, config, root).with_problems(problems)


def _read_split(origin: str, sources: list[Path], config: YoloConfig, root: Path) -> Split:
    """Read the images of `sources`, each of which is a directory, an image or an image list."""
    images: dict[Path, str] = {}  # resolved path -> path as written
    image_lists, fallback_paths, problems = [], dict[str, str](), list[Problem]()
    for source in sources:
        if source.is_dir():
            images |= {image: str(image) for image in find_images(source)}
        elif source.name.lower().endswith(tuple(IMAGE_SUFFIXES)):
            images[source] = str(source)
        else:
            finder = paths.ImageFinder([source.parent, root], [root, source.parent])
            for location, line in paths.read_image_list(source):
                file, raw_path = finder.find(line), paths.normalize_separators(line)
                previous = images.setdefault(paths.normalize_path(Path(file)), raw_path)
                if previous != raw_path and file in finder.fallback_paths:
                    cause = f"{line!r} and {previous!r} both resolve to {file}. Correct or remove one."
                    problems.append(Problem(str(source), cause, place=location))
            image_lists.append(source)
            fallback_paths |= finder.fallback_paths
            problems += finder.get_problems(source)
    split = read_yolo_labels(origin, list(images), config).with_problems(problems)
    files = map(str, filter(None, [*image_lists, config.file, config.class_list]))
    return replace(split, label_files=[*split.label_files, *files], fallback_paths=fallback_paths)
