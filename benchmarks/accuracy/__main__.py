"""Our recipes and the peers, each given the same minutes on this machine, and scored by one evaluator.

python -m benchmarks.accuracy DATA --minutes N [--peers PYTHON] [SIDE ...]

A side is rf_detr, yolo, or one of our configs. CONFIG@0.5 gets that share of the minutes.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from detectron2.structures import Boxes, Instances

import align_det
from align_det.data import Split, load_split
from align_det.data.dataset_mapper import get_training_annotations
from align_det.evaluation import APEvaluator
from align_det.inference.model_loading import count_parameters

_PEERS = {"rf_detr": "RF-DETR Base, from DINOv2-S", "yolo": "YOLO26, from random weights"}
_SIDES = ["finetune/best", "finetune/best@0.5", "finetune/tiny", *_PEERS]


def train_ours(config: str, data: str, minutes: float, val: Split, directory: Path) -> dict:
    """Score the final weights, as for the peers: the best checkpoint is chosen on the images that it is scored on."""
    start = time.perf_counter()
    align_det.train(config, data=data, minutes=minutes, output_dir=directory, overrides=["train.eval_period=0"])
    minutes = (time.perf_counter() - start) / 60
    detector = align_det.Detector.load(directory / "model_final.pth", score_threshold=0.0)
    detections, seconds = [], []
    for record in val.records:
        start = time.perf_counter()
        results = detector(record["file_name"])
        seconds.append(time.perf_counter() - start)
        columns = results.pred_boxes.tensor.tolist(), results.scores.tolist(), results.pred_classes.tolist()
        detections.append(list(zip(*columns, strict=True)))
    cost = {"seconds": statistics.median(seconds), "parameters": count_parameters(detector.model)}
    return {"minutes": minutes, "detections": detections} | cost


def train_peer(python: str, peer: str, splits: dict[str, Split], minutes: float, directory: Path) -> dict:
    task: dict = {"classes": splits["train"].classes, "minutes": minutes}
    for name, split in splits.items():
        task[name] = [
            {
                "file_name": str(Path(record["file_name"]).absolute()),
                "width": record["width"],
                "height": record["height"],
            }
            | {"objects": [(label["bbox"], label["category_id"]) for label in get_training_annotations(record)]}
            for record in split.records
        ]
    (directory / "task.json").write_text(json.dumps(task))
    program = Path(__file__).with_name("peers.py")
    subprocess.run([python, program, peer, directory / "task.json", directory], check=True, stdout=sys.stderr)
    return json.loads((directory / "result.json").read_text())


def score(detections: list[list], val: Split) -> dict[str, float]:
    evaluator = APEvaluator(dataset=val)
    evaluator.reset()
    for record, rows in zip(val.records, detections, strict=True):
        boxes, scores, classes = (torch.tensor([row[column] for row in rows]) for column in range(3))
        results = Instances((record["height"], record["width"]), pred_boxes=Boxes(boxes), scores=scores)
        results.pred_classes = classes.long()
        evaluator.process([record], [{"instances": results[classes < len(val.classes)]}])
    return evaluator.evaluate()["bbox"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("sides", nargs="*", default=_SIDES)
    parser.add_argument("--minutes", type=float, default=3 if torch.cuda.is_available() else 25)
    parser.add_argument("--peers", default=sys.executable, help="a Python that has rfdetr and ultralytics")
    args = parser.parse_intermixed_args()
    train = load_split(args.data, "train")
    splits = {"train": train, "val": load_split(args.data, "val").with_classes(train.classes)}

    rows = ["| Side | AP | AP50 | Minutes | From a file to its boxes | Parameters |", "|---|---|---|---|---|---|"]
    for side in args.sides:
        name, _, fraction = side.partition("@")
        minutes = args.minutes * float(fraction or 1)
        with tempfile.TemporaryDirectory() as directory:
            if name in _PEERS:
                result = train_peer(args.peers, name, splits, minutes, Path(directory))
            else:
                result = train_ours(name, args.data, minutes, splits["val"], Path(directory))
        metrics = score(result["detections"], splits["val"])
        rows.append(
            f"| {_PEERS.get(name, name)} | {metrics['AP']:.1f} | {metrics['AP50']:.1f} | {result['minutes']:.1f} "
            f"| {1000 * result['seconds']:.0f} ms | {result['parameters'] / 1e6:.1f} M |"
        )
        print("", *rows, sep="\n", flush=True)


if __name__ == "__main__":
    main()
