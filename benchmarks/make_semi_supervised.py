"""Makes a dataset look like a user's with few labels: OUTPUT/labeled in COCO's format, and OUTPUT/unlabeled.

python -m benchmarks.make_semi_supervised DATA PERCENT OUTPUT
"""

import json
import shutil
import sys
from pathlib import Path

from align_det.data import Split, load_split
from align_det.data.datasets.split import Record


def copy_images(records: list[Record], directory: Path) -> None:
    directory.mkdir(parents=True)
    for record in records:
        shutil.copyfile(record["file_name"], directory / Path(record["file_name"]).name)


def write_coco(split: Split, directory: Path) -> None:
    copy_images(split.records, directory)
    images = [{"id": index, "file_name": Path(x["file_name"]).name} for index, x in enumerate(split.records)]
    annotations = [
        {"image_id": index, "category_id": label["category_id"], "bbox": [x1, y1, x2 - x1, y2 - y1]}
        for index, record in enumerate(split.records)
        for label in record["annotations"]
        for x1, y1, x2, y2 in [label["bbox"]]
    ]
    categories = [{"id": index, "name": name} for index, name in enumerate(split.classes)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    directory.with_suffix(".json").write_text(json.dumps(content))


if __name__ == "__main__":
    source, percent, output = sys.argv[1], float(sys.argv[2]), Path(sys.argv[3])
    train = load_split(source, "train", labeled_percent=percent)
    write_coco(train, output / "labeled/train")
    write_coco(load_split(source, "val").with_classes(train.classes), output / "labeled/val")
    copy_images(list(train.unlabeled), output / "unlabeled")
