"""Draw boxes and masks on images, colored by class or by match outcome."""

import colorsys
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Self

import matplotlib
import numpy as np
from detectron2.structures import BitMasks, Instances, PolygonMasks
from PIL import Image, ImageDraw, ImageFont
from torchvision.ops import nms

from align_det.utils.text import escape_control_chars

OUTCOME_COLORS = {
    "true positive": (70, 220, 110),
    "false negative": (255, 90, 80),
    "false positive": (230, 130, 255),
    "wrong class": (255, 205, 50),
    "ignored": (190, 190, 190),
}
_GRID_GAP = 6
_MAX_JPEG_SIDE = 65_500


class BoxOverlay(NamedTuple):
    box: Sequence[float]  # xyxy, in the pixels of the unscaled image
    color: tuple[int, ...]
    caption: str = ""


@dataclass
class MatchOverlays:
    """One image's boxes, colored by match outcome. Only errors have captions, so that they stand out."""

    labels: list[BoxOverlay] = field(default_factory=list)
    detections: list[BoxOverlay] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)  # by the keys of OUTCOME_COLORS

    @classmethod
    def from_matches(
        cls,
        labels: Sequence[Sequence[float]],
        detections: Sequence[Sequence[float]],
        matches: Sequence[Sequence[int]],
        classes: Sequence[str],
    ) -> Self:
        """Build the overlays.

        Args:
            labels: rows of (class_id, x1, y1, x2, y2).
            detections: rows of (class_id, score, x1, y1, x2, y2).
            matches: (label index, detection index) pairs, with -1 for unmatched. A box in no pair is ignored.
            classes: the class names.
        """
        result = cls()
        for gt_index, pred_index in matches:
            gt_name = classes[int(labels[gt_index][0])] if gt_index >= 0 else None
            pred_name = classes[int(detections[pred_index][0])] if pred_index >= 0 else None
            prediction = "" if pred_name is None else f"{pred_name} {detections[pred_index][1]:.0%}"
            if pred_name is None:
                outcome, gt_caption, pred_caption = "false negative", f"FN: {gt_name}", ""
            elif gt_name is None:
                outcome, gt_caption, pred_caption = "false positive", "", f"FP: {prediction}"
            elif gt_name != pred_name:
                outcome, gt_caption, pred_caption = "wrong class", gt_name, f"{prediction}, not {gt_name}"
            else:
                outcome, gt_caption, pred_caption = "true positive", "", ""
            result.counts[outcome] += 1
            if gt_name is not None:
                result.labels.append(BoxOverlay(labels[gt_index][-4:], OUTCOME_COLORS[outcome], gt_caption))
            if pred_name is not None:
                result.detections.append(BoxOverlay(detections[pred_index][-4:], OUTCOME_COLORS[outcome], pred_caption))

        for side, (rows, overlays) in enumerate([(labels, result.labels), (detections, result.detections)]):
            used = {match[side] for match in matches}
            overlays += [BoxOverlay(row[-4:], OUTCOME_COLORS["ignored"]) for i, row in enumerate(rows) if i not in used]
            overlays.sort(key=lambda overlay: not overlay.caption)
        return result


def draw_boxes(pixels: np.ndarray, instances: Instances, classes: Sequence[str], long_side: int = 480) -> Image.Image:
    """Draw ground truth or detections, colored by class.

    Args:
        pixels: the (H, W, 3) RGB image.
        instances: with `pred_boxes`, `scores` and `pred_classes`, or with `gt_boxes` and `gt_classes`; and any masks.
        classes: the class names.
        long_side: the image is resized to this first, so that the text stays legible.
    """
    if instances.has("pred_boxes"):
        boxes, class_ids = instances.pred_boxes, instances.pred_classes.tolist()
        captions = [f"{classes[i]} {score:.0%}" for i, score in zip(class_ids, instances.scores.tolist(), strict=True)]
    else:
        boxes, class_ids = instances.gt_boxes, instances.gt_classes.tolist()
        captions = [classes[class_id] for class_id in class_ids]
    overlays = list(map(BoxOverlay, boxes.tensor.tolist(), map(get_color, class_ids), captions))
    return draw_overlays(pixels, overlays, long_side, _get_bitmasks(instances))


