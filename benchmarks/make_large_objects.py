"""Makes a set of large objects from one class of a dataset, to check a recipe on them.

Each image is a crop around one object, which fills 45% to 95% of each side. It also prints what a fixed box scores.
Run from the repository's root: python -m benchmarks.make_large_objects DATASET CLASS OUTPUT_DIR
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from detectron2.structures import Boxes, Instances
from PIL import Image

from align_det.data import load_split
from align_det.evaluation import APEvaluator

SIZE = 320


def write_crops(source: str, split: str, name: str, directory: Path, random: np.random.Generator) -> np.ndarray:
    (directory / split).mkdir(parents=True)
    boxes = []
    dataset = load_split(source, split)
    for record in dataset.records:
        for label in record["annotations"]:
            corner, extent = np.array(label["bbox"][:2]), np.subtract(label["bbox"][2:], label["bbox"][:2])
            if dataset.classes[label["category_id"]] == name and not label["iscrowd"]:
                whole = np.array([record["width"], record["height"]])
                frame = np.minimum(extent / random.uniform(0.45, 0.95, 2), whole)
                origin = np.clip(corner - random.uniform(size=2) * (frame - extent), 0, whole - frame)
                crop = Image.open(record["file_name"]).resize((SIZE, SIZE), box=(*origin, *(origin + frame)))
                crop.save(directory / split / f"{len(boxes)}.png")
                boxes.append([*(corner - origin) / frame * SIZE, *extent / frame * SIZE])
    content = {
        "images": [{"id": index, "file_name": f"{index}.png"} for index in range(len(boxes))],
        "annotations": [{"image_id": index, "category_id": 0, "bbox": box} for index, box in enumerate(boxes)],
        "categories": [{"id": 0, "name": name}],
    }
    (directory / f"{split}.json").write_text(json.dumps(content))
    return np.array(boxes)


def main(source: str, name: str, directory: Path) -> None:
    random = np.random.default_rng(0)
    train, val = (write_crops(source, split, name, directory, random) for split in ("train", "val"))
    x, y, width, height = train.mean(0)
    box = Boxes(torch.tensor([[x, y, x + width, y + height]]))
    fixed = Instances((SIZE, SIZE), pred_boxes=box, scores=torch.ones(1), pred_classes=torch.zeros(1, dtype=torch.long))
    evaluator = APEvaluator(dataset=load_split(str(directory), "val"))
    evaluator.process(evaluator.dataset.records, [{"instances": fixed}] * len(val))
    print(f"{len(train)} and {len(val)} images. The mean training box scores", evaluator.evaluate()["bbox"])


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
