"""Label writers: COCO, YOLO and Pascal VOC in the layouts that CVAT imports, and Label Studio tasks."""

import json
import logging
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote
from xml.etree import ElementTree

import yaml

from align_det.data.datasets.split import Record
from align_det.utils.text import escape_control_chars, format_truncated_list

logger = logging.getLogger(__name__)

_DECIMALS = 3  # for pixel coordinates
_IMAGE_TAG_NAME, _BOXES_TAG_NAME = "image", "label"  # link a Label Studio task to the tags of the labeling config


class LabelWriter(NamedTuple):
    """`write(root, records, classes)` expects each record's `file_name` to be a name in `image_directory`."""

    image_directory: str
    write: Callable[[Path, Sequence[Record], Sequence[str]], None]


def convert_to_coco(records: Sequence[Record], classes: Sequence[str]) -> dict[str, Any]:
    """Return the content of a COCO annotation file. Ids are 1-based, since CVAT reads category 0 as no category."""
    images, annotations = [], list[dict[str, Any]]()
    for image_id, record in enumerate(records, start=1):
        images.append({"id": image_id} | {key: record[key] for key in ("file_name", "width", "height")})
        for annotation in record["annotations"]:
            _, _, width, height = box = convert_to_xywh(annotation["bbox"])
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": annotation["category_id"] + 1,
                    "bbox": box,
                    "segmentation": [],  # CVAT requires the key
                    "area": round(width * height, _DECIMALS),
                    "iscrowd": annotation.get("iscrowd", 0),
                }
            )
    categories = [{"id": category_id, "name": name} for category_id, name in enumerate(classes, start=1)]
    return {"info": {}, "licenses": [], "categories": categories, "images": images, "annotations": annotations}


def convert_to_xywh(box: Sequence[float]) -> list[float]:
    x1, y1, x2, y2 = box
    return [round(value, _DECIMALS) for value in (x1, y1, x2 - x1, y2 - y1)]


def write_coco(root: Path, records: Sequence[Record], classes: Sequence[str]) -> None:
    _write_text(root / "annotations/instances_train.json", json.dumps(convert_to_coco(records, classes)))


def write_yolo(root: Path, records: Sequence[Record], classes: Sequence[str]) -> None:
    """Write the Ultralytics layout. An image without objects gets an empty label file."""
    # Omitting `path` and starting each line with "./" makes the dataset relocatable.
    config = {"train": "train.txt", "names": dict(enumerate(classes))}
    _write_text(root / "data.yaml", yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
    _write_lines(root / "train.txt", (f"./images/train/{record['file_name']}" for record in records))
    for record in records:
        width, height, rows = record["width"], record["height"], []
        for annotation in record["annotations"]:
            x1, y1, x2, y2 = annotation["bbox"]
            normalized = (x1 + x2) / 2 / width, (y1 + y2) / 2 / height, (x2 - x1) / width, (y2 - y1) / height
            rows.append(" ".join([str(annotation["category_id"]), *(f"{value:.8f}" for value in normalized)]))
        _write_lines(root / "labels/train" / f"{_get_stem(record)}.txt", rows)


def write_voc(root: Path, records: Sequence[Record], classes: Sequence[str]) -> None:
    """Write the Pascal VOC layout. Control characters in class names are escaped, since XML forbids them."""
    names = list(map(escape_control_chars, classes))
    _write_lines(root / "ImageSets/Main/train.txt", map(_get_stem, records))
    for record in records:
        _write_text(root / "Annotations" / f"{_get_stem(record)}.xml", _serialize_xml(_build_voc_xml(record, names)))
    if invalid := format_truncated_list([name for name in names if ":" in name or name.startswith("#")]):
        logger.warning("CVAT's labelmap.txt does not allow the class name %s. For CVAT, choose COCO or YOLO.", invalid)
    else:
        _write_lines(root / "labelmap.txt", (f"{name}:::" for name in names))


LABEL_WRITERS = {
    "coco": LabelWriter("images/train", write_coco),
    "yolo": LabelWriter("images/train", write_yolo),
    "voc": LabelWriter("JPEGImages", write_voc),
}


def build_labeling_config(classes: Sequence[str]) -> str:
    """Return the XML labeling config that displays the tasks of `build_task` in Label Studio."""
    view = ElementTree.Element("View")
    ElementTree.SubElement(view, "Image", name=_IMAGE_TAG_NAME, value=f"${_IMAGE_TAG_NAME}", zoom="true")
    choices = ElementTree.SubElement(view, "RectangleLabels", name=_BOXES_TAG_NAME, toName=_IMAGE_TAG_NAME)
    for name in classes:
        ElementTree.SubElement(choices, "Label", value=escape_control_chars(name))
    return _serialize_xml(view)


def build_task(record: Record, classes: Sequence[str], image_directory: str) -> dict[str, Any]:
    """Convert one image's detections to a Label Studio task, the only label format that it imports.

    Args:
        record: each of its annotations has a "score".
        classes: class names.
        image_directory: directory of the record's `file_name`, relative to Label Studio's document root.
    """
    width, height, results = record["width"], record["height"], []
    for index, annotation in enumerate(record["annotations"]):
        x1, y1, x2, y2 = annotation["bbox"]
        normalized = {"x": x1 / width, "y": y1 / height, "width": (x2 - x1) / width, "height": (y2 - y1) / height}
        percentages = {key: round(100 * value, 6) for key, value in normalized.items()}
        class_name = escape_control_chars(classes[annotation["category_id"]])
        results.append(
            {
                "id": f"box{index}",
                "type": "rectanglelabels",
                "from_name": _BOXES_TAG_NAME,
                "to_name": _IMAGE_TAG_NAME,
                "original_width": width,
                "original_height": height,
                "image_rotation": 0,
                "value": percentages | {"rotation": 0, "rectanglelabels": [class_name]},
                "score": round(annotation["score"], 4),
            }
        )
    url = "/data/local-files/?d=" + quote(f"{image_directory}/{record['file_name']}")
    return {"data": {_IMAGE_TAG_NAME: url}, "predictions": [{"model_version": "align_det", "result": results}]}


def _build_voc_xml(record: Record, classes: Sequence[str]) -> ElementTree.Element:
    def add_children(parent: ElementTree.Element, **values: object) -> None:
        for tag, value in values.items():
            ElementTree.SubElement(parent, tag).text = str(value)

    root = ElementTree.Element("annotation")
    add_children(root, filename=record["file_name"])
    add_children(ElementTree.SubElement(root, "size"), width=record["width"], height=record["height"], depth=3)
    for annotation in record["annotations"]:
        node = ElementTree.SubElement(root, "object")
        add_children(node, name=classes[annotation["category_id"]], truncated=0, difficult=0)
        x1, y1, x2, y2 = annotation["bbox"]
        sides = {"xmin": x1 + 1, "ymin": y1 + 1, "xmax": x2, "ymax": y2}  # VOC coordinates are 1-based and inclusive
        add_children(ElementTree.SubElement(node, "bndbox"), **{tag: round(x, _DECIMALS) for tag, x in sides.items()})
    return root


def _serialize_xml(root: ElementTree.Element) -> str:
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode") + "\n"


def _get_stem(record: Record) -> str:
    return Path(record["file_name"]).stem


def _write_lines(file: Path, lines: Iterable[str]) -> None:
    _write_text(file, "".join(f"{line}\n" for line in lines))


def _write_text(file: Path, text: str) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text, encoding="utf-8")
