"""A small synthetic detection dataset, generated from scikit-learn's handwritten digits."""

import json
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

DIGIT_NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


def write_digit_scenes(
    output_directory: Path,
    *,
    train_images: int = 2000,
    val_images: int = 200,
    size: int = 128,
    heights: tuple[int, int] = (18, 56),
    num_classes: int = 10,
    seed: int = 0,
) -> None:
    """Write train/, val/ and their COCO JSON files. The splits use disjoint handwritten samples.

    Args:
        output_directory: created if it does not exist.
        train_images, val_images: number of images per split. An image contains up to seven digits.
        size: image width and height, in pixels.
        heights: minimum and maximum digit height, in pixels.
        num_classes: only digits below this value are used.
        seed: random seed.
    """
    digits, rng = load_digits(n_class=num_classes), np.random.default_rng(seed)
    val_samples, train_samples = np.split(rng.permutation(len(digits.images)), [len(digits.images) // 5])
    for split, samples, num_images in [("train", train_samples, train_images), ("val", val_samples, val_images)]:
        (output_directory / split).mkdir(parents=True, exist_ok=True)
        images, annotations = list[dict](), list[dict]()
        for image_id in range(num_images):
            indices = rng.choice(samples, size=rng.integers(2, 8))
            scene, boxes = _render_scene(digits.images[indices], size, heights, rng)
            images.append({"id": image_id, "file_name": f"{image_id:05d}.jpg", "width": size, "height": size})
            scene.save(output_directory / split / images[-1]["file_name"], quality=92)
            for glyph_index, box in boxes.items():
                class_id, annotation_id = int(digits.target[indices[glyph_index]]), len(annotations) + 1
                annotations.append({"id": annotation_id, "image_id": image_id, "category_id": class_id, "bbox": box})
        categories = [{"id": class_id, "name": name} for class_id, name in enumerate(DIGIT_NAMES[:num_classes])]
        content = {"images": images, "annotations": annotations, "categories": categories}
        (output_directory / f"{split}.json").write_text(json.dumps(content))


def _render_scene(
    glyphs: np.ndarray, size: int, heights: tuple[int, int], rng: np.random.Generator
) -> tuple[Image.Image, dict[int, list[int]]]:
    """Draw bright glyphs on dark noise, skipping overlaps. Return the image and the xywh boxes by glyph index."""
    scene = Image.fromarray(rng.integers(0, 110, (4, 4, 3), dtype=np.uint8)).resize((size, size))
    occupied = np.zeros((size, size), dtype=bool)
    boxes = {}
    for index, glyph in enumerate(glyphs):
        height = round(np.exp(rng.uniform(*np.log(heights))))
        mask = Image.fromarray((glyph * 255 / 16).astype(np.uint8))
        mask = mask.resize((min(size, round(height * rng.uniform(0.8, 1.1))), height))
        mask = mask.crop(mask.point(lambda level: 255 * (level > 64)).getbbox())
        x, y = (int(rng.integers(size - side + 1)) for side in mask.size)
        region = occupied[y : y + mask.height, x : x + mask.width]
        if not region.any():
            region[:] = True
            scene.paste(tuple(rng.integers(150, 256, 3).tolist()), (x, y), mask)
            boxes[index] = [x, y, *mask.size]
    return scene, boxes
