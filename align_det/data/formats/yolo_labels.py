"""Reader for YOLO label files. A long row is either a polygon, or a box followed by keypoints or scores."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from align_det.data.checks.duplicates import have_same_pixels
from align_det.data.checks.problems import Problem
from align_det.data.datasets.split import Record, Split, make_annotation, make_record
from align_det.data.formats import paths
from align_det.data.formats.common import Annotation, compute_bounding_box, ensure_unique_ids, make_unlabeled_problem
from align_det.data.formats.yolo_config import YoloConfig, is_class_list
from align_det.data.image_io import IMAGE_SUFFIXES, UNSUPPORTED_SUFFIXES, ImageReadError, read_image_size

_MAX_NORMALIZED_COORDINATE = 2.0  # a box may exceed its image, but larger values must be pixels
_TOLERANCE = 0.02  # normalized distance by which a box may exceed its image, and a keypoint its box
_MIN_FIT_FRACTION = 0.9  # of the rows, for a row format to be plausible
_VISIBILITIES = {0, 1, 2}


@dataclass(frozen=True, slots=True)
class _Row:
    record: Record
    file: str
    location: str
    class_id: int
    values: list[float]


def read_yolo_labels(origin: str, images: list[Path], config: YoloConfig) -> Split:
    problems: list[Problem] = []
    files, unlabeled = _match_label_files(images, problems)
    records: list[Record] = []
    rows: list[_Row] = []
    for image, file in files.items():
        try:
            record = make_record(image, image.stem, *read_image_size(image))
            lines = paths.enumerate_lines(paths.read_text(file)) if file else []
        except ImageReadError as error:
            problems.append(Problem(str(image), error.cause))
        except ValueError as error:
            problems.append(Problem(str(file), f"{error}. Save it again."))
        else:
            records.append(record)
            for location, line in lines:
                try:
                    rows.append(_Row(record, str(file), location, *_parse_row(line, config)))
                except ValueError as error:
                    problems.append(Problem(str(file), str(error), place=location))
    problems += _add_annotations(rows, config)
    return Split(
        origin,
        config.classes,
        ensure_unique_ids(records),
        problems=problems,
        label_files=[str(file) for file in files.values() if file],
        unlabeled_directories=unlabeled,
    )


def _parse_row(line: str, config: YoloConfig) -> tuple[int, list[float]]:
    fields = line.split()
    try:
        class_id, *values = map(float, fields)
    except ValueError:
        raise ValueError("expected space-separated numbers: class x y width height.") from None
    if not (class_id.is_integer() and 0 <= class_id < len(config.classes)):
        names_file = config.class_list or config.file
        target = '"names"' if names_file.suffix.lower() in (".yaml", ".yml") else "that file"
        cause = f"class {fields[0]}, but {names_file.name} names {len(config.classes)} classes."
        raise ValueError(f"{cause} Add it to {target}, or fix the label.")
    return int(class_id), values


def _add_annotations(rows: list[_Row], config: YoloConfig) -> list[Problem]:
    """Append each row's annotation to its record. One row format is inferred for all long rows of the split."""
    long_rows = [row for row in rows if len(row.values) > 5]
    row_format, problems = config.long_row_format, []
    if long_rows and row_format is None:
        file, location, count = long_rows[0].file, long_rows[0].location, len(long_rows)
        if _have_visibility_flags([row.values for row in long_rows]):
            row_format = "keypoints"
            cause = f"{count} rows, including this one, are a box followed by keypoints."
            problems.append(Problem(file, cause, "Rows with keypoints, read as boxes", location, count))
        elif _could_start_with_boxes([row.values for row in long_rows]):
            row_format = "keypoints"
            cause = (
                "could be a polygon, or a box followed by keypoints or a confidence. In data.yaml, set "
                '"task: segment" for polygons, or "kpt_shape" to read only the boxes.'
            )
            problems.append(Problem(file, cause, place=location))
    for row in rows:
        try:
            # A visibility flag of 2 identifies keypoints even among polygons, whose coordinates never reach 2.
            has_keypoints = row_format == "keypoints" or (2 in row.values[6::3] and row_format is None)
            values = row.values[:4] if has_keypoints else row.values
            row.record["annotations"].append(_build_annotation(row.class_id, values, row.record))
        except ValueError as error:
            problems.append(Problem(row.file, str(error), place=row.location))
    return problems


def _have_visibility_flags(rows: list[list[float]]) -> bool:
    """Return whether every third value after the box is 0, 1 or 2, which is rare for a polygon coordinate."""
    if not all(len(values) % 3 == 1 and _VISIBILITIES.issuperset(values[6::3]) for values in rows):
        return False
    return any(2 in values[6::3] for values in rows) or all(_is_box_with_keypoints(values, 3) for values in rows)


def _could_start_with_boxes(rows: list[list[float]]) -> bool:
    """Rule out polygons: they vary in length, are rotated rectangles, or do not start with a box around the rest."""
    length = len(rows[0])
    if any(len(values) != length for values in rows) or length % 2 or all(map(_is_parallelogram, rows)):
        return False
    # Keypoints have 2 or 3 values, and a confidence may follow. Two values alone may be a confidence and a track id.
    layouts = [(stride, end) for stride in (2, 3) for end in (length, length - 1) if (end - 4) % stride == 0]
    layouts += [(2, 4)] if length == 6 else []
    counts = (sum(_is_box_with_keypoints(values[:end], stride) for values in rows) for stride, end in layouts)
    return max(counts) >= _MIN_FIT_FRACTION * len(rows)


