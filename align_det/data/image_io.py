"""Decode images of any bit depth, color mode and EXIF orientation to 8-bit RGB."""

import io
import math
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import Enum, auto
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self

import cv2
import imagesize
import numpy as np
from PIL import ExifTags, Image, ImageOps, ImageSequence, features
from PIL.TiffImagePlugin import TiffImageFile

from align_det.errors import UserError
from align_det.utils.file_io import list_files

# The value that maps to 255 in an image of more than 8 bits. "auto" estimates it per image. "legacy" matches the
# training of checkpoints that store no white level: the full 16-bit range, with the alpha channel dropped.
WhiteLevel = float | Literal["auto", "legacy"]
EncodedImage = bytes | bytearray | memoryview | io.BufferedIOBase
ImageInput = str | PathLike | EncodedImage | Image.Image | np.ndarray

_JPEG_SUFFIXES = (".jfif", ".jpe", ".jpeg", ".jpg", ".mpo")
IMAGE_SUFFIXES = {
    *_JPEG_SUFFIXES,
    *(".avif", ".bmp", ".gif", ".j2k", ".jp2", ".jpf", ".jpx", ".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tga"),
    *(".tif", ".tiff", ".webp"),
}
UNSUPPORTED_SUFFIXES = {".arw", ".cr2", ".cr3", ".dcm", ".dng", ".exr", ".heic", ".heif", ".jxl", ".nef", ".svg"}
READ_OPTION_KEYS = ("white_level", "follow_exif")  # optional keys of a record, which `read_record` applies
MAX_PIXELS = 150_000_000

_BIT_DEPTHS = (8, 10, 12, 14, 16)
_MAX_NORMALIZED_VALUE = 1.5  # floats up to this are normalized to [0, 1], with overshoot from resampling
_OUTLIER_FRACTION = 1e-4  # of the pixels, which may be hot or overshoot further
_MAX_WHITE_LEVEL_SAMPLES = 100
_BACKGROUND_LEVELS = (255, 0, 128)
_MIN_CONTRAST = 48  # gray levels between the foreground and the background
_END_MARKERS = (b"\xff\xd9", b"IEND\xaeB`\x82")  # JPEG, PNG
_THUMBNAIL_OR_MASK = 0b101  # bits of a TIFF page's NewSubfileType


class ImageReadError(UserError):
    def __init__(self, path: str | Path, cause: str) -> None:
        super().__init__(path, cause)
        self.path, self.cause = path, cause

    def __str__(self) -> str:
        return f"{self.path}: {self.cause}"


class ExifHandling(Enum):
    """Whether the labeling tool applied an image's EXIF orientation, inferred from the annotated image size."""

    APPLIED = auto()
    IGNORED = auto()
    AMBIGUOUS = auto()  # a 180-degree rotation, a flip or a square image has the same size either way


class _ImageBuffer(io.BytesIO):
    def __str__(self) -> str:
        return f"The {len(self.getbuffer()):,} bytes given"  # replaces the file name in error messages


