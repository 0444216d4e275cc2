"""Trains a peer for so many minutes under its own recipe, and writes its detections on the validation images.

python peers.py rf_detr|yolo TASK.json DIR

It runs in the peers' environment, and needs nothing of align_det. Neither peer starts from COCO weights.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
from PIL import Image

Detection = tuple[list[float], float, int]  # xyxy, score, class
Trained = tuple[Callable[[Image.Image], Iterable[Detection]], torch.nn.Module]

HAS_GPU = torch.cuda.is_available()
_MIN_SCORE = 0.001


def rf_detr(task: dict, directory: Path) -> Trained:
    """RF-DETR Base, from DINOv2-S and a random decoder. Its rate is constant, so it can stop at any iteration."""
    import rfdetr
    import rfdetr.training

    for name, split in {"train": "train", "valid": "val", "test": "val"}.items():
        images, labels = [], []
        for index, (file, record) in enumerate(_linked(task[split], directory / "set" / name)):
            images.append({"id": index, "file_name": file.name, "width": record["width"], "height": record["height"]})
            for (left, top, right, bottom), category in record["objects"]:
                box = [left, top, right - left, bottom - top]
                label = {"image_id": index, "category_id": category, "bbox": box, "area": box[2] * box[3]}
                labels.append(label | {"id": len(labels) + 1, "iscrowd": 0})
        categories = [{"id": n, "name": name, "supercategory": ""} for n, name in enumerate(task["classes"])]
        content = {"images": images, "annotations": labels, "categories": categories}
        (directory / "set" / name / "_annotations.coco.json").write_text(json.dumps(content))

    rfdetr.training.build_trainer = partial(rfdetr.training.build_trainer, max_time=timedelta(minutes=task["minutes"]))
    model = rfdetr.RFDETRBase(pretrain_weights=None, num_classes=len(task["classes"]))
    never = 10_000  # epochs. All of its time goes to training
    model.train(
        dataset_dir=str(directory / "set"),
        output_dir=str(directory / "run"),
        epochs=never,
        eval_interval=never,
        checkpoint_interval=never,
        tensorboard=False,
        **({"batch_size": 16, "num_workers": 8} if HAS_GPU else {"num_workers": 0}),
    )

    def detect(image: Image.Image) -> Iterable[Detection]:
        results = model.predict(image, threshold=_MIN_SCORE)
        return zip(results.xyxy.tolist(), results.confidence.tolist(), results.class_id.tolist(), strict=True)

    return detect, model.model.model


def yolo(task: dict, directory: Path) -> Trained:
    """Ultralytics' YOLO26, from random weights. It fits its own schedule to the time."""
    from ultralytics import YOLO

    for split in ("train", "val"):
        (directory / "set/labels" / split).mkdir(parents=True)
        for file, record in _linked(task[split], directory / "set/images" / split):
            width, height, rows = record["width"], record["height"], []
            for (left, top, right, bottom), category in record["objects"]:
                center = (left + right) / 2 / width, (top + bottom) / 2 / height
                rows.append(f"{category} {center[0]} {center[1]} {(right - left) / width} {(bottom - top) / height}\n")
            (directory / "set/labels" / split / f"{file.stem}.txt").write_text("".join(rows))
    description = {
        "path": str(directory / "set"),
        "train": "images/train",
        "val": "images/val",
        "names": task["classes"],
    }
    (directory / "set/data.yaml").write_text(json.dumps(description))

    model = YOLO("yolo26s.yaml" if HAS_GPU else "yolo26n.yaml")
    options = {"time": task["minutes"] / 60, "pretrained": False, "val": False, "plots": False, "cache": "ram"}
    model.train(data=str(directory / "set/data.yaml"), project=str(directory), name="run", **options)

    def detect(image: Image.Image) -> Iterable[Detection]:
        results = model.predict(image, conf=_MIN_SCORE, verbose=False)[0].boxes
        return zip(results.xyxy.tolist(), results.conf.tolist(), results.cls.int().tolist(), strict=True)

    return detect, model.model


def _linked(records: list[dict], directory: Path) -> Iterable[tuple[Path, dict]]:
    directory.mkdir(parents=True)
    for index, record in enumerate(records):
        link = directory / f"{index:06}{Path(record['file_name']).suffix}"
        link.symlink_to(record["file_name"])
        yield link, record


def main() -> None:
    peer, task, directory = sys.argv[1], json.loads(Path(sys.argv[2]).read_text()), Path(sys.argv[3])
    start = time.perf_counter()
    detect, network = {"rf_detr": rf_detr, "yolo": yolo}[peer](task, directory)
    minutes = (time.perf_counter() - start) / 60
    detections, seconds = [], []
    for record in task["val"]:
        start = time.perf_counter()
        detections.append(list(detect(Image.open(record["file_name"]).convert("RGB"))))
        seconds.append(time.perf_counter() - start)
    cost = {"seconds": statistics.median(seconds), "parameters": sum(x.numel() for x in network.parameters())}
    (directory / "result.json").write_text(json.dumps({"minutes": minutes, "detections": detections} | cost))


if __name__ == "__main__":
    main()
