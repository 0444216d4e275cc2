"""Writes the peers' own exports, with random weights, for benchmarks.exports to time.

python benchmarks/export_peers.py DIR --classes 7 --yolo 320 640 --rf-detr 560 --calibration data.yaml

It needs `ultralytics`, `rfdetr`, `openvino` and `nncf`, so run it in an environment of its own.
"""

import argparse
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path

import torch


def export_yolo(directory: Path, classes: int, side: int, calibration: Path) -> None:
    from ultralytics import YOLO
    from ultralytics.nn.tasks import DetectionModel

    yolo = YOLO("yolo26n.yaml")
    network = DetectionModel("yolo26n.yaml", nc=classes, verbose=False)
    network.args, network.task = yolo.model.args, yolo.model.task
    # With a new norm's statistics, the activations would shrink to denormal numbers, which some CPUs are slow with.
    with torch.no_grad():
        torch.optim.swa_utils.update_bn([torch.rand(2, 3, side, side)], network)
    yolo.model = network
    # nms=False selects its head that needs no NMS, so that its time is the whole way to its detections.
    options = {"imgsz": side, "nms": False}
    shutil.move(yolo.export(format="onnx", **options), directory / f"YOLO26n-fp32-{side}.onnx")
    quantised = yolo.export(format="openvino", quantize=8, data=str(calibration), **options)
    for suffix in (".xml", ".bin"):
        shutil.move(Path(quantised, f"yolo26n{suffix}"), directory / f"YOLO26n-int8-{side}{suffix}")


def export_rf_detr(directory: Path, classes: int, side: int) -> None:
    from rfdetr import RFDETRBase

    model = RFDETRBase(pretrain_weights=None, num_classes=classes, resolution=side, device="cpu")
    shutil.move(model.export(verbose=False), directory / f"RF_DETR_Base-fp32-{side}.onnx")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--classes", type=int, required=True)
    parser.add_argument("--yolo", type=int, nargs="*", default=[], metavar="SIDE")
    parser.add_argument("--rf-detr", type=int, nargs="*", default=[], metavar="SIDE", help="multiples of 56")
    parser.add_argument("--calibration", type=lambda x: Path(x).resolve(), help="any YOLO dataset's data.yaml")
    args = parser.parse_args()
    output = args.directory.resolve()
    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        for side in args.yolo:
            export_yolo(output, args.classes, side, args.calibration)
        for side in args.rf_detr:
            export_rf_detr(output, args.classes, side)
