"""Copies a COCO dataset with 5% of its training labels corrupted, evenly over five kinds of mistake.

    python -m benchmarks.corrupt_labels DATA OUTPUT [--seed N]

DATA holds train.json, val.json and images/. OUTPUT gets the same, with a link for the images, and mistakes.jsonl,
which has a line for each corruption: its `kind`, the image's `file_name`, the wrong `label` and the `truth`.

    missing      The label is removed.
    spurious     A label's size and class are copied to a place where they overlap no label by an IoU of 0.1.
    wrong_class  The label gets any other class.
    misplaced    The box is shifted and stretched, to an IoU of 0.2 to 0.5 with the true one.
    duplicate    The label is repeated with a slightly different box, at an IoU of 0.7 to 0.95.
"""

import argparse
import json
import shutil
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask

KINDS = ("missing", "spurious", "wrong_class", "misplaced", "duplicate")
TRUTH_FILE = "mistakes.jsonl"
Entry = dict[str, Any]  # an image or an annotation of the COCO file


def compute_ious(box: list[float], others: list[list[float]]) -> np.ndarray:
    """Return the IoU of an xywh box with each of the others."""
    return mask.iou([box], others, [0] * len(others))[0]


def shift_box(box: list[float], image: Entry, spread: float, iou: tuple[float, float], random: Any) -> list[float]:
    """Sample a box inside the image whose IoU with `box` is in the given range."""
    corner, size, limits = np.array(box[:2]), np.array(box[2:]), [image["width"], image["height"]]
    while True:
        center = corner + size * (0.5 + random.normal(0, spread, 2))
        half = size * np.exp(random.normal(0, spread, 2)) / 2
        start, end = (center - half).clip(0, limits), (center + half).clip(0, limits)
        candidate = [*start.round(2).tolist(), *(end - start).round(2).tolist()]
        if iou[0] <= compute_ious(candidate, [box])[0] < iou[1]:
            return candidate


def sample_background_box(box: list[float], image: Entry, taken: list[list[float]], random: Any) -> list[float]:
    """Sample a box of the same size that overlaps no `taken` box, shrinking it until it fits."""
    size, limits = np.array(box[2:], float), np.array([image["width"], image["height"]])
    while True:
        candidate = [*(random.random(2) * (limits - size)).round(2).tolist(), *size.round(2).tolist()]
        if compute_ious(candidate, taken).max() < 0.1:
            return candidate
        size *= 0.995


def corrupt(dataset: dict[str, Any], seed: int, fraction: float = 0.05) -> tuple[dict[str, Any], list[Entry]]:
    """Return the corrupted dataset and its mistakes. No label is touched twice."""
    random = np.random.default_rng(seed)
    images, labels = {image["id"]: image for image in dataset["images"]}, dataset["annotations"]
    usable = [n for n, label in enumerate(labels) if min(label["bbox"][2:]) > 0 and not label.get("iscrowd")]
    count = round(fraction * len(labels) / len(KINDS)) * len(KINDS)
    chosen = dict(zip(random.choice(usable, count, replace=False).tolist(), cycle(KINDS)))

    kept, mistakes = [label for n, label in enumerate(labels) if n not in chosen], []
    for index, kind in chosen.items():
        truth, wrong = labels[index], None
        image, box = images[truth["image_id"]], truth["bbox"]
        if kind == "spurious":
            taken = [label["bbox"] for label in labels if label["image_id"] == image["id"]]
            wrong = truth | {"bbox": sample_background_box(box, image, taken, random)}
        elif kind == "wrong_class":
            others = [category["id"] for category in dataset["categories"] if category["id"] != truth["category_id"]]
            wrong = truth | {"category_id": others[random.integers(len(others))]}
        elif kind == "misplaced":
            wrong = truth | {"bbox": shift_box(box, image, 0.3, (0.2, 0.5), random)}
        elif kind == "duplicate":
            wrong = truth | {"bbox": shift_box(box, image, 0.05, (0.7, 0.95), random)}
        if wrong is not None:
            kept.append(wrong | {"area": wrong["bbox"][2] * wrong["bbox"][3]})
        if kind in ("spurious", "duplicate"):
            kept.append(truth)
        described = {"label": wrong, "truth": None if kind == "spurious" else truth}
        described = {name: x and {key: x[key] for key in ("category_id", "bbox")} for name, x in described.items()}
        mistakes.append({"kind": kind, "file_name": image["file_name"], **described})

    # Neither a label's place in the file nor its id may give it away.
    shuffled = [kept[location] | {"id": index} for index, location in enumerate(random.permutation(len(kept)), start=1)]
    return dataset | {"annotations": shuffled}, mistakes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    dataset, mistakes = corrupt(json.loads((options.data / "train.json").read_text()), options.seed)
    options.output.mkdir(parents=True)
    (options.output / "train.json").write_text(json.dumps(dataset))
    (options.output / TRUTH_FILE).write_text("".join(json.dumps(mistake) + "\n" for mistake in mistakes))
    shutil.copyfile(options.data / "val.json", options.output / "val.json")
    (options.output / "images").symlink_to((options.data / "images").resolve())
    print(f"{options.output}: {len(mistakes)} mistakes among {len(dataset['annotations'])} labels.")


if __name__ == "__main__":
    main()
