"""Fixed-size training samples: one randomly zoomed crop, or a mosaic of four (Bochkovskiy et al., 2020)."""

import mmap
import os
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import cv2
import numpy as np
import torch
from detectron2.data import transforms as T
from detectron2.structures import Instances
from detectron2.utils import comm

from align_det.batch import BUCKET_DIVISIBILITY
from align_det.data.dataset_mapper import DatasetMapper, apply_augmentations, get_training_annotations
from align_det.data.datasets.split import Record
from align_det.data.image_io import read_record
from align_det.data.transforms.augmentations import FILL_VALUE, Resize
from align_det.errors import UserError

Cell = tuple[int, int, int, int]  # left, top, right, bottom

MOSAIC_CENTER_RANGE = (0.3, 0.7)  # normalized coordinates of the point where the four cells meet
_MOSAIC_ZOOM = 0.75  # so that a cell shows more of its image
_CLEAN_MAX_ZOOM = 1.15
_OBJECT_CROP_PROBABILITY = 0.75  # a uniformly sampled crop of a large image rarely contains an object
_CACHE_DISK_FRACTION = 0.25  # of the free space
_SMALL_IMAGE_PIXELS = 1_000_000  # decodes in a few milliseconds
_SMALL_IMAGE_CACHE_BYTES = 2 * 2**30


@dataclass(frozen=True)
class Canvas:
    """Options for fixed-size training samples. The sample size is the mean size of the resized images.

    Args:
        mosaic: the probability that a sample is a mosaic.
        max_zoom: each image's zoom is log-uniform in [1 / max_zoom, max_zoom].
        clean_share: the final fraction of the run, which has no mosaics and little zoom, to match inference.
        min_scale: the lower bound on an image's scale factor. An image that then exceeds the sample size is cropped.
    """

    mosaic: float = 0.5
    max_zoom: float = 1.6
    clean_share: float = 0.1
    min_scale: float = 0.0

    def __post_init__(self) -> None:
        for name in ("mosaic", "clean_share", "min_scale"):
            if not 0 <= getattr(self, name) <= 1:
                raise UserError(f"canvas.{name} is {getattr(self, name)}. It must be between 0 and 1.")
        if self.max_zoom < 1:
            raise UserError(f"canvas.max_zoom is {self.max_zoom}. It must be at least 1.")

    def to_clean_phase(self) -> Self:
        return replace(self, mosaic=0.0, max_zoom=min(self.max_zoom, _CLEAN_MAX_ZOOM))


