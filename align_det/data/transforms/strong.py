"""Strong augmentations for the student's view in semi-supervised training, as Consistent-Teacher defines them."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from detectron2.data import transforms as T
from PIL import Image, ImageEnhance, ImageOps

from align_det.data.transforms.augmentations import AffineWarp

_FILL_VALUE = 125

COLOR_OPS: dict[str, Callable[[Image.Image, int], Image.Image]] = {
    "identity": lambda image, magnitude: image,
    "autocontrast": lambda image, magnitude: ImageOps.autocontrast(image),
    "equalize": lambda image, magnitude: ImageOps.equalize(image),
    "solarize": lambda image, magnitude: ImageOps.solarize(image, 256 * magnitude // 10),
    "posterize": lambda image, magnitude: ImageOps.posterize(image, 4 - 4 * magnitude // 10),
    "color": lambda image, magnitude: _enhance_image(ImageEnhance.Color, image, magnitude),
    "contrast": lambda image, magnitude: _enhance_image(ImageEnhance.Contrast, image, magnitude),
    "brightness": lambda image, magnitude: _enhance_image(ImageEnhance.Brightness, image, magnitude),
    "sharpness": lambda image, magnitude: _enhance_image(ImageEnhance.Sharpness, image, magnitude),
}


class RandomColorOp(T.Augmentation):
    """Apply one of the `COLOR_OPS` in `names`, at a magnitude from 1 to 9."""

    def __init__(self, names: Sequence[str] = tuple(COLOR_OPS)) -> None:
        self.names = list(names)

    def get_transform(self, image: np.ndarray) -> T.Transform:
        operation, magnitude = COLOR_OPS[np.random.choice(self.names)], np.random.randint(1, 10)
        return T.PILColorTransform(lambda pil_image: operation(pil_image, magnitude))


class RandomGeometricOp(T.Augmentation):
    """Apply a translation along one axis, a rotation or a shear, at a constant image size."""

    def __init__(self, max_shift: float = 0.1, max_degrees: float = 30.0) -> None:
        self.max_shift, self.max_degrees = max_shift, max_degrees

    def get_transform(self, image: np.ndarray) -> T.Transform:
        name = np.random.choice(["translate_x", "translate_y", "rotate", "shear"])
        limit = self.max_shift if name.startswith("translate") else self.max_degrees
        return build_geometric_transform(name, np.random.uniform(-limit, limit, 2).tolist(), *image.shape[:2])


class RandomErase(T.Augmentation):
    """Fill up to `max_patches` patches with gray. Each has the image's aspect ratio, at a scale up to `max_side`."""

    def __init__(self, max_patches: int = 4, max_side: float = 0.2) -> None:
        self.max_patches, self.max_side = max_patches, max_side

    def get_transform(self, image: np.ndarray) -> T.Transform:
        shape, num_patches = np.array(image.shape[:2]), np.random.randint(1, self.max_patches + 1)
        sizes = (np.random.uniform(0, self.max_side, (num_patches, 1)) * shape).astype(int)
        corners = np.random.randint(shape - sizes + 1)

        def erase_patches(pixels: np.ndarray) -> np.ndarray:
            pixels = pixels.copy()
            for (top, left), (height, width) in zip(corners, sizes, strict=True):
                pixels[top : top + height, left : left + width] = _FILL_VALUE
            return pixels

        return T.ColorTransform(erase_patches)


class RandomOrder(T.Augmentation):
    def __init__(self, augmentations: Sequence[T.Augmentation]) -> None:
        self.augmentations = list(augmentations)

    def __call__(self, aug_input: T.AugInput) -> T.Transform:
        order = np.random.permutation(len(self.augmentations))
        return T.AugmentationList([self.augmentations[index] for index in order])(aug_input)


def build_geometric_transform(name: str, amounts: Sequence[float], height: int, width: int) -> T.Transform:
    """Build the transform `name`. `amounts` are fractions of the side, or degrees. Only a shear uses `amounts[1]`."""
    angle = math.radians(amounts[0])
    if name == "shear":  # the official code uses tanh instead of tan, and warps twice
        matrices = [[[1, -math.tanh(angle), 0], [0, 1, 0]], [[1, 0, 0], [math.tanh(math.radians(amounts[1])), 1, 0]]]
    elif name == "rotate":
        cos, sin, x, y = math.cos(angle), math.sin(angle), (width - 1) / 2, (height - 1) / 2
        matrices = [[[cos, -sin, x - cos * x + sin * y], [sin, cos, y - sin * x - cos * y]]]
    else:
        dx, dy = (amounts[0] * width, 0.0) if name == "translate_x" else (0.0, amounts[0] * height)
        matrices = [[[1, 0, dx], [0, 1, dy]]]
    return T.TransformList([AffineWarp(np.array(matrix), _FILL_VALUE, on_pixel_indices=True) for matrix in matrices])


def _enhance_image(enhancer_class: type, image: Image.Image, magnitude: int) -> Image.Image:
    return enhancer_class(image).enhance(0.1 + 0.18 * magnitude)
