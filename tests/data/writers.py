"""Writers of one small dataset in each annotation format, and helpers that read it back."""

import json
import os

import numpy as np
from PIL import Image

from align_det.commands.check import DatasetReport
from align_det.data import load_split
from tests.helpers import get_error_message

WIDTH, HEIGHT = 40, 32
# name: [(class, x1, y1, x2, y2)]
LABELS = {"a": [("cat", 4, 6, 20, 30), ("dog", 0, 0, 40, 32)], "b é": [("dog", 9, 9, 10, 10)], "c": []}


def write_images(directory, names=LABELS):
    """Write solid images whose color depends on the directory and file names, so that splits have no duplicates."""
    directory.mkdir(parents=True, exist_ok=True)
    for name in names:
        shade = 60 * ("val" in str(directory.parts[-2:]).lower()) + 9 * ord(name[0]) % 160
        Image.new("RGB", (WIDTH, HEIGHT), (shade, 0, 0)).save(directory / f"{name}.jpg")


def make_coco_content():
    objects = [(image, *label) for image, labels in enumerate(LABELS.values()) for label in labels]
    return {
        "images": [{"id": i, "file_name": f"{name}.jpg", "width": 40, "height": 32} for i, name in enumerate(LABELS)],
        "categories": [{"id": 10, "name": "dog"}, {"id": 2, "name": "cat"}],
        "annotations": [
            {"image_id": image, "category_id": {"cat": 2, "dog": 10}[name], "bbox": [x1, y1, x2 - x1, y2 - y1]}
            for image, name, x1, y1, x2, y2 in objects
        ],
    }


def write_coco(root, file="{}.json", images="{}", content=None, splits=("train", "val")):
    for split in splits:
        write_images(root / images.format(split))
        (root / file.format(split)).parent.mkdir(exist_ok=True)
        (root / file.format(split)).write_text(json.dumps(content or make_coco_content()))
    return root


def write_voc(root, labels="Annotations", images="JPEGImages", lists=("train", "val")):
    write_images(root / images)
    (root / labels).mkdir(parents=True, exist_ok=True)
    for stem, objects in LABELS.items():
        box = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
        body = "".join(
            f"<object><name>{n}</name>{box.format(a + 1, b + 1, c, d)}</object>" for n, a, b, c, d in objects
        )
        size = "<size><width>40</width><height>32</height></size>"
        (root / labels / f"{stem}.xml").write_text(f"<annotation>{size}{body}</annotation>", encoding="utf-8")
    for split in lists:
        (root / "ImageSets/Main").mkdir(parents=True, exist_ok=True)
        (root / f"ImageSets/Main/{split}.txt").write_text("\n".join(LABELS), encoding="utf-8")
    return root


def write_yolo(root, layout="{split}/{kind}", config=None, polygons=False):
    def format_row(name, *box):
        x1, y1, x2, y2 = (value / side for value, side in zip(box, [WIDTH, HEIGHT] * 2, strict=True))
        shape = [x1, y1, x2, y1, x2, y2] if polygons else [(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1]
        return " ".join([str(["cat", "dog"].index(name)), *(f"{value:.6f}" for value in shape)])

    for split in ("train", "valid"):
        write_images(root / layout.format(split=split, kind="images"))
        (labels := root / layout.format(split=split, kind="labels")).mkdir(parents=True, exist_ok=True)
        for stem, objects in LABELS.items():
            if objects or split == "train":  # a background image has an empty label file in train, and none in valid
                (labels / f"{stem}.txt").write_text("\n".join(format_row(*label) for label in objects))
    roboflow = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnc: 2\nnames: [cat, dog]"
    (root / "data.yaml").write_text(config or roboflow)
    return root


def write_crowdhuman(root, lines=None):
    write_images(root / "Images")
    people = {
        name: [{"tag": "person", "fbox": [x1, y1, x2 - x1, y2 - y1]} for _, x1, y1, x2, y2 in objects]
        for name, objects in LABELS.items()
    }
    lines = lines or [json.dumps({"ID": name, "gtboxes": boxes}) for name, boxes in people.items()]
    for split in ("train", "val"):
        (root / f"annotation_{split}.odgt").write_text("\n".join(lines))
    return root


def write_labelme(root, labels=".", images="."):
    write_images(root / images)
    (root / labels).mkdir(parents=True, exist_ok=True)
    for stem, objects in LABELS.items():
        # The bottom-right corner comes first.
        shapes = [{"label": n, "points": [[c, d], [a, b]], "shape_type": "rectangle"} for n, a, b, c, d in objects]
        path = os.path.relpath(root / images / f"{stem}.jpg", root / labels).replace("/", "\\")
        content = {"version": "5.4.1", "shapes": shapes, "imagePath": path, "imageWidth": 40, "imageHeight": 32}
        (root / labels / f"{stem}.json").write_text(json.dumps(content, indent=1))
    return root


def write_cvat(root, subsets=("Train", "Validation"), extra_shapes=""):
    """Write a CVAT project. `extra_shapes` is the XML for the image without boxes."""
    images = []
    for subset in subsets:
        write_images(root / "images" / subset)
        for stem, objects in LABELS.items():
            boxes = "".join('<box label="{}" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'.format(*x) for x in objects)
            images += [
                f'<image name="{stem}.jpg" subset="{subset}" width="40" height="32">{boxes or extra_shapes}</image>'
            ]
    labels = "".join(f"<label><name>{name}</name></label>" for name in ("cat", "dog"))
    lines = ["<annotations>", f"<meta><project><labels>{labels}</labels></project></meta>", *images, "</annotations>"]
    (root / "annotations.xml").write_text("\n".join(lines), encoding="utf-8")
    return root


def make_random_image(seed, size=(WIDTH, HEIGHT)):
    """Return a smooth random image."""
    patches = np.random.default_rng(seed).integers(256, size=(6, 8, 3), dtype=np.uint8)
    return Image.fromarray(patches).resize(size)


def describe_problems(data, **options):
    """Return the problems that `check` reports, one per line."""
    problems = DatasetReport.from_source(str(data), **options).problems
    return "\n".join(f"{problem.repair or 'FATAL'}: {problem}" for problem in problems)


def get_load_error(source, name):
    return get_error_message(load_split, str(source), name)


def load_file_names(source, name, **options):
    return [record["file_name"] for record in load_split(str(source), name, **options).records]


def get_labels(split):
    return {
        record["file_name"].rpartition("/")[2].rpartition(".")[0]: [
            (split.classes[label["category_id"]], *label["bbox"]) for label in record["annotations"]
        ]
        for record in split.records
    }
