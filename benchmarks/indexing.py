"""Times reading and checking a generated COCO-sized dataset against Detectron2's load_coco_json.

python -m benchmarks.indexing DIR [IMAGES]
"""

import json
import os
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from detectron2.data.datasets import load_coco_json
from detectron2.utils.file_io import PathManager
from PIL import Image

from align_det.data import load_split

BOXES_PER_IMAGE = 860_000 / 120_000
ROUNDS = 3  # the two take turns, so that a busy moment does not count against one
PathManager.set_logging(False)


def generate(directory: Path, count: int) -> None:
    (directory / "train").mkdir(parents=True)
    for index in range(count):
        file = directory / f"train/{index:012}.jpg"
        if index % 50_000 == 0:  # a file takes only so many links
            Image.new("RGB", (640, 480), "grey").save(original := file)
        else:
            os.link(original, file)
    random, boxes = np.random.default_rng(0), round(count * BOXES_PER_IMAGE)
    rows = zip(
        random.integers(count, size=boxes).tolist(), random.uniform(1, 230, (boxes, 4)).round(2).tolist(), strict=True
    )
    content = {
        "images": [{"id": n, "file_name": f"{n:012}.jpg", "width": 640, "height": 480} for n in range(count)],
        "annotations": [
            {
                "id": n,
                "image_id": image,
                "category_id": n % 80,
                "bbox": box,
                "area": round(box[2] * box[3]),
                "iscrowd": 0,
            }
            for n, (image, box) in enumerate(rows)
        ],
        "categories": [{"id": n, "name": str(n)} for n in range(80)],
    }
    for name in ("train", "val"):
        (directory / f"{name}.json").write_text(json.dumps(content) if name == "train" else '{"images": []}')


def measure(reader: str, directory: Path) -> str:
    start = time.perf_counter()
    if reader == "ours":
        records = load_split(str(directory), "train").records
    else:
        records = load_coco_json(str(directory / "train.json"), str(directory / "train"))
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return f"{reader}: {len(records):,} images in {seconds:.1f} s, at a peak of {peak:.1f} GB"


if __name__ == "__main__":
    directory = Path(sys.argv[1])
    jobs = [] if directory.exists() else [(generate, directory, int(sys.argv[2]) if len(sys.argv) > 2 else 120_000)]
    for job in [*jobs, *[(measure, "Detectron2", directory), (measure, "ours", directory)] * ROUNDS]:
        with ProcessPoolExecutor(1) as fresh_process:
            print(fresh_process.submit(*job).result() or "Generated the dataset.")
