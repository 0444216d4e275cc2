"""What all sides work on. It needs nothing that a peer's environment lacks."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image

CLASSES = 80
STRIDES = (8, 16, 32, 64, 128)
SCORE_THRESHOLD = 0.02  # an untrained head then passes about as many boxes to NMS as a trained one does at 0.05
PIXEL_STD = [57.0] * 3  # the Caffe-style models get torchvision's weights too, which expect small inputs


def write_dataset(directory: Path, sizes: Sequence[tuple[int, int]], order: Sequence[int]) -> None:
    """JPEG files of COCO's weight, with 8 boxes each. The labels list them in `order`, which the peers keep."""
    (directory / "train").mkdir(parents=True)
    random, labels = np.random.default_rng(0), []
    for index, (height, width) in enumerate(sizes):
        patches = Image.fromarray(random.integers(16, 240, (12, 16, 3), dtype=np.uint8)).resize((width, height))
        grain = random.integers(-12, 13, (height, width, 3))
        pixels = (np.asarray(patches) + grain).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(directory / f"train/{index:04}.jpg", quality=92)
        labels += [_make_annotation(index, box, random) for box in _sample_boxes(random, 8, height, width)]
    images = [{"id": n, "file_name": f"{n:04}.jpg", "height": sizes[n][0], "width": sizes[n][1]} for n in order]
    (directory / "train.json").write_text(json.dumps(_make_coco(images, labels)))

    (directory / "val").mkdir()  # training needs one, and never gets as far as to use it
    Image.new("RGB", sizes[0][::-1]).save(directory / "val/0000.jpg")
    (directory / "val.json").write_text(json.dumps(_make_coco([x for x in images if x["id"] == 0], labels[:8])))


def sample_coco_sizes(count: int) -> list[tuple[int, int]]:
    """Heights and widths like COCO's: a long side of 640, mostly at 4:3 or 3:2, and a quarter upright."""
    random = np.random.default_rng(0)
    short_sides = [
        int(random.choice([480, 480, 480, 427, 427, 426, 360, random.integers(380, 641)])) for _ in range(count)
    ]
    return [(640, side) if random.uniform() < 0.25 else (side, 640) for side in short_sides]


def list_image_files(data: str) -> list[Path]:
    return sorted(Path(data, "train").glob("*.jpg"))


def make_head_outputs(boxes: int, height: int = 512, width: int = 672) -> tuple[list[list[torch.Tensor]], list[tuple]]:
    """For two images: each level's logits, side distances in strides and quality logits; and the labels."""
    torch.manual_seed(0)
    shapes = [(-(-height // stride), -(-width // stride)) for stride in STRIDES]
    logits = [1.5 * torch.randn(2, CLASSES, *shape) - 4 for shape in shapes]
    distances = [(0.6 * torch.randn(2, 4, *shape) + 0.7).exp() for shape in shapes]
    quality = [torch.randn(2, 1, *shape) for shape in shapes]
    random = np.random.default_rng(0)
    corners = [torch.tensor(_sample_boxes(random, boxes, height, width)).float() for _ in range(2)]
    labels = [(torch.cat([x[:, :2], x[:, :2] + x[:, 2:]], dim=1), torch.randint(CLASSES, (boxes,))) for x in corners]
    return [logits, distances, quality], labels


def make_scored_split(images: int = 5000, detections: int = 100) -> tuple[dict, list[dict]]:
    """COCO's labels with 7 objects an image, and results of which 21 an image lie near an object."""
    random, labels, results = np.random.default_rng(0), [], []
    for image in range(images):
        labels += (own := [_make_annotation(image, box, random) for box in _sample_boxes(random, 7, 480, 640)])
        near = [x | {"bbox": x["bbox"] * random.uniform(0.9, 1.1, 4)} for x in own * 3]
        others = [
            _make_annotation(image, box, random) for box in _sample_boxes(random, detections - len(near), 480, 640)
        ]
        results += [
            {"image_id": image, "category_id": x["category_id"], "score": float(np.float32(random.uniform()))}
            | {"bbox": (np.round(8 * np.asarray(x["bbox"])) / 8).tolist()}  # exact in float32
            for x in near + others
        ]
    return _make_coco([{"id": image, "height": 480, "width": 640} for image in range(images)], labels), results


def _sample_boxes(random: np.random.Generator, count: int, height: int, width: int) -> list[list[float]]:
    sides = np.exp(random.uniform(np.log(12), np.log(0.8 * min(height, width)), (count, 2)))
    return np.hstack([random.uniform(size=(count, 2)) * ([width, height] - sides), sides]).round(2).tolist()


def _make_annotation(image: int, box: list[float], random: np.random.Generator) -> dict:
    category = int(random.integers(CLASSES))
    return {"image_id": image, "category_id": category, "bbox": box, "area": box[2] * box[3], "iscrowd": 0}


def _make_coco(images: list[dict], labels: list[dict]) -> dict:
    return {
        "info": {},
        "images": images,
        "annotations": [label | {"id": index} for index, label in enumerate(labels, start=1)],
        "categories": [{"id": index, "name": str(index)} for index in range(CLASSES)],
    }
