"""Merge the detections of an image's overlapping tiles into one box per object.

Two detections match if they have the same class and overlap within the intersection of their windows. The rule covers
complete boxes and fragments (boxes that a window truncates) alike.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Self

import numpy as np
import torch
from detectron2.structures import Boxes, Instances
from torch import Tensor

from align_det.ops.boxes import iou

Window = tuple[int, int, int, int]  # left, top, right, bottom

_MIN_OVERLAP = 0.5  # the minimum IoU of two detections of one object
_EDGE_MARGIN = 0.01  # a fraction of the window's short side; a box this close to an edge is truncated
_INWARD_SIGNS = torch.tensor([1, 1, -1, -1])


@dataclass(frozen=True)
class TileDetections:
    """The detections in one window of an image, in image coordinates."""

    window: Window
    level: int  # 0 for the finest tiles; the whole image has the highest
    boxes: Tensor  # (N, 4)
    scores: Tensor  # (N,)
    classes: Tensor  # (N,)

    def where(self, keep: Tensor) -> Self:
        return replace(self, boxes=self.boxes[keep], scores=self.scores[keep], classes=self.classes[keep])


def is_within(boxes: Tensor, window: Window, image_size: tuple[int, int]) -> Tensor:
    """Return the (N,) mask of the `boxes` that `window` does not truncate. The image border truncates none."""
    (left, top, right, bottom), (height, width) = window, image_size
    is_outer_edge = torch.tensor([left == 0, top == 0, right == width, bottom == height])
    gaps = (boxes - torch.tensor(window)) * _INWARD_SIGNS
    return ((gaps >= _EDGE_MARGIN * min(right - left, bottom - top)) | is_outer_edge).all(1)


def merge_tile_detections(tiles: Sequence[TileDetections], image_size: tuple[int, int]) -> Instances:
    """Return one detection per object, by descending score. `image_size` is (height, width)."""
    tiles = _remove_redundant_fragments(tiles, image_size)
    boxes = torch.cat([tile.boxes for tile in tiles]).numpy()
    scores = torch.cat([tile.scores for tile in tiles])
    is_complete = torch.cat([is_within(tile.boxes, tile.window, image_size) for tile in tiles]).tolist()
    tile_indices = [index for index, tile in enumerate(tiles) for _ in range(len(tile.scores))]

    leaders, merged = [], []
    for group in _group_matches(scores, is_complete, tile_indices, _find_matches(tiles)):
        complete = [member for member in group if is_complete[member]]
        if complete:
            box = boxes[min(complete, key=lambda member: tiles[tile_indices[member]].level)]
        else:
            box = np.concatenate([boxes[group, :2].min(0), boxes[group, 2:].max(0)])
        leaders.append(group[0])
        merged.append(box)
    classes = torch.cat([tile.classes for tile in tiles])
    merged_boxes = Boxes(torch.from_numpy(np.array(merged, np.float32).reshape(-1, 4)))
    return Instances(image_size, pred_boxes=merged_boxes, scores=scores[leaders], pred_classes=classes[leaders])


def _find_overlapping_tiles(tiles: Sequence[TileDetections]) -> Iterator[tuple[int, int, Tensor]]:
    """Yield the indices of each pair of overlapping tiles that have detections, and their intersection."""
    indices = [index for index, tile in enumerate(tiles) if len(tile.scores)]
    windows = np.array([tiles[index].window for index in indices]).reshape(-1, 4)
    for position, window in enumerate(windows):
        earlier = windows[:position]
        intersection = np.hstack([np.maximum(earlier[:, :2], window[:2]), np.minimum(earlier[:, 2:], window[2:])])
        for other in np.flatnonzero((intersection[:, 2:] > intersection[:, :2]).all(1)):
            yield indices[other], indices[position], torch.from_numpy(intersection[other]).float()


def _remove_redundant_fragments(tiles: Sequence[TileDetections], image_size: tuple[int, int]) -> list[TileDetections]:
    """Drop each fragment that lies within a neighboring tile, which shows more of its object."""
    is_fragment = [~is_within(tile.boxes, tile.window, image_size) for tile in tiles]
    keep = [torch.ones_like(mask) for mask in is_fragment]
    for first, second, _ in _find_overlapping_tiles(tiles):
        if tiles[first].level == tiles[second].level:
            for own, other in ((first, second), (second, first)):
                keep[own] &= ~(is_fragment[own] & is_within(tiles[own].boxes, tiles[other].window, image_size))
    return [tile.where(rows) for tile, rows in zip(tiles, keep, strict=True)]


def _find_matches(tiles: Sequence[TileDetections]) -> dict[int, list[tuple[float, int]]]:
    """Map each detection's index, counted across all tiles, to the (IoU, index) of each of its matches."""
    starts = [0, *accumulate(len(tile.scores) for tile in tiles)]
    matches = defaultdict(list)
    for first, second, intersection in _find_overlapping_tiles(tiles):
        lowest, highest = intersection[:2].tile(2), intersection[2:].tile(2)
        firsts, seconds = (tiles[index].boxes.clamp(lowest, highest) for index in (first, second))
        overlaps = iou(firsts.unsqueeze(1), seconds) * (tiles[first].classes.unsqueeze(1) == tiles[second].classes)
        pairs = (overlaps >= _MIN_OVERLAP).nonzero()
        for (row, column), value in zip(pairs.tolist(), overlaps[pairs.unbind(1)].tolist(), strict=True):
            matches[starts[first] + row].append((value, starts[second] + column))
            matches[starts[second] + column].append((value, starts[first] + row))
    return matches


def _group_matches(
    scores: Tensor, is_complete: list[bool], tile_indices: list[int], matches: dict[int, list[tuple[float, int]]]
) -> Iterator[list[int]]:
    """Group greedily by score: a leader takes its best match in each other tile, and so does each fragment."""
    visited: set[int] = set()
    for leader in scores.argsort(descending=True, stable=True).tolist():
        if leader in visited:
            continue
        visited.add(leader)
        group, used_tiles = [leader], {tile_indices[leader]}
        for member in group:  # `group` grows during the loop
            if member != leader and is_complete[member]:
                continue
            for _, other in sorted(matches.get(member, []), reverse=True):
                if other not in visited and tile_indices[other] not in used_tiles:
                    visited.add(other)
                    used_tiles.add(tile_indices[other])
                    group.append(other)
        yield group
