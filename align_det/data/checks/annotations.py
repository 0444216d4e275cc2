"""Validation of one split: verifies its images, repairs its boxes, and detects boxes in the wrong format."""

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from align_det.data.checks.problems import Problem
from align_det.data.datasets.split import Record, Split
from align_det.data.formats.paths import CaseInsensitiveResolver
from align_det.data.image_io import ExifHandling, ImageReadError, read_exif_handling, verify_image

MAX_BOXES_PER_IMAGE = 10_000
# Decoding up to these limits takes about two seconds. The remaining images get a header and end-marker check.
_MAX_DECODED_IMAGES, _MAX_DECODED_PIXELS = 2000, 500_000_000
_MAX_SAMPLED_IMAGES = 5000
_TOLERANCE = 1.0  # pixels by which a box may exceed its image unreported, since formats round differently
_MAX_TINY_SIDE = 2.0  # pixels
_CLIPPED, _EMPTY = "Boxes clipped to their image", "Empty boxes dropped"
_OUTSIDE, _REPEATED = "Boxes outside their image, dropped", "Duplicate boxes dropped"

# A decoder maps the two (N, 2) halves of the stored boxes to their top-left and bottom-right corners.
_CORNERS, _CORNER_AND_SIZE, _CENTER_AND_SIZE = "two corners", "a corner and a size", "a center and a size"
_BOX_DECODERS: dict[str, Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]] = {
    _CORNERS: lambda first, second: (first, second),
    _CORNER_AND_SIZE: lambda corner, size: (corner, corner + size),
    _CENTER_AND_SIZE: lambda center, size: (center - size / 2, center + size / 2),
}
# Another box mode is reported if nearly all boxes fit their images in it, while many do not in the expected mode.
_MIN_FIT_FRACTION, _MIN_OUT_OF_BOUNDS_FRACTION = 0.98, 0.1
_MIN_BOXES = 20  # distinct boxes, since a few can fit by chance. `_CORNERS` rarely does, and is exempt


def validate_split(split: Split, iter_records: Callable[[], Iterable[Record]], *, decode_all: bool = False) -> Split:
    """Return the split with its problems. Image sizes are filled in and boxes are repaired in place.

    Args:
        split: an unchecked split.
        iter_records: yields the records of all the dataset's splits. It is called only to resolve EXIF orientations.
        decode_all: decode every image, not only the first `_MAX_DECODED_IMAGES`.
    """
    problems, readable, handlings, num_pixels = [], [], set(), 0
    resolve_case = CaseInsensitiveResolver()
    for index, record in enumerate(split.records):
        decode = decode_all or (index < _MAX_DECODED_IMAGES and num_pixels < _MAX_DECODED_PIXELS)
        try:
            handlings.add(_verify_record(record, decode, resolve_case))
            num_pixels += record["width"] * record["height"]
            readable.append(record)
        except ImageReadError as error:
            problems.append(Problem(record["file_name"], error.cause))
        if len(record["annotations"]) > MAX_BOXES_PER_IMAGE:
            cause = f"has more than the limit of {MAX_BOXES_PER_IMAGE:,} boxes. Split it into tiles."
            problems.append(Problem(record["file_name"], cause))
    if handlings & {ExifHandling.IGNORED, ExifHandling.AMBIGUOUS}:
        problems += _resolve_exif_handling(split, iter_records())
    if split.format != "crowdhuman":  # its full-body boxes exceed the image, and its metric clips them itself
        problems += check_box_format(split, readable) or [x for record in readable for x in repair_boxes(record)]
    return split.with_problems(problems)


def find_repeated_entries(split: Split) -> list[Problem]:
    """Find images that are listed twice. Each entry would turn the objects that it omits into background."""
    ids, files, problems = set(), set(), []
    for record in split.records:
        file = record["file_name"]
        # A registered dataset may repeat an image on purpose.
        if record["image_id"] in ids or (file in files and split.format != "detectron2"):
            raw_path = split.fallback_paths.get(file)
            detail = f", once as {raw_path!r}, which does not exist" if raw_path else ""
            cause = f"{split.origin} lists it twice{detail}. Correct the paths, or merge the entries."
            problems.append(Problem(file, cause))
        ids.add(record["image_id"])
        files.add(file)
    return problems


def repair_boxes(record: Record) -> list[Problem]:
    """Clip the record's boxes to the image, and drop empty and duplicate ones, in place."""
    file, width, height = record["file_name"], record["width"], record["height"]
    kept: list[dict] = []
    problems: list[Problem] = []
    left_edges = set()
    for annotation in record["annotations"]:
        x1, y1, x2, y2 = box = annotation["bbox"]
        if not (0 <= x1 < x2 <= width and 0 <= y1 < y2 <= height):
            clipped = [max(x1, 0.0), max(y1, 0.0), min(x2, float(width)), min(y2, float(height))]
            if clipped[0] >= clipped[2] or clipped[1] >= clipped[3]:
                cause, repair = ("is empty", _EMPTY) if x1 == x2 or y1 == y2 else ("is outside the image", _OUTSIDE)
                problems.append(Problem(file, f"{_format_box(box)} {cause}.", repair))
                continue
            if any(abs(new - old) > _TOLERANCE for new, old in zip(clipped, box, strict=True)):
                problems.append(Problem(file, f"{_format_box(box)} exceeds the {width}x{height} image.", _CLIPPED))
                annotation["bbox"] = clipped
        if x1 in left_edges and annotation in kept:  # the set lookup avoids most linear scans
            location = f"object {len(kept) + len(problems) + 1}"
            problems.append(Problem(file, f"{_format_box(box)} is a duplicate.", _REPEATED, location))
            continue
        left_edges.add(x1)
        kept.append(annotation)
    record["annotations"] = kept
    return problems


