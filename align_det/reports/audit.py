"""The audit report, which shows each suspect as a crop with its label and the suggested correction."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from align_det.data.datasets.split import Record, Split
from align_det.data.image_io import read_record
from align_det.evaluation.label_issues import KINDS, Suspect
from align_det.reports.run_report import encode_jpeg, write_page

MAX_SHOWN_PER_KIND = 200
_MAX_CROP_SIDE = 256  # the displayed size
_CONTEXT_RATIO = 2.2  # of a crop's side to the long side of its boxes
_MIN_WINDOW_SIDE = 64  # image pixels


def write_audit_page(file: Path, suspects: Sequence[Suspect], split: Split, weights: str) -> None:
    """Write the top `suspects` of each kind, given by descending score. `weights` names the auditing checkpoint."""
    totals, by_image = Counter[str](), defaultdict(list)
    for rank, suspect in enumerate(suspects, start=1):
        totals[suspect.kind] += 1
        if totals[suspect.kind] <= MAX_SHOWN_PER_KIND:
            by_image[suspect.image_index].append((rank, suspect))

    cards: list[dict[str, Any]] = []
    for image_index, ranked in by_image.items():  # decodes each image once
        record = split.records[image_index]
        image = Image.fromarray(read_record(record))
        cards += [{"rank": rank} | _build_card(suspect, record, image) for rank, suspect in ranked]
    write_page(
        file,
        "audit.html",
        title="Suspected label errors",
        weights=weights,
        split=split,
        totals={kind: totals[kind] for kind in KINDS},
        limit=MAX_SHOWN_PER_KIND,
        class_ids=sorted({class_id for card in cards for class_id in card["class_ids"]}),
        cards=sorted(cards, key=lambda card: card["rank"]),
    )


def _build_card(suspect: Suspect, record: Record, image: Image.Image) -> dict[str, Any]:
    labels = [label for label in (suspect.label, suspect.suggestion) if label is not None]
    left, top, right, bottom = window = _compute_window(np.array([label.box for label in labels]), image.size)
    crop = image.crop(window)
    crop.thumbnail((_MAX_CROP_SIDE, _MAX_CROP_SIDE))
    gt_boxes = [annotation["bbox"] for annotation in record["annotations"]]
    return {
        "suspect": suspect,
        "name": Path(record["file_name"]).name,
        "path": record["file_name"],
        "class_ids": sorted({label.class_id for label in labels}),
        "window": window,
        "crop": encode_jpeg(crop),
        "gt_boxes": [box for box in gt_boxes if box[0] < right and box[2] > left and box[1] < bottom and box[3] > top],
    }


def _compute_window(boxes: np.ndarray, image_size: tuple[int, int]) -> tuple[int, int, int, int]:
    """Return a square around the (N, 4) `boxes`, shifted and clipped to fit the (width, height) `image_size`."""
    start, end = boxes[:, :2].min(0), boxes[:, 2:].max(0)
    sides = np.minimum(max(_CONTEXT_RATIO * (end - start).max(), _MIN_WINDOW_SIDE), image_size).round()
    corner = ((start + end - sides) / 2).round().clip(0, np.array(image_size) - sides)
    left, top, right, bottom = np.concatenate([corner, corner + sides]).astype(int).tolist()
    return left, top, right, bottom