def _is_box_with_keypoints(values: list[float], stride: int) -> bool:
    """Return whether `values[:4]` is a box inside the image that contains the remaining points, except (0, 0)."""
    x, y, width, height = values[:4]
    is_in_image = min(x - width / 2, y - height / 2, 1 - x - width / 2, 1 - y - height / 2) >= -_TOLERANCE
    points = [point for point in zip(values[4::stride], values[5::stride], strict=True) if point != (0, 0)]
    max_dx, max_dy = width / 2 + _TOLERANCE, height / 2 + _TOLERANCE
    return is_in_image and all(abs(px - x) <= max_dx and abs(py - y) <= max_dy for px, py in points)


def _is_parallelogram(values: list[float]) -> bool:
    return len(values) == 8 and all(abs(a + c - b - d) < _TOLERANCE / 4 for a, b, c, d in (values[::2], values[1::2]))


def _build_annotation(class_id: int, values: list[float], record: Record) -> Annotation:
    is_box = len(values) == 4
    if not (is_box or (len(values) >= 6 and len(values) % 2 == 0)):
        raise ValueError(
            f"has {len(values) + 1} numbers, expected a class id followed by x y width height or by a polygon. "
            'Remove any confidence. For keypoints, set "kpt_shape" in data.yaml.'
        )
    if not all(abs(value) <= _MAX_NORMALIZED_COORDINATE for value in values):
        raise ValueError("its coordinates are not finite and normalized to [0, 1]. Divide pixels by the image size.")
    if is_box:
        x, y, width, height = values
        values = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    # Rounding recovers the original pixel coordinates.
    points = [round(value * record["height" if axis % 2 else "width"], 2) for axis, value in enumerate(values)]
    try:
        if is_box:
            return make_annotation(points, class_id)
        return make_annotation(compute_bounding_box(points), class_id, segmentation=[points])
    except ValueError as error:
        raise ValueError(f"{error}. Fix or remove it.") from None


def _match_label_files(images: list[Path], problems: list[Problem]) -> tuple[dict[Path, Path | None], list[Problem]]:
    """Return each image's label file (None for a background image), and a problem per unlabeled directory."""
    groups = defaultdict(list)
    for image in images:
        groups[image.parent].append(image)
    files: dict[Path, Path | None] = {}
    owners: dict[Path, Path] = {}  # label file -> first image that matched it
    unlabeled, resolve_case = [], paths.CaseInsensitiveResolver()
    for directory, group in groups.items():
        candidates = list(_iter_label_directories(directory))
        stems = {image.stem for image in paths.list_directory(directory, *IMAGE_SUFFIXES, *UNSUPPORTED_SUFFIXES)}
        listings = [_index_label_files(candidate) for candidate in filter(None, map(resolve_case, candidates))]
        labels = next((x for x in listings if any(paths.find_by_stem(x, stem) for stem in stems)), {})
        if stems and not labels:
            other = next((file for listing in listings for file in listing.values()), None)
            reason = f"there is no {candidates[0] / group[0].stem}.txt or equivalent"
            reason += f", only names such as {other.name}" if other else ""
            unlabeled.append(make_unlabeled_problem(directory, len(group), reason))
        problems += _check_name_mismatch(labels, stems)
        for image in group:
            file = paths.find_by_stem(labels, image.stem)
            if file and owners.setdefault(file, image) != image:
                problems.append(_make_label_conflict_problem(image, owners[file], file))
            else:
                files[image] = file
    return files, unlabeled


def _iter_label_directories(image_directory: Path) -> Iterator[Path]:
    """Yield the path with labels/ in place of images/ (innermost first), then the directory, then its labels/."""
    for directory in (image_directory, *image_directory.parents):
        if directory.name.lower() in ("images", "jpegimages"):
            yield directory.parent / "labels" / image_directory.relative_to(directory)
    yield image_directory
    yield image_directory / "labels"


def _index_label_files(directory: Path) -> dict[str, Path]:
    return {stem: file for stem, file in paths.index_by_stem(directory, {".txt"}).items() if not is_class_list(file)}


def _check_name_mismatch(labels: dict[str, Path], stems: set[str]) -> list[Problem]:
    """Report misnamed labels if most files on both sides are unmatched. Otherwise, unmatched images are background."""
    used = {paths.find_by_stem(labels, stem) for stem in stems}
    orphans = sorted(set(labels.values()) - used)
    unlabeled = sorted(stem for stem in stems if not paths.find_by_stem(labels, stem))
    if min(len(orphans), len(unlabeled)) <= len(used - {None}):
        return []
    cause = (
        f"{len(orphans)} of its label files have no image, such as {orphans[0].name}, and {len(unlabeled)} images have "
        f"no label file, such as {unlabeled[0]}. Name each label file after its image."
    )
    return [Problem(str(orphans[0].parent), cause)]


def _make_label_conflict_problem(image: Path, owner: Path, file: Path) -> Problem:
    if have_same_pixels(str(image), str(owner)):
        return Problem(str(image), f"is a duplicate of {owner.name}.", "Duplicates of a labeled image, not used")
    return Problem(str(image), f"{file} matches both it and {owner.name}. Rename or remove one.")
