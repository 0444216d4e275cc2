"""The parsers of the commands that take a trained model: `evaluate`, `predict`, `audit`, `export` and `inspect`."""

from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Sequence
from pathlib import Path

import align_det
from align_det.errors import UserError


def run_evaluate(parser: ArgumentParser, argv: Sequence[str]) -> None:
    """Evaluate a trained model, or write a COCO results file for an unlabeled split."""
    _add_model_arguments(parser)
    add = parser.add_argument
    add("--data", action="append", metavar="DATA", help="a dataset, or several (default: the training dataset)")
    add("--split", metavar="NAME", help="such as val, test or test-dev2017 (default: the validation split)")
    add("--background", action="append", metavar="DIR", help="a directory of images without objects")
    add("--output", type=Path, metavar="DIR", help="(default: evaluation/ in the run directory, or else in output/)")
    options = vars(parser.parse_args(argv))
    align_det.evaluate(**options)


def run_predict(parser: ArgumentParser, argv: Sequence[str]) -> None:
    """Detect objects in images, directories and videos."""
    _add_model_arguments(parser)
    add = parser.add_argument
    add("inputs", nargs="+", type=Path, metavar="SOURCE", help="an image, a video, or a directory of them")
    add("--output", type=Path, required=True, metavar="DIR", help="for the visualizations and detections.json")
    _add_score_threshold(parser)
    add("--no-draw", dest="draw", action="store_false", help="write only detections.json")
    add("--labels", choices=["coco", "yolo", "voc"], help="also write a pre-labeled dataset to DIR/labels")
    options = vars(parser.parse_intermixed_args(argv))
    if skipped := align_det.predict(**options).skipped:
        raise UserError(f"{len(skipped)} of the inputs could not be read or drawn. The warnings above name them.")


def run_audit(parser: ArgumentParser, argv: Sequence[str]) -> None:
    """Rank suspected label errors, and write an HTML report."""
    _add_model_arguments(parser)
    add = parser.add_argument
    add("--output", type=Path, required=True, metavar="DIR", help="for suspects.json and suspects.html")
    add("--data", action="append", metavar="DATA", help="the dataset (default: the training dataset)")
    add("--split", metavar="NAME", help="such as val (default: the training split)")
    add("--background", action="append", metavar="DIR", help="a directory of images without objects")
    folds_help = "use K-fold cross-validation, which costs K - 1 times the training iterations"
    add("--folds", type=int, metavar="K", help=folds_help)
    options = vars(parser.parse_args(argv))
    align_det.audit(**options)


def run_export(parser: ArgumentParser, argv: Sequence[str]) -> None:
    """Export a trained model as one ONNX file, and verify it against PyTorch."""
    _add_model_arguments(parser, runs_model=False)
    parser.add_argument("--output", type=Path, required=True, metavar="FILE", help="such as model.onnx")
    _add_score_threshold(parser)
    add = parser.add_argument_group("static-shape export").add_argument
    add("--size", metavar="HxW", help="the input's height and width (default: dynamic-shape export)")
    add("--batch", type=int, metavar="N", help="the batch size (default: 1)")
    add = parser.add_argument_group("quantization and fp16").add_argument
    add("--precision", choices=["fp32", "fp16", "int8"], help="of the network (default: fp32)")
    add("--data", action="append", help="the calibration and evaluation dataset (default: the training dataset)")
    add("--max-ap-loss", type=float, metavar="AP", help="fail if the export loses more AP (default: 2)")
    add("--no-score", dest="score", action="store_false", help="write the file without evaluating it")
    options = vars(parser.parse_args(argv))

    result, has_static_shape = align_det.export(**options), "size" in options
    parity, megabytes = result.agreement, result.file.stat().st_size / 1e6
    sizes = " and ".join(f"{height}x{width}" for height, width in dict.fromkeys(parity.sizes))
    matched = f"{parity.num_matched} of PyTorch's {parity.num_compared} top detections"
    print(f"At {sizes}, ONNX Runtime matches {matched} in fp32.")
    if has_static_shape:
        description = "leaves the resizing, the thresholds and any NMS to its caller, as its metadata describes them"
    else:
        description = f"applies per-class score thresholds (minimum: {result.score_threshold:g})"
    print(f"Wrote {result.file} ({megabytes:.1f} MB), which {description}.")
    if not isinstance(result.white_level, str):
        input_values = "pixel values scaled to 255" if has_static_shape else "raw pixel values as float32"
        print(f"Its input is {input_values}; the white level is {result.white_level:g}.")


def run_inspect(parser: ArgumentParser, argv: Sequence[str]) -> None:
    """Visualize each assigner's positive anchors, and the alignment of scores with IoUs."""
    _add_model_arguments(parser, detects=False)
    add = parser.add_argument
    add("images", nargs="+", type=Path, metavar="IMAGE", help="a labeled image, or a directory of them")
    add("--output", type=Path, required=True, metavar="DIR", help="for two visualizations per image")
    data_help = "the dataset with their labels (default: the training dataset)"
    add("--data", action="append", metavar="DATA", help=data_help)
    options = vars(parser.parse_intermixed_args(argv))
    align_det.inspect(**options)


def _add_model_arguments(parser: ArgumentParser, *, runs_model: bool = True, detects: bool = True) -> None:
    """Add the arguments of `Detector.load`.

    Args:
        parser: the command's parser.
        runs_model: whether the command accepts --device and --precision.
        detects: whether the command produces detections, and so accepts --max-detections.
    """
    runs_inference = runs_model and detects
    files = "a checkpoint or an exported file" if runs_inference else "or a checkpoint"
    parser.add_argument("source", metavar="RUN", help=f"a run directory, {files}")
    add = parser.add_argument_group("the model").add_argument
    add("--config", "--config-file", metavar="CONFIG", help="for another project's checkpoint, such as tood_R50_1x")
    add("--image-size", type=int, metavar="PIXELS", help="the images' short side (default: as in training)")
    add("--student", action="store_true", help="load a semi-supervised run's student instead of its teacher")
    add("--trust", action="store_true", help="let the checkpoint instantiate custom components, and so run code")
    if runs_model:
        add("--device", help="auto, cpu, cuda or cuda:N")
        add("--precision", choices=["auto", "fp32", "bf16", "fp16"])
    if detects:
        add("--max-detections", type=int, metavar="N", help="the maximum per image (default: no limit)")
    if runs_inference:
        add("--multi-scale", action="store_true", help="merge 26 test-time augmentations; about 50 times the compute")
        tile_help = "the tile size in pixels for large images, or off (default: auto, which tiles only when needed)"
        add("--tile", type=_parse_tile, metavar="N|off", help=tile_help)


def _add_score_threshold(parser: ArgumentParser) -> None:
    threshold_help = "from 0 to 1 (default: validation's best, or else 0.3)"
    parser.add_argument("--score-threshold", type=float, metavar="SCORE", help=threshold_help)


def _parse_tile(text: str) -> int | str:
    if text not in ("auto", "off") and not text.isdecimal():
        raise ArgumentTypeError(f"{text!r} is neither a number of pixels, auto nor off")
    return int(text) if text.isdecimal() else text