@dataclass(frozen=True)
class ImageReader:
    """Decode images to (H, W, 3) uint8 RGB arrays."""

    white_level: WhiteLevel = "auto"

    @classmethod
    def from_files(cls, files: Sequence[str]) -> Self:
        """Estimate one white level for all `files`, so that they keep their relative brightness."""
        candidates = [file for file in files if not file.lower().endswith(_JPEG_SUFFIXES)]
        levels = []
        for file in candidates[:: len(candidates) // _MAX_WHITE_LEVEL_SAMPLES + 1]:
            with suppress(ImageReadError), _open_image(file) as image:  # the dataset checks report the error
                if _has_16_bit_color(image):
                    levels.append(estimate_white_level(_decode_with_opencv(file)))
                elif is_high_bit_depth(image):
                    levels.append(estimate_white_level(np.asarray(image)))
        return cls(max(levels)) if levels else cls()

    def read(self, image: Any) -> np.ndarray:
        """Decode any `ImageInput`, and apply its EXIF orientation."""
        if isinstance(image, str | PathLike):
            return self.read_file(Path(image).expanduser())
        if isinstance(image, EncodedImage):
            stream: Any = _ImageBuffer(image.read() if isinstance(image, io.BufferedIOBase) else bytes(image))
            return self.read_file(stream)
        if isinstance(image, Image.Image):
            return convert_to_rgb(ImageOps.exif_transpose(image), self.white_level)
        if isinstance(image, np.ndarray) and image.size:
            channels = image.shape[2:] if image.ndim > 1 else None
            if image.dtype == np.uint8 and channels == (3,):
                return np.ascontiguousarray(image)
            if image.dtype == np.uint8 and channels in [(), (4,)]:
                return convert_to_rgb(Image.fromarray(image), self.white_level)
            # The range of a float array is unknown, unless the model was trained with a numeric white level.
            has_range = image.dtype == np.uint16 or (image.dtype.kind == "f" and not isinstance(self.white_level, str))
            if has_range and channels in [(), (3,)]:
                return convert_to_uint8(image, self.white_level)
        is_array = isinstance(image, np.ndarray)
        actual = f"a {image.dtype} array of shape {image.shape}" if is_array else type(image).__name__
        raise UserError(
            f"An image must be a path, encoded bytes, a PIL image or an (H, W, 3) uint8 RGB array, not {actual}."
        )

    def read_file(
        self, path: str | Path, labeled_size: tuple[int, int] | None = None, *, follow_exif: bool = True
    ) -> np.ndarray:
        """Decode a file. Apply its EXIF orientation, unless `labeled_size` is the unrotated (width, height)."""
        with _open_image(path) as image:
            if labeled_size is not None:
                _check_labeled_size(path, image, labeled_size)
            apply_exif = follow_exif and labeled_size in (None, _get_oriented_size(image))
            if _has_16_bit_color(image) and self.white_level != "legacy":
                return convert_to_uint8(_decode_with_opencv(path, apply_exif=apply_exif), self.white_level)
            if apply_exif:
                ImageOps.exif_transpose(image, in_place=True)
            return convert_to_rgb(image, self.white_level)

    def read_pages(self, path: str | Path) -> Iterator[np.ndarray]:
        """Decode each page of a file, skipping a TIFF's thumbnails and masks."""
        with _open_image(path) as image:
            for index, page in enumerate(ImageSequence.Iterator(image)):
                is_tiff = isinstance(page, TiffImageFile)
                if index and is_tiff and page.getexif().get(ExifTags.Base.NewSubfileType, 0) & _THUMBNAIL_OR_MASK:
                    continue
                _check_pixel_limit(page)
                if is_tiff and _has_16_bit_color(page) and self.white_level != "legacy":
                    yield convert_to_uint8(_decode_with_opencv(path, page=index), self.white_level)
                else:
                    yield convert_to_rgb(ImageOps.exif_transpose(page), self.white_level)


def find_images(directory: Path, suffixes: Collection[str] = IMAGE_SUFFIXES) -> list[Path]:
    """List the images in `directory` recursively, skipping hidden files and directories."""
    return list_files(directory, suffixes)


def read_record(record: Mapping[str, Any]) -> np.ndarray:
    """Decode a record's image in the orientation that its annotations refer to."""
    reader, size = ImageReader(record.get("white_level", "auto")), (record["width"], record["height"])
    return reader.read_file(record["file_name"], size, follow_exif=record.get("follow_exif", True))


def read_thumbnail(path: str | Path, size: tuple[int, int]) -> np.ndarray:
    """Decode the oriented image, downsampled to the (width, height) `size`. JPEGs decode at a reduced scale."""
    with _open_image(path) as image:
        if _has_16_bit_color(image):
            pixels = ImageReader().read_file(path)
        else:
            image.draft(None, (4 * max(size),) * 2)
            ImageOps.exif_transpose(image, in_place=True)
            pixels = convert_to_rgb(image)
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)


def read_image_size(path: str | Path) -> tuple[int, int]:
    """Return the (width, height) after EXIF orientation, from the header."""
    with _open_image(path) as image:
        return _get_oriented_size(image)


def count_pixels(image: str | PathLike | np.ndarray) -> int:
    """Return width * height, or 0 for an unreadable file, whose error is raised when it is decoded."""
    if isinstance(image, np.ndarray):
        return math.prod(image.shape[:2])
    with suppress(ImageReadError):
        return math.prod(read_image_size(Path(image).expanduser()))
    return 0


