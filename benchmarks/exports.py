"""Times each exported form of a run in each runtime, beside a peer's exports that benchmarks/export_peers.py wrote.

python -m benchmarks.exports RUN IMAGE DIR --sides 320 640 --peer YOLO26n

The files are kept in DIR, and those that are there already are used. Our times run from the resized pixels to the
detections, so they hold the canvas and NMS. A peer's are its graph's alone, which needs no NMS.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import openvino
import torch
from PIL import Image

from align_det import Detector, UserError, export, keep_freed_memory
from align_det.engine.precision import Precision
from align_det.inference.onnx_model import load_exported
from benchmarks.runtimes import RUNTIMES, create_openvino_session
from benchmarks.timing import measure_median_seconds

PRECISIONS = "fp32", "fp16", "int8"
_RUNTIMES = RUNTIMES | {"OpenVINO, bf16": partial(create_openvino_session, precision="bf16")}
_SECONDS = 0.5  # for each figure
_PHOTOGRAPH = 4032, 3024


def measure_milliseconds(call) -> float:
    """One runtime at a time, since an idle one's threads go on spinning for a while."""
    once = measure_median_seconds({"": call}, rounds=1)[""]
    return 1e3 * measure_median_seconds({"": call}, rounds=max(3, round(_SECONDS / once)))[""]


def export_files(run: str, directory: Path, side: int | None) -> dict[str, Path]:
    """By precision. Without a side, in the dynamic-shape export."""
    files = {x: directory / f"{Path(run).stem}-{x}-{side or 'any'}.onnx" for x in (PRECISIONS if side else ["fp32"])}
    for precision, file in files.items():
        if not file.exists():
            export(run, file, size=side, precision=precision, score=False)
    return files


def time_ours(file: Path, image: Image.Image, runtime) -> float:
    detector = Detector(load_exported(file, runtime), Precision(torch.device("cpu"), "fp32"), tile="off")
    return measure_milliseconds(partial(detector.model.detect, [detector.prepare(image)["image"]]))


def time_peer(file: Path, image: Image.Image, side: int, runtime) -> float:
    pixels = np.ascontiguousarray(np.asarray(image.resize((side, side)), np.float32).transpose(2, 0, 1)[None]) / 255
    if file.suffix == ".xml":  # OpenVINO's own format
        return measure_milliseconds(partial(runtime(openvino.Core().read_model(file)), {0: pixels}))
    return measure_milliseconds(partial(runtime(file.read_bytes()), {onnx.load(file).graph.input[0].name: pixels}))


def print_row(title: str, time, runtimes) -> dict[str, float]:
    """Print the times in those of the runtimes that take the file."""
    times = {}
    for name in runtimes:
        try:
            times[name] = time(_RUNTIMES[name])
        except (UserError, RuntimeError):
            continue
    print(f"| {title} | {' | '.join(f'{times[x]:.1f}' if x in times else '' for x in _RUNTIMES)} |", flush=True)
    return times


def compare(files: dict[str, Path], peers: list[Path], image: Image.Image, side: int) -> str:
    ours, theirs = {}, {}
    for precision, file in files.items():
        runtimes = [x for x in _RUNTIMES if x != "OpenCV" or precision == "fp32"]
        ours[precision] = print_row(f"{side}x{side}, {precision}", partial(time_ours, file, image), runtimes)
    for file in peers:
        runtimes = [x for x in _RUNTIMES if "OpenVINO" in x or (x != "OpenCV" and file.suffix == ".onnx")]
        name, precision, _ = file.stem.split("-")
        theirs[precision] = print_row(
            f"{name}, {side}x{side}, {precision}", partial(time_peer, file, image, side), runtimes
        )

    # Our boxes need float32, so bf16 counts for the peer alone.
    best = {name: min(x for runtime, x in times.items() if "bf16" not in runtime) for name, times in ours.items()}
    summary = f"At {side}x{side}, int8 is {best['fp32'] / best['int8']:.2f} times as fast as fp32"
    if theirs:
        fastest = min(min(times.values()) for times in theirs.values())
        plain = theirs["fp32"]["ONNX Runtime"] / ours["int8"]["ONNX Runtime"]
        summary += f", {fastest / best['int8']:.2f} times the peer's fastest, and {plain:.2f} times its ONNX file"
    return summary + "."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("image", help="one of the run's kind, so that NMS has its usual work")
    parser.add_argument("directory", type=Path)
    parser.add_argument("--sides", type=int, nargs="*", default=[], help="of the static-shape export's square input")
    parser.add_argument("--any-size", action="store_true", help="time that form too, on the image and on a large copy")
    parser.add_argument("--peer", default="", choices=["YOLO26n", "RF_DETR_Base"])
    parser.add_argument("--write-only", action="store_true", help="write the files and time nothing")
    args = parser.parse_args()
    files = {
        side: export_files(args.run, args.directory, side) for side in [*args.sides, *([None] if args.any_size else [])]
    }
    if args.write_only:
        return

    image, summaries = Image.open(args.image).convert("RGB"), []
    print(f"| Milliseconds | {' | '.join(_RUNTIMES)} |\n|{'---|' * (len(_RUNTIMES) + 1)}")
    for side in args.sides:
        peers = [x for x in sorted(args.directory.glob(f"{args.peer}-*-{side}.*")) if x.suffix != ".bin"]
        summaries.append(compare(files[side], peers, image.resize((side, side)), side))
    for pixels in [np.asarray(image), np.asarray(image.resize(_PHOTOGRAPH))] if args.any_size else []:

        def time_whole(runtime, pixels=pixels):
            return measure_milliseconds(partial(runtime(files[None]["fp32"].read_bytes()), {"image": pixels}))

        print_row("Any size, from {}x{}".format(*pixels.shape), time_whole, ["ONNX Runtime", "OpenVINO"])
    print("", *summaries, sep="\n")


if __name__ == "__main__":
    keep_freed_memory()  # as the commands do
    main()
