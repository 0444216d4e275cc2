"""Counts the shapes that a published recipe's batches take on one of 8 GPUs, and the pixels that padding adds.

python -m benchmarks.canvases COCO_JSON...
"""

import json
import sys
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from align_det.batch import PaddingPolicy
from align_det.config import build_from_config, get_config
from align_det.data.dataset_mapper import apply_augmentations
from align_det.data.loaders import ResumableBatchSampler

CONFIGS = ("tood_R50_1x", "retinanet_R50_1x", "rank_detr_R50_12ep")


def count_shapes(config: str, images: list[tuple[int, int, int]], steps: int) -> dict[str, list[tuple[int, int, int]]]:
    """From each image's height, width and objects, to each batch's padded shape: without and with shape buckets."""
    cfg = get_config(config)
    augmentations = [build_from_config(node) for node in cfg.dataloader.train.augmentations]
    divisibility = 1 if "detr" in config else 32
    paddings = {"tight": PaddingPolicy(divisibility), "few": PaddingPolicy(divisibility, cfg.dataloader.image_size)}
    repeated = images * -(-100_000 // len(images))  # in a set of COCO's size, hardly a batch mixes orientations
    stream = ResumableBatchSampler(np.array([width > height for height, width, _ in repeated]), 16, seed=0)
    detections = {name: [] for name in paddings}
    np.random.seed(0)
    for draws in islice(stream.iter_batches(0, world_size=8), steps):
        drawn = [repeated[index] for index, _ in draws]
        pixels = [apply_augmentations(np.zeros((*x[:2], 3), np.uint8), augmentations, "RGB")[0] for x in drawn]
        for name, padding in paddings.items():
            detections[name].append(
                (*padding.get_padded_size(pixels), padding.get_num_box_slots(max(x[2] for x in drawn)))
            )
    return detections


def main() -> None:
    images = []
    for file in sys.argv[1:]:
        content = json.loads(Path(file).read_bytes())
        counts = Counter(label["image_id"] for label in content["annotations"] if not label.get("iscrowd"))
        images += [(x["height"], x["width"], counts[x["id"]]) for x in content["images"]]
    print("| Config | Canvases, tight | Canvases | With the boxes' lengths | Added pixels |\n|---|---|---|---|---|")
    for config in CONFIGS:
        tight, few = count_shapes(config, images, steps=2000).values()
        added = sum(h * w for h, w, _ in few) / sum(h * w for h, w, _ in tight) - 1
        canvases = (len({shape[:2] for shape in detections}) for detections in (tight, few))
        print("| `{}` | {} | {} | {} | {:.1%} |".format(config, *canvases, len(set(few)), added))


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
