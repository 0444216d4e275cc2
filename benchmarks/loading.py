"""How many training images a second the GPU recipe's loader makes, with mosaics, for each number of workers.

python -m benchmarks.loading DATA [--image-size PIXELS] [--workers N...]
"""

import argparse
import time
from functools import partial
from itertools import islice

import cv2
import torch

from align_det.batch import IterationBatch, PaddingPolicy
from align_det.config import build_from_config, get_config

_NUM_ITERATIONS = 100


def measure_throughput(data: str, image_size: int, workers: int) -> float:
    cfg = get_config("finetune/vit")
    cfg.dataloader.update(source=data, image_size=image_size)
    loader = build_from_config(cfg.dataloader.train, num_workers=workers, max_iter=None)
    steps = loader.iter_batches(partial(IterationBatch.from_samples, padding=PaddingPolicy(32)))
    for _ in islice(steps, _NUM_ITERATIONS):  # each image is decoded at its first use
        pass
    start = time.perf_counter()
    images = sum(len(batch) for step in islice(steps, _NUM_ITERATIONS) for batch in step.micro_batches)
    return images / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--image-size", type=int, default=640)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2, 8])
    args = parser.parse_args()
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    for workers in args.workers:
        print(f"{workers} workers: {measure_throughput(args.data, args.image_size, workers):.0f} images a second")


if __name__ == "__main__":
    main()
