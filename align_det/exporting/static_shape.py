"""Static-shape export: a graph without control flow that maps a batch of letterboxed images to its top-k boxes.

It needs extra decompositions, because OpenCV 4's DNN module stores every tensor as floats with at least two axes,
and has no GridSample.
"""

import math
from dataclasses import dataclass
from typing import Any

import onnx
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from align_det.batch import ImageBatch, PaddingPolicy
from align_det.errors import UserError, get_first_line
from align_det.exporting.onnx_utils import OPSET, duplicate_shared_constants, fold_constants, suppress_output
from align_det.modeling.meta_arch.base import DetectionModel
from align_det.modeling.meta_arch.static_outputs import get_nms_config, predict_top_k
from align_det.ops.decompositions import ONNX_DECOMPOSITIONS, DecompositionMode, DecompositionTable, resize_maps

_MAX_FLOAT32_INTEGER = 2**24


def _rpow(exponents: Tensor, base: Any) -> Tensor:
    """Cast the exponents to float. The exporter would give integer powers of a float base an integer dtype."""
    return base ** (exponents.float() if isinstance(base, float) else exponents)


def _floor_divide(indices: Tensor, divisor: Any) -> Tensor:
    """Divide non-negative indices. ONNX's integer Div truncates, but OpenCV's needs an explicit Floor."""
    if indices.dtype != torch.int64 or not isinstance(divisor, int) or not torch.compiler.is_exporting():
        return indices // divisor
    operands = indices, torch.tensor(divisor)
    quotient = torch.onnx.ops.symbolic("Div", operands, dtype=indices.dtype, shape=indices.shape, version=OPSET)
    return quotient.float().floor().long()


def _interpolate(x: Tensor, size: Any = None, **options: Any) -> Tensor:
    """Decompose a resize to one row or column, for which OpenCV samples the first pixel instead of the center."""
    is_default_bilinear = options["mode"] == "bilinear" and not (options["align_corners"] or options["antialias"])
    if is_default_bilinear and not isinstance(size, int | None) and 1 in size:
        return resize_maps(x, size, "bilinear", antialias=False)
    return ONNX_DECOMPOSITIONS[F.interpolate](x, size, **options)


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """Compute GELU in the operator order that every runtime fuses. The exporter's default order crashes OpenCV."""
    return x * ((x / math.sqrt(2)).erf() + 1) * 0.5 if approximate == "none" else F.gelu(x, approximate=approximate)


def _top_k(values: Tensor, k: int, *args: Any, **options: Any) -> Any:
    """Append a sentinel if `k` equals the axis length, because OpenCV requires a smaller `k`."""
    if not args and not options and k == values.shape[-1]:
        values = torch.cat([values, torch.full((*values.shape[:-1], 1), torch.finfo(values.dtype).min)], dim=-1)
    return values.topk(k, *args, **options)


def _grid_sample(maps: Tensor, grid: Tensor, **options: Any) -> Tensor:
    """Sample bilinearly by gathering each position's four neighbors from a flattened table of `maps`."""
    if (options["mode"], options["padding_mode"], options["align_corners"]) != ("bilinear", "zeros", False):
        return F.grid_sample(maps, grid, **options)
    batch_size, channels, height, width = maps.shape
    pitch, num_cells = width + 3, (height + 3) * (width + 3)
    if batch_size * num_cells > _MAX_FLOAT32_INTEGER and batch_size > 1:
        halves = zip(maps.chunk(2), grid.chunk(2), strict=True)
        return torch.cat([_grid_sample(*half, **options) for half in halves])
    # Positions are clamped into a zero border, so they need no bounds check.
    table = F.pad(maps, (1, 2, 1, 2)).permute(0, 2, 3, 1).reshape(-1, channels)
    sides = torch.tensor([[[width, height]]], dtype=torch.float32)
    positions = (grid.reshape(batch_size, -1, 2) * (sides / 2) + (sides + 1) / 2).relu().minimum(sides + 1)  # (B, P, 2)
    corners = positions.floor()
    (column, row), (right, down) = corners.split(1, dim=2), (positions - corners).split(1, dim=2)
    # The neighbors are in the order upper left, upper right, lower left, lower right.
    is_right, is_lower = torch.tensor([[[0.0, 1, 0, 1]]]), torch.tensor([[[0.0, 0, 1, 1]]])
    shifts = torch.arange(batch_size).view(-1, 1, 1).float() * num_cells + is_lower * pitch + is_right
    neighbors = F.embedding((row * pitch + column + shifts).long(), table)  # (B, P, 4, channels)
    weights = (right - (1 - is_right)).abs() * (down - (1 - is_lower)).abs()
    return (neighbors * weights.unsqueeze(3)).sum(2).transpose(1, 2).reshape(batch_size, channels, *grid.shape[1:3])


