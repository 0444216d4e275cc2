"""Times each interface from files to boxes, on small and on large inputs.

python -m benchmarks.latency DATA RUN...

The small images are the first of DATA's validation split, and the videos show those. The large one is their mosaic.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from align_det import Detector, keep_freed_memory
from align_det.commands.predict import write_predictions
from align_det.data import Split, load_split
from align_det.data.image_io import read_record
from align_det.data.video_io import VideoWriter
from benchmarks.tiles import build_mosaics
from benchmarks.timing import measure_median_seconds

_IMAGES = 24
_PHOTOGRAPHS = 4
_VIDEO_SIZES = (640, 480), (1920, 1080)
_PHOTOGRAPH_SIZE = 4032, 3024


def write_inputs(split: Split, directory: Path) -> dict[str, tuple[list[Path], int]]:
    """Write and return the files of each case, and how many images or frames they hold."""
    images = [read_record(record) for record in split.records[:_IMAGES]]
    small = [Path(record["file_name"]) for record in split.records[:_IMAGES]]
    photographs = [directory / f"photograph{index}.jpg" for index in range(_PHOTOGRAPHS)]
    for file, pixels in zip(photographs, images, strict=False):
        Image.fromarray(cv2.resize(pixels, _PHOTOGRAPH_SIZE)).save(file, quality=92)
    mosaic = build_mosaics(split)[1][0]
    Image.fromarray(mosaic).save(directory / "mosaic.jpg", quality=92)
    cases = {
        "The dataset's images": (small, len(small)),
        "Photographs of {}x{}".format(*_PHOTOGRAPH_SIZE): (photographs, len(photographs)),
        "A mosaic of {}x{}".format(*mosaic.shape[1::-1]): ([directory / "mosaic.jpg"], 1),
    }
    for size in _VIDEO_SIZES:
        writer = VideoWriter(directory / f"video{size[0]}.mp4", size, rate=25)
        for pixels in images:
            writer.write(np.ascontiguousarray(cv2.resize(pixels, size)))
        writer.close()
        cases["A video of {}x{}".format(*size)] = [writer.file], len(images)
    return cases


def predict_singly(detector: Detector, files: list[Path]) -> None:
    for file in files:
        detector(file)


def measure(run: str, cases: dict[str, tuple[list[Path], int]], output: Path) -> None:
    detector = Detector.load(run)
    print(f"\n{run}, in {detector.precision.name}. Milliseconds for each image or frame:\n")
    print(
        "| Input | `Detector`, singly | `Detector`, a list | `predict --no-draw` | `predict` |\n|---|---|---|---|---|"
    )
    for title, (files, count) in cases.items():
        calls = {"singly": partial(predict_singly, detector, files), "list": partial(detector, files)}
        if files[0].suffix == ".mp4":
            calls = {}
        calls |= {str(draw): partial(write_predictions, detector, files, output, draw=draw) for draw in (False, True)}
        times = [f"{1e3 * seconds / count:.0f}" for seconds in measure_median_seconds(calls, rounds=1).values()]
        print(f"| {title} | {' | '.join([''] * (4 - len(times)) + times)} |", flush=True)


if __name__ == "__main__":
    keep_freed_memory()  # as the commands do
    with tempfile.TemporaryDirectory() as directory:
        inputs = write_inputs(load_split(sys.argv[1], "val"), Path(directory))
        for run in sys.argv[2:]:
            measure(run, inputs, Path(directory, "found"))
