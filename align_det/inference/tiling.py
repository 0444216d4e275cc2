"""Tiled inference for images whose objects downscaling would lose. See docs/inference.md.

A frame is the image region that corresponds to one network input at the training scale. Its size is its short side.
"""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, Literal, Self

import numpy as np
import torch
from detectron2.structures import Instances
from omegaconf import DictConfig, OmegaConf

from align_det.batch import Sample
from align_det.config import build_from_config
from align_det.data import Resize, Split
from align_det.data.dataset_mapper import apply_augmentations, get_training_annotations
from align_det.data.transforms.augmentations import FILL_VALUE
from align_det.errors import UserError
from align_det.evaluation.error_analysis import DEFAULT_THRESHOLD
from align_det.inference.batching import BatchPredictor, Result
from align_det.inference.tile_merging import TileDetections, Window, is_within, merge_tile_detections
from align_det.modeling.meta_arch.base import get_original_size
from align_det.modeling.meta_arch.dense_detector import is_fully_convolutional
from align_det.ops.boxes import compute_box_areas, get_box_sizes
from align_det.utils.prefetch import prefetch

logger = logging.getLogger(__name__)

Tile = int | Literal["auto", "off"]  # an integer is a tile's short side, in image pixels

OVERLAP = 0.3  # the minimum tile overlap, as a fraction of the frame size
_MAX_MEASURED_IMAGES = 5000
_SMALL_PERCENTILE, _LARGE_PERCENTILE = 5, 99
_MIN_TILE_SIZE = 32
_MAX_DOWNSCALE = 1.6  # relative to the largest training images; the range of the recipes' random zoom
_MAX_DOWNSCALE_AFTER_CROPS = 1.25
_MAX_FRAMES, _MAX_INPUT_SIZE = 2, 1344  # per tile side: in frames, and in network pixels
_LEVEL_STEP = 6  # the ratio of the frame sizes of consecutive levels
_LARGE_OBJECT = 0.75  # a fraction of the frame size; the next level also reports objects this large
_FRAGMENT_SCORE_RATIO = 0.5  # of the threshold: an object's other fragments may score below its best one
_WARNING_DOWNSCALE = 5
_NUM_INITIAL_PROBES, _NUM_EXTRA_PROBES = 6, 24


@dataclass(frozen=True)
class TileGrid:
    """Overlapping tiles of one size.

    Args:
        shape: the tile height and width, in image pixels.
        frame: the frame size, in image pixels.
        augmentations: the resizing of a tile for the model.
        level: 0 for the finest tiles, and higher for coarser ones.
    """

    shape: tuple[int, int]
    frame: int
    augmentations: Sequence[Any]
    level: int = 0

    def get_windows(self, image_size: tuple[int, int]) -> list[Window]:
        """Return the fewest evenly spaced windows that cover a (height, width) image, in row-major order."""
        overlap = OVERLAP * self.frame

        def compute_spans(length: int, side: int) -> list[tuple[int, int]]:
            count = math.ceil((length - overlap) / (side - overlap)) if length > side else 1
            starts = np.linspace(0, max(length - side, 0), count).round().astype(int).tolist()
            return [(start, min(start + side, length)) for start in starts]

        rows, columns = map(compute_spans, image_size, self.shape)
        return [(left, top, right, bottom) for (top, bottom), (left, right) in product(rows, columns)]

    def predict_windows(
        self, predictor: BatchPredictor, pixels: np.ndarray, windows: Iterable[Window]
    ) -> Iterator[TileDetections]:
        """Yield the detections in each window of an RGB image. Tiles are cropped lazily."""
        image_format, num_pixels = str(predictor.model.input_format), math.prod(self.shape)
        calls = ((partial(self._build_sample, pixels, window, image_format), num_pixels) for window in windows)
        for sample, result in predictor.predict(prefetch(calls, predictor.num_threads)):
            instances, corners = result["instances"].to("cpu"), torch.tensor(sample["window"])
            boxes = (instances.pred_boxes.tensor + corners[:2].tile(2)).minimum(corners[2:].tile(2))
            tile = TileDetections(sample["window"], self.level, boxes, instances.scores, instances.pred_classes)
            yield tile.where(compute_box_areas(boxes) > 0)

    def _build_sample(self, pixels: np.ndarray, window: Window, image_format: str) -> Sample:
        (left, top, right, bottom), (height, width) = window, self.shape
        tile = np.full((height, width, 3), FILL_VALUE, np.uint8)  # an image may be narrower than a tile
        tile[: bottom - top, : right - left] = pixels[top:bottom, left:right]
        image, _ = apply_augmentations(tile, self.augmentations, image_format)
        return {"image": image, "height": height, "width": width, "window": window}