STATIC_DECOMPOSITIONS: DecompositionTable = {
    **ONNX_DECOMPOSITIONS,
    Tensor.__rpow__: _rpow,
    Tensor.__floordiv__: _floor_divide,
}
OPENCV_DECOMPOSITIONS: DecompositionTable = {
    F.interpolate: _interpolate,
    F.gelu: _gelu,
    Tensor.topk: _top_k,
    F.grid_sample: _grid_sample,
}


def export_static_graph(model: DetectionModel, batch: int, height: int, width: int) -> onnx.ModelProto:
    """Export a graph that maps (batch, 3, height, width) RGB floats in [0, 255] to `predict_top_k`'s outputs."""
    wrapper, example = _StaticShapeWrapper(model, batch, height, width).eval(), torch.zeros(batch, 3, height, width)
    with torch.no_grad(), suppress_output():
        wrapper(example)  # fills the `constant_of_shapes` caches, whose tensors become graph constants
        try:
            program = torch.onnx.export(
                wrapper,
                (example,),
                input_names=["images"],
                output_names=["boxes", "scores", "classes"],
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            raise UserError(
                f"torch.export failed on this model ({get_first_line(error.__cause__ or error)}), so it does not "
                "support static-shape export. Export it without --size."
            ) from None
    assert program is not None
    graph = fold_constants(program.model_proto)
    duplicate_shared_constants(graph.graph)
    return graph


@dataclass(frozen=True)
class _PlanarImages(ImageBatch):
    """Equally sized images that are normalized in NCHW layout, which saves the graph two transposes and a mask."""

    planes: Tensor  # (B, 3, height, width), RGB
    is_bgr: bool

    def normalize(self, mean: Tensor, std: Tensor) -> Tensor:
        planes = torch.cat(self.planes.split(1, dim=1)[::-1], dim=1) if self.is_bgr else self.planes
        bottom, right = (self.pixels.shape[axis - 1] - planes.shape[axis] for axis in (2, 3))
        normalized = (planes - mean[None]) * (1 / std[None])
        return F.pad(normalized, (0, right, 0, bottom)) if bottom or right else normalized


class _StaticShapeWrapper(nn.Module):
    def __init__(self, model: DetectionModel, batch: int, height: int, width: int) -> None:
        super().__init__()
        self.model, self.sizes = model, torch.tensor([[width, height]] * batch)
        is_dense = get_nms_config(model) is not None  # OpenCV runs only dense detectors
        self.decompositions = {**STATIC_DECOMPOSITIONS, **(OPENCV_DECOMPOSITIONS if is_dense else {})}

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        is_bgr = self.model.input_format == "BGR"
        height, width = PaddingPolicy(self.model.size_divisibility).get_padded_size([images[0]])
        padded = F.pad(images, (0, width - images.shape[3], 0, height - images.shape[2]))
        pixels = (padded.flip(1) if is_bgr else padded).permute(0, 2, 3, 1)
        with DecompositionMode(self.decompositions):
            return predict_top_k(self.model, _PlanarImages(pixels, self.sizes, images, is_bgr))