def draw_overlays(
    pixels: np.ndarray, overlays: Sequence[BoxOverlay], long_side: int = 480, masks: Sequence[np.ndarray] = ()
) -> Image.Image:
    """Resize `pixels` to `long_side`, and draw `overlays`, the first on top. `masks` is empty, or has one for each."""
    height, width = pixels.shape[:2]
    scale = long_side / max(height, width)
    image = Image.fromarray(pixels).resize((max(1, round(width * scale)), max(1, round(height * scale))))
    for mask, overlay in zip(masks, overlays, strict=False):
        image.paste(overlay.color, mask=Image.fromarray(mask.astype(np.uint8) * 110).resize(image.size))
    draw, font = ImageDraw.Draw(image), get_font(max(11, long_side // 42))
    for overlay in reversed(overlays):
        draw.rectangle([scale * x for x in overlay.box], outline=overlay.color, width=max(2, long_side // 400))
    for overlay in reversed(overlays):
        if overlay.caption:
            text = escape_control_chars(overlay.caption)
            _, _, text_width, text_height = font.getbbox(text)
            x = max(0, min(scale * overlay.box[0], image.width - text_width - 4))
            y = max(0, scale * overlay.box[1] - text_height - 2)
            draw.rectangle((x, y, x + text_width + 3, y + text_height + 2), fill=overlay.color)
            draw.text((x + 2, y), text, fill="black", font=font)
    return image


def draw_detections(
    pixels: np.ndarray, detections: Instances, classes: Sequence[str], long_side: int = 0
) -> Image.Image:
    """Call `draw_boxes` after class-agnostic NMS, which prevents stacked captions on one object.

    By default, the image keeps its size, or is enlarged to a long side of 640.
    """
    detections = detections[nms(detections.pred_boxes.tensor, detections.scores, iou_threshold=0.7)]
    return draw_boxes(pixels, detections, classes, long_side or min(max(640, *pixels.shape[:2]), _MAX_JPEG_SIDE))


def draw_batch(batch: Sequence[dict[str, Any]], input_format: str, classes: Sequence[str]) -> Image.Image:
    """Draw a grid of the first 16 labeled samples in `batch`, whose channel order `input_format` is "RGB" or "BGR"."""
    images = []
    for sample in [sample for sample in batch if "instances" in sample][:16]:
        image = sample["image"].flip(0) if input_format == "BGR" else sample["image"]
        images.append(draw_boxes(image.permute(1, 2, 0).numpy(), sample["instances"], classes))
    return make_image_grid(images)


def make_image_grid(images: Sequence[Image.Image], columns: int = 0) -> Image.Image:
    """Arrange `images` in rows of `columns`, or by default in a square."""
    columns = columns or math.ceil(math.sqrt(len(images)))
    rows = math.ceil(len(images) / columns)
    width, height = max(x.width for x in images) + _GRID_GAP, max(x.height for x in images) + _GRID_GAP
    grid = Image.new("RGB", (columns * width - _GRID_GAP, rows * height - _GRID_GAP), "white")
    for index, image in enumerate(images):
        grid.paste(image, (index % columns * width, index // columns * height))
    return grid


def get_color(index: int) -> tuple[int, ...]:
    hue = (0.33 + index * 0.618) % 1  # the golden ratio separates the hues of consecutive indices
    return tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(hue, 0.6, 1.0))


@cache
def get_font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(Path(matplotlib.get_data_path()) / "fonts/ttf/DejaVuSans.ttf", size)


def _get_bitmasks(instances: Instances) -> Sequence[np.ndarray]:
    masks = instances.get_fields().get("pred_masks", instances.get_fields().get("gt_masks"))
    if masks is None or not len(masks):
        return []
    if isinstance(masks, PolygonMasks):
        masks = BitMasks.from_polygon_masks(masks, *instances.image_size)
    return getattr(masks, "tensor", masks).cpu().numpy()