def verify_image(
    path: str, labeled_size: tuple[int, int], *, decode: bool
) -> tuple[tuple[int, int], ExifHandling | None]:
    """Check that an image is readable. Return its (width, height) as read, and its EXIF handling if it has the tag.

    Without `decode`, a JPEG or PNG of `labeled_size` with a valid end marker passes without being decoded.
    """
    if not decode and _is_intact(path, labeled_size):
        return labeled_size, None
    with _open_image(path) as image:
        size = labeled_size if all(labeled_size) else _get_oriented_size(image)
        _check_labeled_size(path, image, size)
        exif_handling = _infer_exif_handling(image, labeled_size)
        if decode or not _is_intact(path, _get_oriented_size(image)):
            image.draft(None, (1, 1))  # a JPEG then decodes at 1/8 scale
            image.load()
        return size, exif_handling


def read_exif_handling(path: str, labeled_size: tuple[int, int]) -> ExifHandling | None:
    with suppress(ImageReadError), _open_image(path) as image:
        return _infer_exif_handling(image, labeled_size)
    return None


def is_multipage(path: str | Path) -> bool:
    """Return True for a multi-page TIFF or an animation. An MPO's extra frames are only previews and depth maps."""
    with _open_image(path) as image:
        return image.format != "MPO" and getattr(image, "is_animated", False)


