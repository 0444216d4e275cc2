"""Augmentations that Detectron2 lacks. Like its own, they sample from NumPy's global RNG.

They are not dataclasses, because OmegaConf converts dataclasses to dictionaries when it builds a list.
"""

import cv2
import numpy as np
from detectron2.data import transforms as T

FILL_VALUE = 114  # the gray level of padding


class Resize(T.Augmentation):
    """Resize the short side to `short_side`, limiting the long side to `max_aspect * short_side`.

    The other sizes are relative to `short_side`, so that one setting changes a recipe's image size.
    """

    def __init__(
        self,
        short_side: int,
        max_aspect: float | None = 1333 / 800,
        min_scale: float = 1.0,  # multi-scale training samples the short side in [min_scale, max_scale] * short_side
        max_scale: float = 1.0,
        step: int = 1,  # pixels between the sampled short sides
        antialias: bool = True,  # True: Pillow's bilinear filter, as in Detectron2. False: OpenCV's, as in MMDetection
    ) -> None:
        self.short_side, self.max_aspect, self.min_scale = short_side, max_aspect, min_scale
        self.max_scale, self.step, self.antialias = max_scale, step, antialias

    def get_transform(self, image: np.ndarray) -> T.Transform:
        height, width = image.shape[:2]
        min_side, max_side = (round(scale * self.short_side) for scale in (self.min_scale, self.max_scale))
        scale = self.compute_scale(height, width, np.random.choice(range(max_side, min_side - 1, -self.step)))
        transform_class = T.ResizeTransform if self.antialias else _OpenCVResize
        return transform_class(height, width, max(1, int(height * scale + 0.5)), max(1, int(width * scale + 0.5)))

    def compute_scale(self, height: int, width: int, short_side: int | None = None) -> float:
        """Return an image's scale factor, for a sampled `short_side` or by default the configured one."""
        scale = (short_side or self.short_side) / min(height, width)
        if self.max_aspect is None:
            return scale
        return min(scale, round(self.max_aspect * self.short_side) / max(height, width))


class RandomFlip(T.Augmentation):
    """Flip horizontally. Detectron2's returns a negative-stride view, which is slower to copy than to decode."""

    def __init__(self, prob: float = 0.5) -> None:
        self.prob = prob

    def get_transform(self, image: np.ndarray) -> T.Transform:
        return _OpenCVHFlip(image.shape[1]) if np.random.uniform() < self.prob else T.NoOpTransform()


class ZoomAndShift(T.Augmentation):
    """Scale and translate the content at a constant image size, so that the cost of an iteration does not change."""

    def __init__(self, max_zoom: float = 1.4) -> None:
        self.max_zoom = max_zoom  # the zoom is log-uniform in [1 / max_zoom, max_zoom]

    def get_transform(self, image: np.ndarray) -> T.Transform:
        zoom = self.max_zoom ** np.random.uniform(-1, 1)
        shift = np.random.uniform(size=2) * (1 - zoom) * image.shape[1::-1]
        return AffineWarp(np.column_stack([zoom * np.eye(2), shift]), fill=FILL_VALUE)


class ColorJitter(T.Augmentation):
    """Scale brightness, contrast and saturation, each by a factor in [1 - x, 1 + x] for its argument x."""

    def __init__(self, brightness: float = 0.2, contrast: float = 0.2, saturation: float = 0.2) -> None:
        self.brightness, self.contrast, self.saturation = brightness, contrast, saturation

    def get_transform(self, image: np.ndarray) -> T.Transform:
        limits = np.array([self.brightness, self.contrast, self.saturation])
        brightness, contrast, saturation = 1 + np.random.uniform(-limits, limits)
        # All three are affine in RGB, so one matrix applies them.
        linear = contrast * (saturation * np.eye(3) + (1 - saturation) / 3)
        offset = np.full((3, 1), (1 - contrast) * np.mean(cv2.mean(image)[:3]))
        matrix = brightness * np.hstack([linear, offset])
        return T.ColorTransform(lambda pixels: cv2.transform(pixels, matrix))


class AffineWarp(T.Transform):
    """Apply a (2, 3) affine matrix at a constant image size.

    Pixel centers are integers in OpenCV and half-integers in box coordinates. `on_pixel_indices` omits the correction.
    """

    def __init__(self, matrix: np.ndarray, fill: int, on_pixel_indices: bool = False) -> None:
        self.matrix, self.fill = matrix, fill
        self.pixel_matrix = matrix.astype(np.float64)
        if not on_pixel_indices:
            self.pixel_matrix[:, 2] += (matrix[:, :2].sum(1) - 1) / 2

    def apply_coords(self, coords: np.ndarray) -> np.ndarray:
        return coords @ self.matrix[:, :2].T + self.matrix[:, 2]

    def apply_image(self, img: np.ndarray) -> np.ndarray:
        return cv2.warpAffine(img, self.pixel_matrix, img.shape[1::-1], borderValue=(self.fill,) * 3)

    def apply_segmentation(self, segmentation: np.ndarray) -> np.ndarray:
        return cv2.warpAffine(segmentation, self.pixel_matrix, segmentation.shape[1::-1], flags=cv2.INTER_NEAREST)


class _OpenCVHFlip(T.HFlipTransform):
    def apply_image(self, img: np.ndarray) -> np.ndarray:
        return cv2.flip(img, 1)


class _OpenCVResize(T.ResizeTransform):
    def apply_image(self, img: np.ndarray, interp: int | None = None) -> np.ndarray:
        if interp is not None:  # only `apply_segmentation` passes it
            return super().apply_image(img, interp)
        return cv2.resize(img, (self.new_w, self.new_h))
