"""Duplicate image detection: identical files, recompressed or resized images, and Roboflow augmentations."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from hashlib import file_digest
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from align_det.data.datasets.split import Record
from align_det.data.image_io import ImageReadError, read_image_size, read_thumbnail

_ROBOFLOW_NAME = re.compile(r"(.+?)(?:_(?:jpe?g|png|bmp|webp|tiff?))?\.rf\.[0-9a-z]+", re.IGNORECASE)
_MAX_AUGMENTED_COPIES = 50  # Roboflow generates fewer, so a larger group is different uploads with one name
# Up to these limits, all pairs of images are compared. Beyond them, only pairs with the same name or boxes are.
_MAX_COMPARED_FILES, _MAX_COMPARED_BYTES = 20_000, 500 * 2**20
_MAX_CANDIDATES = 4  # more matches than this indicate a shared scene, such as the frames of a static camera
_THUMBNAIL_SIZE = 8, 8
_MAX_THUMBNAIL_DISTANCE = 6  # RMS difference, in 8-bit levels
_MAX_COLOR_SHIFT = 4  # difference of a channel's mean, in 8-bit levels
# (block size in pixels, tolerance in gray levels). JPEG at quality 30 stays within `_RECOMPRESSED`.
_RECOMPRESSED, _RESIZED = (4, 12), (8, 25)


def find_duplicates(records: Sequence[Record], originals: Sequence[Record]) -> dict[str, str]:
    """Map each file of `records` that duplicates an image of `originals` to that image's file."""
    files, others = ([record["file_name"] for record in group] for group in (records, originals))
    duplicates = dict(find_identical_files(files, others))
    if len(duplicates) == len(files):
        return duplicates
    sources, by_source = find_roboflow_sources(files), {x: file for file, x in find_roboflow_sources(others).items()}
    duplicates = {file: by_source[source] for file, source in sources.items() if source in by_source} | duplicates

    candidates = [*_pair_by_key(_get_name_key, records, originals), *_pair_by_key(_compute_box_key, records, originals)]
    if _can_compare_all([*files, *others]):
        thumbnails = _read_thumbnails([*files, *others])
        candidates += _find_near_duplicates(files, others, thumbnails)
    else:
        thumbnails = _read_thumbnails(file for pair in candidates for file in pair)
    for file, original in dict.fromkeys(candidates):
        if file not in duplicates and file in thumbnails and original in thumbnails:
            squared_distance = np.square(thumbnails[file] - thumbnails[original]).mean()
            if squared_distance <= _MAX_THUMBNAIL_DISTANCE**2 and have_same_pixels(file, original):
                duplicates[file] = original
    return duplicates


def find_roboflow_sources(files: Sequence[str]) -> dict[str, str]:
    """Map each Roboflow file to the name of its source image, of which it may be a flip, crop or color jitter."""
    groups = defaultdict(list)
    for file in files:
        if ".rf." in file and (match := _ROBOFLOW_NAME.match(Path(file).name)):
            groups[match[1]].append(file)
    return {file: source for source, group in groups.items() if len(group) <= _MAX_AUGMENTED_COPIES for file in group}


def find_identical_files(files: Sequence[str], others: Sequence[str]) -> list[tuple[str, str]]:
    """Return the (file, other) pairs with identical bytes. Only files with matching sizes are hashed."""
    digests: dict[tuple[int, int], bytes] = {}
    stat = cache(os.stat)

    def compute_digest(file: str) -> bytes:
        inode = stat(file).st_dev, stat(file).st_ino
        if inode not in digests:
            with Path(file).open("rb") as stream:
                digests[inode] = file_digest(stream, "sha256").digest()
        return digests[inode]

    pairs: list[tuple[str, str]] = []
    for key_function in (lambda file: stat(file).st_size, compute_digest):
        file_keys, other_keys = _compute_keys(files, key_function), _compute_keys(others, key_function)
        others_by_key, used_keys = {key: file for file, key in other_keys.items()}, set(file_keys.values())
        pairs = [(file, others_by_key[key]) for file, key in file_keys.items() if key in others_by_key]
        files, others = [file for file, _ in pairs], [file for file, key in other_keys.items() if key in used_keys]
    return pairs