def find_tiny_boxes(split: Split) -> list[Problem]:
    """Report tiny boxes. They are kept, since they may be distant objects as well as accidental clicks."""
    problems = []
    for record in split.records:
        for annotation in record["annotations"]:
            x1, y1, x2, y2 = box = annotation["bbox"]
            if x2 - x1 <= _MAX_TINY_SIDE or y2 - y1 <= _MAX_TINY_SIDE:
                cause = f"{_format_box(box)} is only {x2 - x1:.3g}x{y2 - y1:.3g} pixels."
                problems.append(Problem(record["file_name"], cause, "Tiny boxes (a side of at most 2 pixels), kept"))
    return problems


def check_box_format(split: Split, records: list[Record]) -> list[Problem]:
    """Detect boxes in the wrong mode, scale or unit. A few outliers are repairable; many indicate such an error."""
    stride = len(records) // _MAX_SAMPLED_IMAGES + 1
    sample = records[::stride]
    rows = [(*x["bbox"], r["width"], r["height"], x.get("area", 0)) for r in sample for x in r["annotations"]]
    if not rows:
        return []
    starts, ends, image_sizes, areas = np.split(np.array(rows, dtype=float), [2, 4, 6], axis=1)
    if cause := _detect_box_mode_mismatch(split.format, starts, ends, image_sizes, areas[:, 0]):
        return [Problem(split.origin, cause)]
    num_outside = int(((starts >= image_sizes) | (ends <= 0)).any(1).sum())
    if num_outside > max(2, len(rows) / 5):
        return [Problem(split.origin, f"{num_outside * stride} boxes are outside their images. Were these resized?")]
    if len(rows) > 2 and ends.max() <= 2:
        return [Problem(split.origin, "its boxes are normalized, but this format expects pixels. Convert them.")]
    return []


def _detect_box_mode_mismatch(
    format_name: str, starts: np.ndarray, ends: np.ndarray, image_sizes: np.ndarray, areas: np.ndarray
) -> str | None:
    if format_name not in ("coco", "detectron2", "yolo"):
        return None
    expected_mode = _CENTER_AND_SIZE if format_name == "yolo" else _CORNER_AND_SIZE
    first, second = (starts + ends) / 2 if format_name == "yolo" else starts, ends - starts
    num_out_of_bounds = int((~_are_inside_image(starts, ends, image_sizes)).sum())
    for mode, decode in _BOX_DECODERS.items():
        if mode == expected_mode or _are_inside_image(*decode(first, second), image_sizes).mean() < _MIN_FIT_FRACTION:
            continue
        has_enough_boxes = mode == _CORNERS or len(np.unique(starts, axis=0)) >= _MIN_BOXES
        if has_enough_boxes and num_out_of_bounds >= max(2, _MIN_OUT_OF_BOUNDS_FRACTION * len(starts)):
            evidence = f"{num_out_of_bounds} of {len(starts)} exceed their images, but fit when read as {mode}"
        elif mode == _CORNERS and _match_areas(second - first, areas) and not _match_areas(second, areas):
            evidence = f'their "area" values match {mode}'
        else:
            continue
        return f"its boxes seem to be {mode}, but this format expects {expected_mode}: {evidence}. Convert them."
    return None


def _are_inside_image(starts: np.ndarray, ends: np.ndarray, image_sizes: np.ndarray) -> np.ndarray:
    return ((starts >= -_TOLERANCE) & (starts <= ends) & (ends <= image_sizes + _TOLERANCE)).all(1)


def _match_areas(box_sizes: np.ndarray, areas: np.ndarray) -> bool:
    return bool(((areas > 0) & np.isclose(box_sizes.prod(1), areas, rtol=0.01)).mean() >= _MIN_FIT_FRACTION)


def _format_box(box: list[float]) -> str:
    return "box [{:g}, {:g}, {:g}, {:g}]".format(*box)


def _verify_record(record: Record, decode: bool, resolve_case: CaseInsensitiveResolver) -> ExifHandling | None:
    size = record["width"], record["height"]
    try:
        size, handling = verify_image(record["file_name"], size, decode=decode)
    except ImageReadError:
        resolved = resolve_case(Path(record["file_name"]))
        if resolved is None or resolved == Path(record["file_name"]):
            raise
        record["file_name"] = str(resolved)
        size, handling = verify_image(record["file_name"], size, decode=decode)
    record["width"], record["height"] = size
    return handling


def _resolve_exif_handling(split: Split, all_records: Iterable[Record]) -> list[Problem]:
    """Infer from the images rotated by 90 degrees whether the labeling tool applied EXIF orientation to all or none."""
    handlings = {x["file_name"]: read_exif_handling(x["file_name"], (x["width"], x["height"])) for x in all_records}
    examples = {handling: file for file, handling in handlings.items()}
    if ExifHandling.IGNORED not in examples:
        return []
    problems = []
    for record in split.records:
        file, handling = record["file_name"], handlings.get(record["file_name"])
        if handling == ExifHandling.AMBIGUOUS and ExifHandling.APPLIED in examples:
            cause = (
                f"has an EXIF orientation, which the labels apply in {examples[ExifHandling.APPLIED]} but ignore in "
                f"{examples[ExifHandling.IGNORED]}. Save it as it was labeled, without the EXIF tag."
            )
            problems.append(Problem(file, cause))
        elif handling in (ExifHandling.AMBIGUOUS, ExifHandling.IGNORED):
            record["follow_exif"] = False
            cause = f"the labels have the unrotated size of {examples[ExifHandling.IGNORED]}."
            problems.append(Problem(file, cause, "Images whose labels ignore their EXIF rotation, read unrotated"))
    return problems