@dataclass(frozen=True)
class TrainedSizes:
    """Size statistics of the training data. An object's size is sqrt(area); a scale is input pixels per file pixel.

    Args:
        image_size: the short side of the network input.
        scale: the median scale, over objects.
        min_scale: the 1st percentile of the scale, over images.
        small_object: the 5th percentile of the object size, in input pixels.
        large_object: the 99th percentile of the object size, in input pixels.
        was_cropped: whether most objects were in images that training cropped to fit the input.
    """

    image_size: float
    scale: float
    min_scale: float
    small_object: float
    large_object: float
    was_cropped: bool

    @classmethod
    def from_run(cls, cfg: DictConfig, split: Split) -> Self | None:
        """Measure the training `split` of a resolved config. Return None unless its test transform is one `Resize`."""
        augmentations = [build_from_config(node) for node in cfg.dataloader.test.get("augmentations", [])]
        if len(augmentations) != 1 or not isinstance(augmentations[0], Resize):
            return None
        min_scale = OmegaConf.select(cfg, "dataloader.train.canvas.min_scale") or 0.0
        return cls.from_split(split, augmentations[0], min_scale)

    @classmethod
    def from_split(cls, split: Split, resize: Resize, min_scale: float = 0.0) -> Self | None:
        """Measure `split` under `resize`. An image whose scale would be below `min_scale` is cropped instead."""
        labeled = [record for record in split.records if get_training_annotations(record)]
        records = labeled[:: len(labeled) // _MAX_MEASURED_IMAGES + 1]
        if not records:
            return None
        whole_scales = np.array([resize.compute_scale(record["height"], record["width"]) for record in records])
        scales = np.maximum(whole_scales, min_scale)
        boxes = [np.array([label["bbox"] for label in get_training_annotations(record)]) for record in records]
        counts, corners = list(map(len, boxes)), np.concatenate(boxes)
        object_scales = scales.repeat(counts)
        objects = np.sqrt((corners[:, 2:] - corners[:, :2]).prod(1)).clip(min=1) * object_scales
        return cls(
            image_size=float(resize.short_side),
            scale=float(np.median(object_scales)),
            min_scale=float(np.percentile(scales, 100 - _LARGE_PERCENTILE)),
            small_object=float(np.percentile(objects, _SMALL_PERCENTILE)),
            large_object=float(np.percentile(objects, _LARGE_PERCENTILE)),
            was_cropped=bool((scales > whole_scales).repeat(counts).mean() > 0.5),
        )

    def to_stored(self) -> dict[str, float]:
        """Return the record that checkpoints and ONNX files store. Its keys are part of their formats."""
        return {
            "image_size": self.image_size,
            "scale": self.scale,
            "least_scale": self.min_scale,
            "small_object": self.small_object,
            "large_object": self.large_object,
            "was_cropped": self.was_cropped,
        }

    @classmethod
    def from_stored(cls, stored: Any, origin: str) -> Self | None:
        """Invert `to_stored`. Return None for a model that has no record."""
        if not stored:
            return None

        def get_positive(key: str) -> float:
            value = stored.get(key) if isinstance(stored, dict) else None
            if not (isinstance(value, int | float) and 0 < value < math.inf):
                raise UserError(f"{origin}: its record of the training sizes is damaged. Use another checkpoint.")
            return value

        return cls(
            image_size=get_positive("image_size"),
            scale=get_positive("scale"),
            min_scale=get_positive("least_scale"),
            small_object=get_positive("small_object"),
            large_object=get_positive("large_object"),
            was_cropped=bool(stored.get("was_cropped")),
        )


class TiledPredictor:
    """Decide which images need tiling, and merge the detections of their tiles.

    Args:
        tile: "auto", "off", or the tiles' short side.
        sizes: the training size statistics. Without them, "auto" never tiles.
        image_size: the short side of the network input.
        augmentations: the test-time resizing, which also applies to each tile.
        threshold: the minimum score of the detections that estimate the object size.
    """

    def __init__(
        self,
        tile: Tile,
        sizes: TrainedSizes | None,
        image_size: int,
        augmentations: Sequence[Any],
        threshold: float = DEFAULT_THRESHOLD,
    ) -> None:
        if tile not in ("auto", "off") and not (isinstance(tile, int) and tile >= _MIN_TILE_SIZE):
            raise UserError(f"tile is {tile!r}. Give auto, off, or a size of at least {_MIN_TILE_SIZE} pixels.")
        self.tile, self.sizes, self.image_size = tile, sizes, image_size
        self.augmentations, self.threshold = augmentations, threshold
        self.num_tiled_images, self._has_suggested = 0, False
        self.frame: int | None = tile if isinstance(tile, int) else None  # the frame size; None disables tiling
        if tile == "auto" and sizes is not None:
            self.frame = max(round(sizes.image_size / sizes.scale), _MIN_TILE_SIZE)

    @classmethod
    def from_config(
        cls,
        cfg: DictConfig,
        sizes: TrainedSizes | None,
        augmentations: Sequence[Any],
        tile: Tile = "auto",
        threshold: float = DEFAULT_THRESHOLD,
    ) -> Self:
        if cfg.dataloader.masks and tile not in ("auto", "off"):
            raise UserError("Tiling merges only boxes, and this model also gives masks. Omit --tile.")
        return cls("off" if cfg.dataloader.masks else tile, sizes, cfg.dataloader.image_size, augmentations, threshold)

    def get_min_score(self, threshold: float) -> float:
        """Return the model's minimum score for a caller that filters the merged detections by `threshold`."""
        return threshold if self.frame is None else _FRAGMENT_SCORE_RATIO * min(threshold, self.threshold)

    def may_tile(self, sample: Sample) -> bool:
        """Return whether the image is large enough to be a candidate for tiling."""
        if self.frame is None:
            return False
        height, width = get_original_size(sample)
        scale = sample["image"].shape[2] / width
        if self.tile != "auto" or self.sizes is None:
            return scale * self.frame < 0.99 * self.image_size and max(height, width) > self.frame
        scale *= self.sizes.image_size / self.image_size  # makes the decision independent of image_size
        if self.sizes.was_cropped:
            return scale * _MAX_DOWNSCALE_AFTER_CROPS < self.sizes.scale
        return scale * _MAX_DOWNSCALE < self.sizes.min_scale

    def predict(
        self, predictor: BatchPredictor, samples: Iterable[Sample], get_pixels: Callable[[Sample], np.ndarray]
    ) -> Iterator[tuple[Sample, Result]]:
        """Wrap `predictor.predict` with tiling. `get_pixels` returns the original RGB image of a sample."""
        for sample, result in predictor.predict(samples):
            instances = result["instances"]
            merged = self._detect(predictor, sample, instances, get_pixels) if self.may_tile(sample) else None
            if self.tile == "auto" and self.sizes is None:
                self._suggest_tiles(sample, instances)
            yield sample, result if merged is None else {"instances": merged}

    def _detect(
        self,
        predictor: BatchPredictor,
        sample: Sample,
        instances: Instances,
        get_pixels: Callable[[Sample], np.ndarray],
    ) -> Instances | None:
        """Return the merged detections, or None if the image needs no tiling after all."""
        size, instances = get_original_size(sample), instances.to("cpu")
        grids = self._get_tile_grids(size, predictor)
        whole = TileDetections(
            (0, 0, size[1], size[0]), len(grids), instances.pred_boxes.tensor, instances.scores, instances.pred_classes
        )
        if self._needs_probes and self._shows_enlarged_objects(whole):
            return None
        pixels = get_pixels(sample)
        if self._needs_probes and self._has_objects(whole, size) and not self._probes_find_objects(predictor, pixels):
            return None
        tiles = [tile for grid in grids for tile in grid.predict_windows(predictor, pixels, grid.get_windows(size))]
        if self._needs_probes and not any(self._has_objects(tile, size) for tile in tiles):
            return None
        self._log_tiling(sample, len(tiles))

        # A coarser level is less accurate on small objects, so it contributes only the large ones.
        min_sizes = [0, *(_LARGE_OBJECT * grid.frame for grid in grids)]
        tiles = [tile.where(get_box_sizes(tile.boxes).amax(1) >= min_sizes[tile.level]) for tile in (*tiles, whole)]
        return merge_tile_detections(tiles, size)

    def _get_tile_grids(self, image_size: tuple[int, int], predictor: BatchPredictor) -> list[TileGrid]:
        """Return the finest grid, then coarser ones for objects between its scale and that of the whole image."""
        grids = [self._get_frame_grid(predictor)]
        while max(image_size) > 2 * _LEVEL_STEP * grids[-1].frame:
            grids.append(self._get_frame_grid(predictor, level=len(grids)))
        resize, *others = self.augmentations
        only_resizes = isinstance(resize, Resize) and not others
        if self.tile == "auto" and is_fully_convolutional(predictor.model) and only_resizes:
            # Tiles that span several frames truncate fewer objects, and waste less on overlaps.
            frame = grids[0].frame
            side = round(frame * np.clip(_MAX_INPUT_SIZE / self.image_size, 1, _MAX_FRAMES))
            shape = min(side, image_size[0]), min(side, image_size[1])
            short_side = max(1, round(min(shape) * self.image_size / frame))
            grids[0] = TileGrid(shape, frame, [Resize(short_side, max_aspect=None, antialias=resize.antialias)])
        return grids

    def _get_frame_grid(self, predictor: BatchPredictor, level: int = 0) -> TileGrid:
        """Return a grid of one frame per tile: square, or with the aspect ratio of a static-shape export's input."""
        assert self.frame is not None
        frame, (_, rows, columns) = self.frame * _LEVEL_STEP**level, predictor.static_input_shape or (1, 1, 1)
        height, width = (round(frame * side / min(rows, columns)) for side in (rows, columns))
        return TileGrid((height, width), frame, self.augmentations, level)

    @property
    def _needs_probes(self) -> bool:
        """Whether a large image is ambiguous: it may show a wider scene, or the same one at a higher resolution."""
        return self.tile == "auto" and self.sizes is not None and not self.sizes.was_cropped

    def _shows_enlarged_objects(self, whole: TileDetections) -> bool:
        """Return whether the median object exceeds `sizes.large_object`, which suggests a higher-resolution camera."""
        assert self.sizes is not None
        objects = compute_box_areas(whole.boxes[whole.scores >= self.threshold]).sqrt()
        return len(objects) > 0 and bool(objects.median() * self.sizes.scale > self.sizes.large_object)

    def _probes_find_objects(self, predictor: BatchPredictor, pixels: np.ndarray) -> bool:
        """Return whether enough sampled frames contain a complete object. Sample more if the first disagree."""
        hit_ratio = self._probe_tiles(predictor, pixels, _NUM_INITIAL_PROBES)
        if 0 < hit_ratio < 1 / 2:
            return self._probe_tiles(predictor, pixels, _NUM_EXTRA_PROBES) >= 1 / 3
        return hit_ratio > 0

    def _probe_tiles(self, predictor: BatchPredictor, pixels: np.ndarray, num_probes: int) -> float:
        size, grid = pixels.shape[:2], self._get_frame_grid(predictor)
        windows = grid.get_windows(size)
        indices = np.unique((np.arange(num_probes) + 0.5) * len(windows) // num_probes).astype(int)
        probes = grid.predict_windows(predictor, pixels, [windows[index] for index in indices])
        return sum(self._has_objects(detections, size) for detections in probes) / len(indices)

    def _has_objects(self, tile: TileDetections, image_size: tuple[int, int]) -> bool:
        return bool((tile.scores[is_within(tile.boxes, tile.window, image_size)] >= self.threshold).any())

    def _suggest_tiles(self, sample: Sample, instances: Instances) -> None:
        height, width = get_original_size(sample)
        downscale = width / sample["image"].shape[2]
        may_warn = downscale >= _WARNING_DOWNSCALE and not self._has_suggested
        if may_warn and not (instances.scores >= self.threshold).any():
            self._has_suggested = True
            logger.warning(
                f"No detections in a {width}x{height} image, which is downscaled {downscale:.0f} times. "
                "If its objects are small, pass --tile N, or tile=N in Python, with the training images' short side."
            )

    def _log_tiling(self, sample: Sample, num_tiles: int) -> None:
        self.num_tiled_images += 1
        if self.num_tiled_images == 1:
            height, width = get_original_size(sample)
            logger.log(
                logging.WARNING if self._needs_probes else logging.INFO,
                f"A {width}x{height} image is split into {num_tiles} overlapping tiles, and also processed whole. "
                "To override this, pass --tile N or --tile off, or tile= in Python.",
            )