def convert_to_rgb(image: Image.Image, white_level: WhiteLevel = "auto") -> np.ndarray:
    if is_high_bit_depth(image):  # `Image.convert` would clip the values at 255
        return convert_to_uint8(np.asarray(image), white_level)
    if image.has_transparency_data and white_level != "legacy":
        image = _composite_on_background(image.convert("RGBA"))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def is_high_bit_depth(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def convert_to_uint8(values: np.ndarray, white_level: WhiteLevel) -> np.ndarray:
    """Scale (H, W) or (H, W, 3) `values` of more than 8 bits to (H, W, 3) uint8."""
    white = _resolve_white_level(values, white_level)
    scaled = np.nan_to_num(values.astype(np.float32)).clip(0, white) * (255 / white)
    pixels = scaled.round().astype(np.uint8)
    return pixels if pixels.ndim == 3 else np.repeat(pixels[..., None], 3, axis=2)


def validate_white_level(level: Any) -> WhiteLevel:
    if level in ("auto", "legacy") or (isinstance(level, int | float) and 0 < level < math.inf):
        return level
    raise UserError(f"dataloader.white_level is {level!r}. It must be a number above 0, or auto.")


def estimate_white_level(values: np.ndarray) -> float:
    """Return the maximum of the smallest standard range that contains all `values` except outliers."""
    finite = values[np.isfinite(values)]
    rank = max(0, finite.size - 1 - math.ceil(_OUTLIER_FRACTION * finite.size))
    peak = float(np.partition(finite, rank)[rank]) if finite.size else 0.0
    if values.dtype.kind == "f" and peak <= 64:
        return 1.0 if peak <= _MAX_NORMALIZED_VALUE else 2.0 ** math.ceil(math.log2(peak))
    return next((2.0**bits - 1 for bits in _BIT_DEPTHS if peak < 2**bits), peak)


def _resolve_white_level(values: np.ndarray, white_level: WhiteLevel) -> float:
    if white_level == "legacy":
        peak = float(np.nan_to_num(values).max(initial=0))
        limits = (65535,) if values.dtype.itemsize == 2 else (1, 255, 65535)
        return next((limit for limit in limits if peak <= limit), peak)
    if white_level == "auto":
        return estimate_white_level(values)
    # A white level estimated from normalized floats does not apply to integers, and vice versa.
    if values.dtype.kind != "f":
        return white_level if white_level >= 255 else estimate_white_level(values)
    return 1.0 if white_level >= 255 and estimate_white_level(values) == 1 else white_level


def _composite_on_background(image: Image.Image) -> Image.Image:
    """Composite onto white, black or gray, whichever leaves the fewest foreground pixels with low contrast."""
    alpha = image.getchannel("A")
    if alpha.getextrema() in ((0, 0), (255, 255)):  # some programs write an unused, all-zero alpha channel
        return image
    histogram = np.array(image.convert("L").histogram(mask=alpha))
    level = min(_BACKGROUND_LEVELS, key=lambda level: histogram[abs(np.arange(256) - level) < _MIN_CONTRAST].sum())
    return Image.alpha_composite(Image.new("RGBA", image.size, (level, level, level, 255)), image)


def _get_orientation(image: Image.Image) -> int:
    # Pillow orients a TIFF itself, and would decode an entire PNG to search for a tag that its header lacks.
    return image.getexif().get(ExifTags.Base.Orientation, 1) if "exif" in image.info else 1


def _get_oriented_size(image: Image.Image) -> tuple[int, int]:
    return (image.height, image.width) if _get_orientation(image) in (5, 6, 7, 8) else image.size


def _infer_exif_handling(image: Image.Image, labeled_size: tuple[int, int]) -> ExifHandling | None:
    if _get_orientation(image) not in range(2, 9) or not all(labeled_size):
        return None
    if image.size == _get_oriented_size(image):
        return ExifHandling.AMBIGUOUS
    return ExifHandling.IGNORED if labeled_size == image.size else ExifHandling.APPLIED


def _has_16_bit_color(image: Image.Image) -> bool:
    """Detect 16-bit color, which Pillow truncates to the high byte, losing most of a 12-bit signal."""
    tiles = getattr(image, "tile", None)
    is_candidate = image.format in ("PNG", "TIFF") and not is_high_bit_depth(image)
    return is_candidate and bool(tiles and ";16" in str(tiles[0].args))


def _decode_with_opencv(
    path: str | Path, *, apply_exif: bool = True, depth: int = cv2.IMREAD_ANYDEPTH, page: int = 0
) -> np.ndarray:
    flags = cv2.IMREAD_COLOR | depth | (0 if apply_exif else cv2.IMREAD_IGNORE_ORIENTATION)
    content = np.frombuffer(path.getvalue(), np.uint8) if isinstance(path, io.BytesIO) else np.fromfile(path, np.uint8)
    if page:
        values = next(iter(cv2.imdecodemulti(content, flags, range=(page, page + 1))[1]), None)
    else:
        values = cv2.imdecode(content, flags) if content.size else None
    if values is None:
        raise OSError("the file is corrupt, or OpenCV has no decoder for it")
    return cv2.cvtColor(values, cv2.COLOR_BGR2RGB)


def _is_intact(path: str, oriented_size: tuple[int, int]) -> bool:
    """Check only the header's size and the end marker, in a third of the time that `Image.open` takes."""
    width, height = oriented_size
    try:
        with io.BufferedReader(io.FileIO(path)) as stream:
            if imagesize.get(stream) != oriented_size or min(oriented_size) < 1 or width * height > MAX_PIXELS:
                return False
            stream.seek(-8, os.SEEK_END)
            return stream.read(8).endswith(_END_MARKERS)
    except (OSError, ValueError):
        return False


def _check_labeled_size(path: str | Path, image: Image.Image, size: tuple[int, int]) -> None:
    if size != image.size and size != _get_oriented_size(image):
        cause = "is {}x{} pixels, but its labels are for {}x{}.".format(*image.size, *size)
        raise ImageReadError(path, f"{cause} Use the image that was labeled, or correct the size in the labels.")


def _check_pixel_limit(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError


@contextmanager
def _open_image(path: str | Path) -> Iterator[Image.Image]:
    """Open an image, and convert any error in opening or decoding it to an `ImageReadError`."""
    # conda-forge's Pillow is built without AVIF.
    needs_opencv = str(path).lower().endswith(".avif") and "avif" not in features.get_supported_modules()
    try:
        with Image.fromarray(_decode_with_opencv(path, depth=0)) if needs_opencv else Image.open(path) as image:
            _check_pixel_limit(image)
            yield image
    except FileNotFoundError:
        raise ImageReadError(path, "is missing. Restore the file, or remove the references to it.") from None
    except Image.DecompressionBombError:
        raise ImageReadError(path, f"is over the limit of {MAX_PIXELS:,} pixels. Downscale or tile it.") from None
    except (OSError, SyntaxError, TypeError, ValueError, cv2.error) as error:  # TypeError: a page without a size
        is_unknown = isinstance(error, Image.UnidentifiedImageError)
        cause = "unknown format" if is_unknown else getattr(error, "strerror", None) or error
        raise ImageReadError(path, f"cannot be read as an image ({cause}). Replace or remove it.") from None
