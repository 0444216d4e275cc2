import numpy as np
import pytest
from PIL import Image, ImageDraw

from align_det.data.checks.flip import find_flip_swapped_classes
from align_det.data.datasets.split import Split, make_annotation, make_record

ARROW = np.array([[0, 0.35], [0.55, 0.35], [0.55, 0], [1, 0.5], [0.55, 1], [0.55, 0.65], [0, 0.65]])
DIAMOND = np.array([[0.5, 0], [1, 0.5], [0.5, 1], [0, 0.5]])


def flip_horizontally(shape):
    return [1, 0] + shape * [-1, 1]


def write_split(directory, sample_object, classes=("a", "b"), num_images=30):
    """Draw one object per image on noise. `sample_object(class_id, rng)` returns (polygon, image half: 0 or 1)."""
    rng, records = np.random.default_rng(0), []
    for index in range(num_images):
        class_id = index % len(classes)
        shape, side = sample_object(class_id, rng)
        size, corner = rng.uniform(16, 30, 2), np.array([64 * side, 0]) + rng.uniform(0, 30, 2)
        image = Image.fromarray(rng.integers(0, 120, (64, 128, 3), dtype=np.uint8))
        ImageDraw.Draw(image).polygon((corner + shape * size).ravel().tolist(), tuple(rng.integers(130, 256, 3)))
        image.save(directory / f"{index}.png")
        records.append(make_record(str(directory / f"{index}.png"), index, 128, 64))
        records[-1]["annotations"] = [make_annotation([*corner, *corner + size], class_id)]
    return Split("", classes, records)


@pytest.mark.parametrize(
    ("sample_object", "is_swapped"),
    [
        (lambda class_id, rng: ([ARROW, flip_horizontally(ARROW)][class_id], rng.integers(2)), True),
        (lambda class_id, rng: (DIAMOND, class_id), True),
        (lambda class_id, rng: ([ARROW, DIAMOND][class_id], rng.integers(2)), False),
        (lambda class_id, rng: ([ARROW, DIAMOND][class_id], class_id), False),
        (lambda class_id, rng: ([ARROW, ARROW[:, ::-1]][class_id], rng.integers(2)), False),
        (lambda class_id, rng: (DIAMOND, rng.integers(2)), False),
    ],
    ids=["by direction", "by position", "by shape", "by shape and position", "right versus down", "identical"],
)
def test_find_flip_swapped_classes_reports_only_flip_dependent_pairs(sample_object, is_swapped, tmp_path):
    split = write_split(tmp_path, sample_object, num_images=60)
    assert find_flip_swapped_classes(split) == (("a", "b") if is_swapped else None)


def test_find_flip_swapped_classes_finds_one_pair_among_four_classes(tmp_path):
    shapes = DIAMOND, ARROW, ARROW[:, ::-1], flip_horizontally(ARROW)
    split = write_split(
        tmp_path, lambda class_id, rng: (shapes[class_id], rng.integers(2)), tuple("abcd"), num_images=100
    )
    assert find_flip_swapped_classes(split) == ("b", "d")


@pytest.mark.parametrize(
    ("names", "is_swapped"),
    [
        (("left", "right"), True),
        (("Left Hand", "right_hand"), True),
        (("turnLeft", "TurnRight"), True),
        (("L_eye", "R_eye"), True),
        (("L", "R"), False),
        (("left hand", "right foot"), False),
        (("cleft", "cright"), False),
        (("左", "右"), False),
    ],
)
def test_find_flip_swapped_classes_without_objects_uses_names(names, is_swapped):
    assert find_flip_swapped_classes(Split("", names, [])) == (names if is_swapped else None)
