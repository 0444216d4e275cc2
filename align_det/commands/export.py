"""`align-det export`: write a trained model as an ONNX file."""

from importlib.util import find_spec
from numbers import Real
from os import PathLike
from typing import TYPE_CHECKING, Any

from align_det.commands.run import load_detector
from align_det.errors import UserError, check_choice
from align_det.training.job import Paths, expand_user_path, to_path_list
from align_det.utils.env import isolate_global_state
from align_det.utils.logger import configure_logging

if TYPE_CHECKING:
    from align_det.commands.export_pipeline import Export


def export(
    source: str | PathLike,
    output: str | PathLike,
    *,
    size: str | int | tuple[int, int] | None = None,
    batch: int | None = None,
    precision: str = "fp32",
    data: Paths | None = None,
    max_ap_loss: float = 2.0,
    score: bool = True,
    **options: Any,
) -> "Export":
    """Export a trained model as one ONNX file, after a parity check against PyTorch.

    Args:
        source: a run directory or a checkpoint.
        output: the .onnx file.
        size: the input size of a static-shape export: "384x512", (384, 512), or one integer for a square. None
            selects a dynamic-shape export, which takes one image of any size.
        batch: the batch size of a static-shape export. Defaults to 1.
        precision: the network's precision: "fp32", "fp16" or "int8".
        data: the calibration and evaluation dataset. Defaults to the training dataset.
        max_ap_loss: the largest validation AP loss at which an fp16 or int8 file is still written.
        score: if False, an fp16 or int8 file is written without evaluation.
        options: keyword arguments of `Detector.load`.
    """
    file, sources = expand_user_path(output), to_path_list(data, "data")
    if file.suffix.lower() != ".onnx" or file.is_dir():
        raise UserError(f"{file}: --output must name a file that ends in .onnx.")
    if expand_user_path(source).suffix.lower() == ".onnx":
        raise UserError(f"{source}: is already exported. Export the run that it came from.")
    check_choice("The file's precision", precision, ["fp32", "fp16", "int8"])
    if size is None and batch is not None:
        raise UserError("--batch applies to a static-shape export, so it needs --size too, as in --size 384x512.")
    if size is not None and options.get("image_size") is not None:
        raise UserError("--size sets the input size of a static-shape export, so leave --image-size out.")
    if not (isinstance(max_ap_loss, Real) and max_ap_loss >= 0):
        raise UserError(f"--max-ap-loss is {max_ap_loss!r}. Give a non-negative number.")
    packages = ["onnx", "onnxruntime", *([] if size is None else ["onnxscript"])]
    if not all(map(find_spec, packages)):
        raise UserError(f"Export needs more packages: pip install {' '.join(packages)}")

    with isolate_global_state(), configure_logging():
        from align_det.commands.export_pipeline import export_detector
        from align_det.exporting.exporter import StaticShape

        shape = None if size is None else StaticShape(1 if batch is None else batch, *_parse_size(size))
        detector = load_detector(source, options | {"device": "cpu", "precision": "fp32", "tile": "off"})
        return export_detector(detector, file, shape, precision, sources or None, max_ap_loss if score else None)


def _parse_size(size: Any) -> tuple[int, int]:
    sides = size.lower().split("x") if isinstance(size, str) else size if isinstance(size, tuple | list) else [size]
    if len(sides) not in (1, 2) or not all(str(side).strip().isdecimal() for side in sides):
        raise UserError(f"--size is {size!r}. Give the height and the width in pixels, as in --size 384x512.")
    return int(sides[0]), int(sides[-1])