def have_same_pixels(first: str, second: str) -> bool:
    """Compare two images block by block, tolerating recompression and resizing but not a moved object."""
    try:
        sizes = read_image_size(first), read_image_size(second)
        block_size, tolerance = _RECOMPRESSED if sizes[0] == sizes[1] else _RESIZED
        columns, rows = (max(1, min(sides) // block_size) for sides in zip(*sizes, strict=True))
        difference = read_thumbnail(first, (columns, rows)).astype(np.float32) - read_thumbnail(second, (columns, rows))
    except ImageReadError:
        return False
    # JPEG stores chroma far more coarsely than luma, so color is compared only as a global mean.
    luma, color = cv2.cvtColor(difference, cv2.COLOR_RGB2GRAY), difference.mean((0, 1))
    return bool(np.abs(luma).max() <= tolerance and np.abs(color).max() <= _MAX_COLOR_SHIFT)


def _pair_by_key(
    key_function: Callable[[Record], Hashable], records: Sequence[Record], originals: Sequence[Record]
) -> Iterator[tuple[str, str]]:
    groups = defaultdict(list)
    for record in records:
        groups[key_function(record)].append(record["file_name"])
    groups.pop(None, None)
    for original in originals:
        group = groups.get(key_function(original), [])
        if len(group) <= _MAX_CANDIDATES:
            yield from ((file, original["file_name"]) for file in group)


def _get_name_key(record: Record) -> str:
    name = record["file_name"].rpartition("/")[2]
    match = ".rf." in name and _ROBOFLOW_NAME.match(name)
    return (match[1] if match else name.rpartition(".")[0]).casefold()


def _compute_box_key(record: Record) -> Hashable:
    """Return the box count and the mean box in percent of the image size, which resizing and renaming preserve."""
    boxes, size = [annotation["bbox"] for annotation in record["annotations"]], (record["width"], record["height"])
    if not (boxes and all(size)):
        return None
    sums = map(sum, zip(*boxes, strict=True))
    return len(boxes), *(round(100 * x / len(boxes) / side, 0) for x, side in zip(sums, size * 2, strict=True))


def _can_compare_all(files: Sequence[str]) -> bool:
    if len(files) > _MAX_COMPARED_FILES:
        return False
    return sum(_compute_keys(files, os.path.getsize).values()) <= _MAX_COMPARED_BYTES


def _read_thumbnails(files: Iterable[str]) -> dict[str, np.ndarray]:
    thumbnails = {}

    def add_thumbnail(file: str) -> None:
        with suppress(ImageReadError):  # `validate_split` reports it
            thumbnails[file] = read_thumbnail(file, _THUMBNAIL_SIZE).ravel().astype(np.float32)

    with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as executor:
        list(executor.map(add_thumbnail, set(files)))
    return thumbnails


def _find_near_duplicates(
    files: list[str], others: list[str], thumbnails: dict[str, np.ndarray]
) -> Iterator[tuple[str, str]]:
    files = [file for file in files if file in thumbnails]
    if not files:
        return
    matrix = np.stack([thumbnails[file] for file in files])
    squared_norms = np.square(matrix).sum(1)
    for other in filter(thumbnails.__contains__, others):
        thumbnail = thumbnails[other]
        squared_distances = (squared_norms - 2 * (matrix @ thumbnail) + thumbnail @ thumbnail) / thumbnail.size
        indices = np.flatnonzero(squared_distances <= _MAX_THUMBNAIL_DISTANCE**2)
        if len(indices) <= _MAX_CANDIDATES:
            yield from ((files[index], other) for index in indices)


def _compute_keys(files: Sequence[str], key_function: Callable[[str], Any]) -> dict[str, Any]:
    keys = {}
    for file in files:
        with suppress(OSError, ValueError):  # `validate_split` reports it
            keys[file] = key_function(file)
    return keys
