"""Helpers that run the command line in tests."""

import json
from itertools import islice

import pytest

from align_det import Detector
from align_det.cli import main

EXACT = "--precision", "fp32", "--device", "cpu"


def run_cli(*args):
    main(list(map(str, args)))


def get_cli_error(*args):
    with pytest.raises(SystemExit) as stop:
        run_cli(*args)
    return stop.value.code


def interrupt_after(num_images, monkeypatch):
    """Make `Detector.detect_all` raise KeyboardInterrupt after `num_images` images."""
    detect_all = Detector.detect_all

    def detect_then_interrupt(self, samples):
        yield from islice(detect_all(self, samples), num_images)
        raise KeyboardInterrupt

    monkeypatch.setattr(Detector, "detect_all", detect_then_interrupt)


def read_json(file):
    return json.loads(file.read_text())


def write_coco_split(directory, split, image, categories, objects):
    """Write a split of one image. `categories` maps names to ids, and `objects` holds (name, xyxy box) pairs."""
    (directory / split).mkdir(parents=True)
    image.save(directory / split / "0.png")
    labels = [
        {"category_id": categories[name], "bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1)}
        for name, (x1, y1, x2, y2) in objects
    ]
    content = {
        "images": [{"id": 1, "file_name": "0.png", "width": image.width, "height": image.height}],
        "categories": [{"id": category_id, "name": name} for name, category_id in categories.items()],
        "annotations": [label | {"id": n, "image_id": 1, "iscrowd": 0} for n, label in enumerate(labels, start=1)],
    }
    (directory / f"{split}.json").write_text(json.dumps(content))
    return directory
