"""How many of the known mistakes of a corrupted dataset are among the audit's first suspects, and among cleanlab's.

    python -m benchmarks.label_mistakes DATA RESULTS...

DATA is from benchmarks.corrupt_labels. RESULTS is the coco_results.json of `align-det evaluate RUN --split train`, so
both rankings see the same predictions. Several files, such as those of folds, are joined. It needs `pip install
cleanlab`.

A ranking gets 1.5 suspects for each mistake. A suspect finds one mistake at most: one in its image whose wrong or true
box it overlaps by an IoU of 0.5.
"""

import argparse
import json
from collections import Counter, defaultdict
from itertools import product
from pathlib import Path

import numpy as np
import torch
from detectron2.structures import Boxes, BoxMode, Instances

from align_det.commands.audit import format_suspect
from align_det.data import Split, load_split
from align_det.data.formats.writers import convert_to_xywh
from align_det.evaluation.label_issues import KINDS, find_suspects
from align_det.evaluation.matching import GroundTruth
from align_det.utils.text import format_table
from benchmarks.corrupt_labels import TRUTH_FILE, Entry, compute_ious

SUSPECTS_PER_MISTAKE = 1.5


def read_results(files: list[Path], split: Split) -> list[Instances]:
    indices = {split.category_ids[name]: index for index, name in enumerate(split.classes)}
    rows = defaultdict(list)
    for entry in (entry for file in files for entry in json.loads(file.read_text())):
        rows[entry["image_id"]].append([*entry["bbox"], entry["score"], indices[entry["category_id"]]])
    detections = []
    for record in split.records:
        table = torch.tensor(rows[record["image_id"]]).view(-1, 6)
        boxes = Boxes(BoxMode.convert(table[:, :4], BoxMode.XYWH_ABS, BoxMode.XYXY_ABS))
        size = record["height"], record["width"]
        detections.append(Instances(size, pred_boxes=boxes, scores=table[:, 4], pred_classes=table[:, 5].long()))
    return detections


def match_mistakes(suspects: list[Entry], mistakes: list[Entry]) -> list[tuple[Entry, Entry]]:
    """Each mistake that is found, with its suspect."""
    left, matches = list(mistakes), []
    for suspect in suspects[: int(SUSPECTS_PER_MISTAKE * len(mistakes))]:
        for mistake in left:
            boxes = [label["bbox"] for label in (mistake["label"], mistake["truth"]) if label]
            is_in_image = Path(suspect["file_name"]).name == Path(mistake["file_name"]).name
            if is_in_image and compute_ious(suspect["bbox"], boxes).max() >= 0.5:
                left.remove(mistake)
                matches.append((mistake, suspect))
                break
    return matches


def rank_with_cleanlab(split: Split, detections: list[Instances], low: float, high: float) -> list[Entry]:
    """ObjectLab's three scores for each box, as one list. A label counts once, with its worse score."""
    from cleanlab.object_detection import rank

    labels = [{"bboxes": x.boxes.numpy(), "labels": x.classes} for x in map(GroundTruth.from_record, split.records)]
    predictions = []
    for matches in detections:
        table = np.column_stack([matches.pred_boxes.tensor, matches.scores])
        predictions.append([table[matches.pred_classes.numpy() == index] for index in range(len(split.classes))])
    given = {"labels": labels, "predictions": predictions}
    overlooked = rank.compute_overlooked_box_scores(**given, high_probability_threshold=high)
    swapped = rank.compute_swap_box_scores(**given, high_probability_threshold=high)
    misplaced = rank.compute_badloc_box_scores(**given, low_probability_threshold=low)

    suspects = []
    for index, record in enumerate(split.records):
        rows = [("missing", *row) for row in zip(overlooked[index], np.concatenate(predictions[index]), strict=True)]
        for swap, location, box in zip(swapped[index], misplaced[index], labels[index]["bboxes"], strict=True):
            rows.append(("wrong_class" if swap < location else "misplaced", min(swap, location), box))
        suspects += [
            {
                "file_name": record["file_name"],
                "kind": kind,
                "quality": quality,
                "bbox": convert_to_xywh(box[:4].tolist()),
            }
            for kind, quality, box in rows
            if not np.isnan(quality)
        ]
    return sorted(suspects, key=lambda suspect: suspect["quality"])


def format_row(name: str, suspects: list[Entry], mistakes: list[Entry]) -> list[str]:
    matches = match_mistakes(suspects, mistakes)
    hits, totals = Counter(mistake["kind"] for mistake, _ in matches), Counter(mistake["kind"] for mistake in mistakes)
    named = sum(mistake["kind"] == suspect["kind"] for mistake, suspect in matches)
    by_kind = [f"{hits[kind]}/{totals[kind]}" for kind in KINDS]
    return [name, f"{len(matches) / len(mistakes):.1%}", f"{named / len(mistakes):.1%}", *by_kind]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("results", type=Path, nargs="+")
    options = parser.parse_args()
    split = load_split(str(options.data), "train")
    detections = read_results(options.results, split)
    mistakes = list(map(json.loads, (options.data / TRUTH_FILE).read_text().splitlines()))

    ours = [format_suspect(suspect, split) for suspect in find_suspects(split, detections)]
    rows = [format_row("align-det audit", ours, mistakes)]
    rows.append(format_row("cleanlab, defaults", rank_with_cleanlab(split, detections, 0.5, 0.95), mistakes))
    # Its defaults suit a detector whose scores are near 1, so it also gets the thresholds that do best here.
    tried = {
        pair: rank_with_cleanlab(split, detections, *pair) for pair in product((0.1, 0.3, 0.5), (0.3, 0.4, 0.5, 0.7))
    }
    low, high = max(tried, key=lambda pair: len(match_mistakes(tried[pair], mistakes)))
    rows.append(format_row(f"cleanlab, best thresholds ({low}, {high})", tried[low, high], mistakes))
    print(format_table(["Ranking", "Found", "With their kind", *KINDS], rows))


if __name__ == "__main__":
    main()