class MosaicMapper:
    """Build fixed-size samples from records, sampling from NumPy's global RNG.

    Args:
        records: every image that it may be asked for.
        canvas: its `min_scale` and `max_zoom` bound the scales of all samples.
        mapper: its first augmentation sets each image's scale, and the others are applied to each crop.
        size: the samples' (width, height). Defaults to the geometric mean of the resized `records`.
    """

    def __init__(
        self, records: Sequence[Record], canvas: Canvas, mapper: DatasetMapper, size: tuple[int, int] | None = None
    ) -> None:
        resize, *self.augmentations = mapper.augmentations or [None]
        if not isinstance(resize, Resize):
            raise UserError(
                "dataloader.train.canvas takes its scale from align_det.data.Resize, which must be the first of "
                "dataloader.train.augmentations. Insert one, or set dataloader.train.canvas=None."
            )
        self.mapper = mapper
        image_sizes = np.array([(record["width"], record["height"]) for record in records])
        scales = np.array([resize.compute_scale(height, width) for width, height in image_sizes.tolist()])
        mean_size = np.exp(np.log(image_sizes * scales[:, None]).mean(0)).tolist()
        self.size = size or tuple(BUCKET_DIVISIBILITY * max(1, round(side / BUCKET_DIVISIBILITY)) for side in mean_size)
        self.scales = np.maximum(scales, canvas.min_scale)
        self.effective_num_images = round(((self.scales / scales) ** 2).sum())  # a cropped image fills many samples
        self.cache = ImageCache(image_sizes, self.scales * canvas.max_zoom)

    def build_sample(self, records: Sequence[Record], index: int, canvas: Canvas) -> dict[str, Any]:
        """Build a sample from `records[index]` and, for a mosaic, three random records."""
        width, height = self.size
        image = np.full((height, width, 3), FILL_VALUE, np.uint8)
        cells = self._sample_cells(is_mosaic=np.random.uniform() < canvas.mosaic)
        indices = [index, *np.random.randint(len(records), size=len(cells) - 1).tolist()]
        cell_targets: dict[str, list[Instances]] = {"instances": []}
        for record_index, cell in zip(indices, cells, strict=True):
            zoom = canvas.max_zoom ** np.random.uniform(-1, 1) * (_MOSAIC_ZOOM if len(cells) > 1 else 1)
            for key, instances in self._paste_crop(image, cell, record_index, records[record_index], zoom).items():
                cell_targets.setdefault(key, []).append(instances)
        metadata = {"file_name": records[index]["file_name"], "height": height, "width": width}
        targets = {key: Instances.cat(instances) for key, instances in cell_targets.items()}
        return metadata | targets | {"image": torch.from_numpy(image).permute(2, 0, 1)}

    def crop_and_pad(self, index: int, record: Record) -> tuple[np.ndarray, T.Transform]:
        """Return an RGB crop without zoom, padded at the bottom and right to `size`, and its transform."""
        crop, transform = self._sample_crop(index, record, np.array(self.size), zoom=1.0)
        bottom, right = self.size[1] - crop.shape[0], self.size[0] - crop.shape[1]
        return cv2.copyMakeBorder(crop, 0, bottom, 0, right, cv2.BORDER_CONSTANT, value=(FILL_VALUE,) * 3), transform

    def _sample_cells(self, *, is_mosaic: bool) -> list[Cell]:
        width, height = self.size
        if not is_mosaic:
            return [(0, 0, width, height)]
        x, y = (int(side * np.random.uniform(*MOSAIC_CENTER_RANGE)) for side in self.size)
        return [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)]

    def _paste_crop(self, out: np.ndarray, cell: Cell, index: int, record: Record, zoom: float) -> dict[str, Instances]:
        """Paste a crop of `record` into `cell` of the image `out`. Return its targets in the coordinates of `out`."""
        cell_size = np.subtract(cell[2:], cell[:2])
        pixels, to_crop = self._sample_crop(index, record, cell_size, zoom)
        crop, to_augmented = apply_augmentations(pixels, self.augmentations, self.mapper.image_format)
        crop = crop[:, : cell_size[1], : cell_size[0]]  # an augmentation may have enlarged it
        height, width = crop.shape[1:]
        max_offset = cell_size - np.array([width, height], np.int64)
        left, top = np.add(cell[:2], np.random.randint(max_offset + 1)).tolist()
        out[top : top + height, left : left + width] = crop.permute(1, 2, 0).numpy()

        targets = self.mapper.transform_annotations(record, to_crop + to_augmented, (height, width))
        for instances in targets.values():
            instances.gt_boxes.tensor += torch.tensor([left, top, left, top])
        return {key: Instances(out.shape[:2], **instances.get_fields()) for key, instances in targets.items()}

    def _sample_crop(
        self, index: int, record: Record, max_size: np.ndarray, zoom: float
    ) -> tuple[np.ndarray, T.Transform]:
        pixels, image_size = self.cache.read(index, record), np.array([record["width"], record["height"]])
        cached_size = np.array(pixels.shape[1::-1])
        scale = self.scales[index] * zoom * image_size / cached_size  # from the cached image to the sample

        crop_size = np.minimum(cached_size, max_size / scale).round().clip(min=1).astype(int)
        min_corner, max_corner = np.zeros(2), cached_size - crop_size
        annotations = get_training_annotations(record)
        if annotations and np.random.uniform() < _OBJECT_CROP_PROBABILITY:
            box = np.reshape(annotations[np.random.randint(len(annotations))]["bbox"], (2, 2))
            center = box.mean(0) * cached_size / image_size
            min_corner, max_corner = np.clip([center - crop_size, center], 0, max_corner)
        left, top = np.random.uniform(min_corner, max_corner).round().astype(int).tolist()

        crop = pixels[top : top + crop_size[1], left : left + crop_size[0]]
        width, height = np.minimum(max_size, crop_size * scale).round().clip(min=1).astype(int).tolist()
        # Linear interpolation is several times faster, but skips pixels at scales below 0.5.
        interpolation = cv2.INTER_AREA if scale[0] < 0.5 else cv2.INTER_LINEAR
        transforms = [
            T.ScaleTransform(record["height"], record["width"], *pixels.shape[:2]),
            T.CropTransform(left, top, *crop_size),
            T.ScaleTransform(crop_size[1], crop_size[0], height, width),
        ]
        return cv2.resize(crop, (width, height), interpolation=interpolation), T.TransformList(transforms)


class ImageCache:
    """Cache decoded images at their largest training scale, so that a crop's cost depends only on the crop's size.

    An image is written on first use to an anonymous temporary file, which the loader's workers share. The largest
    images have priority. An image that does not fit is decoded on every use, to identical pixels.

    Args:
        image_sizes: (N, 2) original widths and heights.
        scales: (N,) largest scale factor of each image. The cache never upsamples.
    """

    def __init__(self, image_sizes: np.ndarray, scales: np.ndarray) -> None:
        self.sizes = np.ceil(image_sizes * np.minimum(scales, 1)[:, None]).astype(np.int64)
        num_bytes, areas = 3 * self.sizes.prod(1), image_sizes.prod(1)

        # The file starts with one flag byte per image, which is set after the image is written.
        order, ends = np.argsort(-areas, kind="stable"), np.empty_like(num_bytes)
        ends[order] = len(image_sizes) + num_bytes[order].cumsum()
        budget = _CACHE_DISK_FRACTION * shutil.disk_usage(tempfile.gettempdir()).free / comm.get_local_size()
        self.is_cached = ends <= np.where(areas > _SMALL_IMAGE_PIXELS, budget, min(budget, _SMALL_IMAGE_CACHE_BYTES))
        self.offsets = ends - num_bytes

        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._file.truncate(ends[self.is_cached].max(initial=len(image_sizes)))
        self._buffer = np.frombuffer(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)

    def read(self, index: int, record: Record) -> np.ndarray:
        """Return the read-only (H, W, 3) RGB pixels of `record`, which is image `index`."""
        (width, height), offset = self.sizes[index].tolist(), self.offsets[index]
        if self._buffer[index]:
            return self._buffer[offset : offset + 3 * width * height].reshape(height, width, 3)
        pixels = cv2.resize(read_record(record), (width, height), interpolation=cv2.INTER_AREA)
        # On a full disk, a write through the memory map would kill the process, whereas pwrite reports it.
        if self.is_cached[index] and os.pwrite(self._file.fileno(), pixels.data, offset) == pixels.nbytes:
            os.pwrite(self._file.fileno(), b"\1", index)
        return pixels
