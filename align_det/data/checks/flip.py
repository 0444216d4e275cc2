"""Detection of classes that a horizontal flip swaps, such as "left" and "right". They rule out flip augmentation."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import cv2
import numpy as np

from align_det.data.dataset_mapper import get_training_annotations
from align_det.data.datasets.split import Record, Split
from align_det.data.image_io import read_record

_OPPOSITES = {"left": "right", "l": "r", "west": "east", "ccw": "cw", "anticlockwise": "clockwise"}
_MAX_OBJECTS, _OBJECTS_PER_CLASS_RANGE = 2000, (12, 40)
_CROP_SIZE, _NUM_CELLS, _NUM_ORIENTATIONS = 32, 4, 8
_CONTEXT_RATIO = 0.1  # crop margin on each side, relative to the box size
_NUM_FOLDS, _RIDGE_ALPHA = 5, 0.3
# Flipping must confuse this fraction of two classes' objects, and exceed chance by this many standard deviations.
_MIN_CONFUSED_FRACTION, _MIN_Z_SCORE = 0.2, 3.0


def find_flip_swapped_classes(split: Split) -> tuple[str, str] | None:
    """Find two classes with opposite names, or two that a linear classifier confuses under flip augmentation."""
    return _find_opposite_names(split.classes) or _find_confused_classes(split)


def _find_opposite_names(classes: Sequence[str]) -> tuple[str, str] | None:
    names_by_tokens = {_tokenize_name(name): name for name in classes}
    for tokens, name in names_by_tokens.items():
        opposite = tuple(_OPPOSITES.get(token, token) for token in tokens)
        if opposite != tokens and opposite in names_by_tokens:
            return name, names_by_tokens[opposite]
    return None


def _tokenize_name(name: str) -> tuple[str, ...]:
    """Split "left_eye", "Left Eye" or "LeftEye" into words. Single letters such as "L" and "R" are not opposites."""
    tokens = tuple(token.lower() for token in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W_a-zA-Z]+", name))
    return (f"letter {name}",) if len(name) == 1 else tokens


def _find_confused_classes(split: Split) -> tuple[str, str] | None:
    samples = _sample_objects(split.records)
    classes = np.array([annotation["category_id"] for _, annotations in samples for annotation in annotations])
    if len(set(classes)) < 2:
        return None
    with ThreadPoolExecutor() as executor:
        features = np.concatenate(list(executor.map(lambda sample: _extract_features(*sample), samples)))  # (N, 2, D)
    folds = np.repeat(np.arange(len(samples)) % _NUM_FOLDS, [len(annotations) for _, annotations in samples])

    # A linear classifier trained with flips can use only the flip-invariant component: the mean of both features.
    baseline, flipped = (_cross_validate(x, classes, folds) for x in (features[:, 0], features.mean(1)))
    lost = Counter(map(frozenset, zip(classes[baseline == classes], flipped[baseline == classes], strict=True)))
    gained = Counter(map(frozenset, zip(classes[flipped == classes], baseline[flipped == classes], strict=True)))
    counts = Counter(classes)
    for first, second in combinations(sorted(counts), 2):
        pair = frozenset([first, second])
        added_errors, std = lost[pair] - gained[pair], np.sqrt(lost[pair] + gained[pair])
        if added_errors > max(_MIN_Z_SCORE * std, _MIN_CONFUSED_FRACTION * (counts[first] + counts[second])):
            return split.classes[first], split.classes[second]
    return None


def _sample_objects(records: Sequence[Record]) -> list[tuple[Record, list[dict]]]:
    """Sample up to an equal quota of objects per class, from the most frequent classes if there are too many."""
    counts = Counter(x["category_id"] for record in records for x in get_training_annotations(record))
    if len(counts) < 2:
        return []
    quota = int(np.clip(_MAX_OBJECTS // len(counts), *_OBJECTS_PER_CLASS_RANGE))
    remaining = defaultdict(int, {class_id: quota for class_id, _ in counts.most_common(_MAX_OBJECTS // quota)})
    samples = []
    for index in np.random.default_rng(0).permutation(len(records)):
        annotations, image_counts = [], Counter[int]()
        for annotation in get_training_annotations(records[index]):
            class_id = annotation["category_id"]
            # The per-image limit spreads each class over the folds.
            if remaining[class_id] and image_counts[class_id] < quota // _NUM_FOLDS:
                remaining[class_id] -= 1
                image_counts[class_id] += 1
                annotations.append(annotation)
        if annotations:
            samples.append((records[index], annotations))
    return samples


def _extract_features(record: Record, annotations: list[dict]) -> np.ndarray:
    """Return (N, 2, D) features: each object's descriptor and horizontal position, unflipped and flipped."""
    image, rows = read_record(record), []
    height, width = image.shape[:2]
    for annotation in annotations:
        corners = np.reshape(annotation["bbox"], (2, 2))
        margin = _CONTEXT_RATIO * (corners[1] - corners[0])
        left, top = np.clip(corners[0] - margin, 0, [width - 1, height - 1]).astype(int)
        right, bottom = np.maximum(np.ceil(corners[1] + margin).astype(int), [left + 1, top + 1])
        crop = cv2.resize(image[top:bottom, left:right], (_CROP_SIZE, _CROP_SIZE), interpolation=cv2.INTER_AREA) / 255
        x = corners[:, 0].mean() / width - 0.5
        rows.append([np.append(_compute_descriptor(crop), x), np.append(_compute_descriptor(crop[:, ::-1]), -x)])
    return np.array(rows)


def _compute_descriptor(crop: np.ndarray) -> np.ndarray:
    """Compute each cell's histogram of oriented gradients (Dalal and Triggs, 2005) and mean color."""
    dy, dx = np.gradient(crop.mean(2))
    orientations = np.arange(_NUM_ORIENTATIONS) * 2 * np.pi / _NUM_ORIENTATIONS
    magnitudes = np.hypot(dy, dx)[..., None] * np.cos(np.arctan2(dy, dx)[..., None] - orientations).clip(0) ** 3
    cell_size = _CROP_SIZE // _NUM_CELLS

    def pool_cells(values: np.ndarray) -> np.ndarray:
        return values.reshape(_NUM_CELLS, cell_size, _NUM_CELLS, cell_size, -1).mean((1, 3)).ravel()

    histograms = np.sqrt(pool_cells(magnitudes))
    return np.append(histograms / max(np.linalg.norm(histograms), 1e-9), pool_cells(crop) / _NUM_CELLS)


def _cross_validate(features: np.ndarray, classes: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Predict each object's class by ridge regression on the other folds."""
    predictions = np.empty_like(classes)
    class_ids, indices = np.unique(classes, return_inverse=True)
    features = np.column_stack([features - features.mean(0), np.ones(len(features))])
    for fold in np.unique(folds):
        inputs, targets = features[folds != fold], np.eye(len(class_ids))[indices[folds != fold]]
        weights = np.linalg.solve(inputs.T @ inputs + _RIDGE_ALPHA * np.eye(features.shape[1]), inputs.T @ targets)
        predictions[folds == fold] = class_ids[(features[folds == fold] @ weights).argmax(1)]
    return predictions
