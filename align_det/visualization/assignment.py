"""Visualize label assignments, and the alignment of classification scores with localization quality."""

import textwrap
from dataclasses import dataclass

import matplotlib
import numpy as np
from PIL import Image, ImageDraw
from torch import Tensor

from align_det.ops.boxes import boxes_from_centers, get_box_centers, get_box_sizes
from align_det.utils.text import escape_control_chars
from align_det.visualization.boxes import get_color, get_font

_PANEL_SIZE, _CROP_SIZE, _CAPTION_HEIGHT = 560, 190, 24  # pixels
_BEST_SCORE_COLOR, _BEST_IOU_COLOR = (255, 60, 60), (0, 220, 255)


@dataclass(frozen=True)
class AssignedPoints:
    """The positive and the ambiguous locations of one assigner."""

    points: Tensor  # (P, 2)
    gt_indices: Tensor  # (P,): -1 for an ambiguous location that is not positive
    levels: Tensor  # (P,)
    ambiguous: Tensor  # (P,)
    boxes: Tensor | None = None  # (P, 4): the predicted boxes, for queries


@dataclass(frozen=True)
class ObjectMaps:
    """The score and IoU maps of the C candidates around one ground-truth box."""

    name: str
    box: Tensor  # (4,)
    cells: Tensor  # (C, 4): each candidate's rectangle in the heatmap
    scores: Tensor  # (C,)
    ious: Tensor  # (C,)
    boxes: Tensor  # (C, 4): the predicted boxes

    @property
    def is_aligned(self) -> bool:
        return bool(self.ious[self.scores.argmax()] == self.ious.max())


def draw_assignment(image: Image.Image, gt_boxes: Tensor, title: str, assigned: AssignedPoints | str) -> Image.Image:
    """Draw each location in its object's color, with a radius by pyramid level and a white ring if it is ambiguous.

    Args:
        image: the model's input.
        gt_boxes: (G, 4) in the pixels of `image`.
        title: the assigner's name.
        assigned: the assigner's result, or the reason why it is incompatible with the model.
    """
    scale = _PANEL_SIZE / max(image.size)
    panel = _dim_image(image.resize([max(1, round(side * scale)) for side in image.size]), 0.5)
    draw = ImageDraw.Draw(panel)
    if isinstance(assigned, str):
        draw.text((12, 12), textwrap.fill(assigned, panel.width // 9), "white", get_font(14))
        return add_caption(panel, title)

    for gt_index, box in enumerate((gt_boxes * scale).tolist()):
        draw.rectangle(box, outline=get_color(gt_index), width=2)
    for box in [] if assigned.boxes is None else (assigned.boxes * scale).tolist():
        draw.rectangle(box, outline="white")
    columns = assigned.levels, assigned.points * scale, assigned.gt_indices, assigned.ambiguous
    rows = zip(*(column.tolist() for column in columns), strict=True)
    for level, (x, y), gt_index, is_ambiguous in sorted(rows, key=lambda row: -row[0]):  # small dots end up on top
        radius = 3 + 2 * level
        draw.ellipse(_make_square(x, y, radius), fill=get_color(gt_index) if gt_index >= 0 else None, outline="black")
        if is_ambiguous:
            draw.ellipse(_make_square(x, y, radius + 3), outline="white", width=2)
    positives = assigned.gt_indices[assigned.gt_indices >= 0]
    counts = [f"{len(positives)} positives", f"{int(assigned.ambiguous.sum())} ambiguous"]
    if num_unassigned := len(gt_boxes) - len(positives.unique()):
        counts.append(f"{num_unassigned} unassigned objects")
    return add_caption(panel, f"{title}: {', '.join(counts)}")


def draw_object_maps(image: Image.Image, maps: ObjectMaps) -> Image.Image:
    """Draw three crops: the highest-score and the highest-IoU predicted boxes, the score map, and the IoU map."""
    window_size = (1.4 * get_box_sizes(maps.box).max()).clamp(min=24).expand(2)
    window = boxes_from_centers(get_box_centers(maps.box), window_size).round()
    crop = image.crop(tuple(window.int().tolist())).resize((_CROP_SIZE, _CROP_SIZE))

    def to_crop_coords(boxes: Tensor) -> list:
        corners = (boxes - window[:2].tile(2)) * _CROP_SIZE / get_box_sizes(window).tile(2)
        return corners.maximum(corners[..., :2].tile(2)).tolist()

    best_iou_index, best_score_index = int(maps.ious.argmax()), int(maps.scores.argmax())
    strip = Image.new("RGB", (3 * _CROP_SIZE + 4, _CROP_SIZE), "white")
    for column, (name, values) in enumerate([("", None), ("score", maps.scores), ("IoU", maps.ious)]):
        panel = _dim_image(crop, 1 if values is None else 0.5)
        draw = ImageDraw.Draw(panel, "RGBA")
        if values is not None:
            for cell, color in zip(to_crop_coords(maps.cells), _apply_colormap(values), strict=True):
                draw.rectangle(cell, fill=color)
            text = f"{name} {values.min():.2f} to {values.max():.2f}"
            draw.text((3, 2), text, "white", get_font(12), stroke_width=2, stroke_fill="black")
        draw.rectangle(to_crop_coords(maps.box), outline="white")
        for index, color, radius in [(best_iou_index, _BEST_IOU_COLOR, 7), (best_score_index, _BEST_SCORE_COLOR, 4)]:
            x1, y1, x2, y2 = to_crop_coords(maps.cells[index])
            draw.ellipse(_make_square((x1 + x2) / 2, (y1 + y2) / 2, radius), fill=color, outline="black")
            if values is None:
                draw.rectangle(to_crop_coords(maps.boxes[index]), outline=color, width=2)
        strip.paste(panel, (column * (_CROP_SIZE + 2), 0))
    iou, max_iou = maps.ious[best_score_index], maps.ious.max()
    summary = f"aligned, IoU {iou:.2f}" if maps.is_aligned else f"IoU {iou:.2f} at the top score, maximum {max_iou:.2f}"
    return add_caption(strip, f"{maps.name}: {summary}")


def add_caption(image: Image.Image, text: str) -> Image.Image:
    text, font = escape_control_chars(text), get_font(14)
    result = Image.new(
        "RGB", (max(image.width, int(font.getlength(text)) + 4), image.height + _CAPTION_HEIGHT), "white"
    )
    result.paste(image, (0, _CAPTION_HEIGHT))
    ImageDraw.Draw(result).text((2, 4), text, "black", font)
    return result


def _apply_colormap(values: Tensor) -> list[tuple[int, ...]]:
    normalized = (values - values.min()) / (values.max() - values.min()).clamp(min=1e-9)
    return list(map(tuple, matplotlib.colormaps["viridis"](normalized.numpy(), alpha=0.85, bytes=True).tolist()))


def _dim_image(image: Image.Image, brightness: float) -> Image.Image:
    return Image.fromarray((np.asarray(image) * brightness).astype(np.uint8))


def _make_square(x: float, y: float, radius: float) -> list[float]:
    return [x - radius, y - radius, x + radius, y + radius]
