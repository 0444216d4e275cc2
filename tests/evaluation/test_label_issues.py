"""Test the ranking of label errors, with simulated detections of the true objects."""

import numpy as np
import pytest
import torch
from detectron2.structures import Boxes, Instances

from align_det.commands.audit import format_suspect
from align_det.data.datasets.split import Split, make_annotation, make_record
from align_det.data.formats.writers import convert_to_coco
from align_det.evaluation.label_issues import find_suspects
from benchmarks.corrupt_labels import compute_ious, corrupt
from benchmarks.label_mistakes import match_mistakes

CLASSES, SIDE = ("cat", "dog", "bird"), 400
CAT = [10, 10, 50, 50]


def make_detections(rows):
    """Build detections from rows of (x1, y1, x2, y2, score, class_id)."""
    table = torch.tensor(rows, dtype=torch.float32).view(-1, 6)
    return Instances((SIDE, SIDE), pred_boxes=Boxes(table[:, :4]), scores=table[:, 4], pred_classes=table[:, 5].long())


def make_scenes(seed, median_scores=(0.8, 0.8, 0.8)):
    """Simulate 40 images of 5 detected objects, plus low-score detections of other classes and of background."""
    rng, records, detections = np.random.default_rng(seed), [], []
    for image_index in range(40):
        record, rows = make_record(f"{image_index}.jpg", image_index, SIDE, SIDE), []
        for index, cell in enumerate(rng.permutation(16)[:9]):
            corner = 100 * np.array(divmod(cell, 4)) + rng.uniform(0, 30, 2)
            box, class_id = np.concatenate([corner, corner + rng.uniform(30, 60, 2)]), int(rng.integers(3))
            other_class = (class_id + 1) % 3
            rows.append([*box, median_scores[other_class] * rng.uniform(0.1, 0.4), other_class])
            if index < 5:
                record["annotations"].append(make_annotation(box.tolist(), class_id))
                rows.append([*box + rng.normal(0, 1, 4), median_scores[class_id] * rng.uniform(0.8, 1.2), class_id])
        records.append(record)
        detections.append(make_detections(rows))
    return records, detections


@pytest.mark.parametrize("median_scores", [(0.8, 0.8, 0.8), (0.2, 0.2, 0.2), (0.8, 0.5, 0.3)])
@pytest.mark.parametrize("seed", range(2))
def test_find_suspects_corrupted_labels_rank_first_with_kind_and_suggestion(seed, median_scores):
    records, detections = make_scenes(seed, median_scores)
    dataset, mistakes = corrupt(convert_to_coco(records, CLASSES), seed, fraction=0.1)
    for record in records:
        record["annotations"] = []
    for label in dataset["annotations"]:
        x, y, width, height = label["bbox"]
        records[label["image_id"] - 1]["annotations"].append(
            make_annotation([x, y, x + width, y + height], label["category_id"] - 1)
        )

    split = Split("set", CLASSES, records)
    matches = match_mistakes([format_suspect(suspect, split) for suspect in find_suspects(split, detections)], mistakes)
    assert len(matches) == len(mistakes) == 20
    for mistake, suspect in matches:
        assert suspect["kind"] == mistake["kind"]
        if mistake["kind"] in ("spurious", "duplicate"):
            assert suspect["suggestion"] is None
        else:
            assert suspect["suggestion"]["category_name"] == CLASSES[mistake["truth"]["category_id"] - 1]
            assert compute_ious(suspect["suggestion"]["bbox"], [mistake["truth"]["bbox"]]) > 0.8


def find_kinds_with_extra_image(labels, rows):
    records, detections = make_scenes(0)
    records.append(make_record("last.jpg", 40, SIDE, SIDE) | {"annotations": labels})
    suspects = find_suspects(Split("set", CLASSES, records), [*detections, make_detections(rows)])
    return [(suspect.image_index, suspect.kind) for suspect in suspects if suspect.score > 0.3]


@pytest.mark.parametrize(
    ("labels", "rows", "kinds"),
    [
        ([], [], []),
        ([], [[*CAT, 0.8, 0], [*CAT, 0.7, 1]], ["missing"]),  # one object, regardless of its class
        ([make_annotation(CAT, 0)], [], ["spurious"]),
        ([make_annotation(CAT, 0, difficult=True)], [], []),
        ([make_annotation([0, 0, 300, 300], 0, crowd=True)], [[*CAT, 0.8, 0]], []),
        ([make_annotation(CAT, 0), make_annotation(CAT, 1)], [[*CAT, 0.8, 0]], ["duplicate"]),
        (
            [make_annotation(CAT, 0), make_annotation([11, 10, 51, 50], 1)],
            [[*CAT, 0.8, 0], [*CAT, 0.8, 1]],
            [],
        ),  # two objects with one box
        ([make_annotation([30, 10, 70, 50], 0)], [[*CAT, 0.8, 0]], ["misplaced"]),  # not also reported as missing
    ],
)
def test_find_suspects_known_cases_return_expected_kinds(labels, rows, kinds):
    assert find_kinds_with_extra_image(labels, rows) == [(40, kind) for kind in kinds]


def test_find_suspects_without_detections_returns_empty():
    records, _ = make_scenes(0)
    assert find_suspects(Split("set", CLASSES, records), [make_detections([])] * len(records)) == []
