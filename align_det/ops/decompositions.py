"""Decompositions of operators that ONNX or its runtimes lack, or that the runtimes compute inconsistently.

Models call PyTorch's operators, and `DecompositionMode` substitutes these during export.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
import torchvision.ops  # noqa: F401 (it registers its operators)
from torch import Tensor
from torch.overrides import TorchFunctionMode

from align_det.ops.tracing import sample_bilinear

DecompositionTable = Mapping[Any, Callable[..., Any]]  # maps a PyTorch function to its decomposition

_CUBIC_A = -0.5  # the parameter of Keys's cubic kernel in Pillow and in PyTorch's antialiased resize


class DecompositionMode(TorchFunctionMode):
    """Replaces each function in `decompositions` while the mode is active."""

    def __init__(self, decompositions: DecompositionTable) -> None:
        super().__init__()
        self.decompositions = decompositions

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in self.decompositions:
            return function(*args, **kwargs or {})
        with DecompositionMode({key: value for key, value in self.decompositions.items() if key is not function}):
            return self.decompositions[function](*args, **kwargs or {})


def resize_rows(rows: Tensor, count: Any, mode: str, antialias: bool) -> Tensor:
    """Resize (R, n) `rows` to (count, n) floats, each a weighted sum of the input rows under the filter.

    Args:
        count: an int, or a tensor under tracing.
        mode: "bilinear" or "bicubic".
        antialias: widen the filter when downsampling, as Pillow does.
    """
    length, count = torch.as_tensor(rows.shape[0]), torch.as_tensor(count)
    scale = length.float() / count.float()
    width = scale.clamp(min=1) if antialias else torch.tensor(1.0)
    radius = width * (2 if mode == "bicubic" else 1)
    # The center of row i is (2i + 1) * length / (2 * count). Its integer part is computed exactly, in integers.
    numerators = (2 * torch.arange(count).unsqueeze(1) + 1) * length
    floor = numerators.div(2 * count, rounding_mode="trunc")
    fraction = (numerators - floor * 2 * count).float() / (2 * count).float()
    num_taps: Any = (2 * radius).ceil().long()
    offsets = (fraction - radius + 0.5).floor() + torch.arange(num_taps).float()  # (count, taps)
    distance = ((offsets + 0.5 - fraction) / width).abs()
    weights = _cubic_kernel(distance) if mode == "bicubic" else (1 - distance).clamp(min=0)
    taps = floor + offsets.long()
    weights = weights * ((taps >= 0) & (taps < length)).float()
    weights = weights / weights.sum(1, keepdim=True)
    return (weights.unsqueeze(1) @ F.embedding(taps.clamp(min=0).minimum(length - 1), rows).float())[:, 0]


def _cubic_kernel(distance: Tensor) -> Tensor:
    near = ((_CUBIC_A + 2) * distance - (_CUBIC_A + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * _CUBIC_A
    return torch.where(distance < 1, near, far * (distance < 2).float())


def resize_maps(maps: Tensor, size: Sequence[Any], mode: str, antialias: bool) -> Tensor:
    """Resize (B, C, H, W) `maps` as `F.interpolate` does."""
    for count in reversed(size):  # each iteration resizes the last axis, and moves it to the front
        maps = maps.permute(3, 0, 1, 2)
        maps = resize_rows(maps.flatten(1), count, mode, antialias).reshape(count, *maps.shape[1:])
    return maps.permute(2, 3, 0, 1)


def _interpolate(x: Tensor, size: Any = None, *args: Any, **options: Any) -> Tensor:
    # timm antialiases a ViT's position embeddings, which TensorRT does not support and OpenVINO computes differently.
    if options.get("antialias") and size is not None:
        return resize_maps(x, size, options["mode"], antialias=True)
    return F.interpolate(x, size, *args, **options)


def _avg_pool2d(x: Tensor, kernel: Any, *args: Any, **options: Any) -> Tensor:
    # OpenVINO rejects a window larger than the map, so zero-pad the last windows and divide by their valid fraction.
    if args or options != {"ceil_mode": True} or not isinstance(kernel, int):
        return F.avg_pool2d(x, kernel, *args, **options)
    padding = 0, -x.shape[3] % kernel, 0, -x.shape[2] % kernel
    means, coverage = (F.avg_pool2d(F.pad(maps, padding), kernel) for maps in (x, torch.ones(1, 1, *x.shape[2:])))
    return means / coverage


def _adaptive_avg_pool2d(x: Tensor, size: Any) -> Tensor:
    # ONNX supports only pooling windows of a constant size.
    if isinstance(size, int) or any(side is None for side in size):
        return F.adaptive_avg_pool2d(x, size)

    def build_pooling_matrix(side: Any, count: Any) -> Tensor:
        bins, cells = torch.arange(count).unsqueeze(1), torch.arange(side)
        inside = (((cells + 1) * count > bins * side) & (cells * count < (bins + 1) * side)).float()
        return inside / inside.sum(1, keepdim=True)

    pooled_columns = x @ build_pooling_matrix(x.shape[3], size[1]).t()
    return (pooled_columns.transpose(2, 3) @ build_pooling_matrix(x.shape[2], size[0]).t()).transpose(2, 3)


def _deform_conv2d(
    x: Tensor, weight: Tensor, offsets: Tensor, mask: Tensor, bias: Tensor, stride: int, _: int, padding: int, *__: Any
) -> Tensor:
    """Sample each offset group's taps, stack them along the channels, and weight them with a 1x1 convolution."""
    size, channels, (rows, columns) = int(weight.shape[-1]), int(x.shape[1]), offsets.shape[2:]
    taps, groups = torch.arange(size * size).view(-1, 1, 1), int(x.shape[0]) * int(mask.shape[1]) // (size * size)
    dy, dx = offsets.reshape(groups, size * size, 2, rows, columns).unbind(2)
    sample_y = dy + (taps // size + (torch.arange(rows) * stride - padding).unsqueeze(1)).float()
    sample_x = dx + (taps % size + torch.arange(columns) * stride - padding).float()
    samples = sample_bilinear(x.reshape(groups, -1, *x.shape[2:]), sample_x.flatten(1, 2), sample_y.flatten(1, 2))
    samples = (samples * mask.reshape(groups, 1, -1, columns)).reshape(-1, channels * size * size, rows, columns)
    kernel = weight.reshape(int(weight.shape[0]), int(weight.shape[1]) * size * size, 1, 1)
    return F.conv2d(samples, kernel, bias, groups=channels // int(weight.shape[1]))


ONNX_DECOMPOSITIONS: DecompositionTable = {
    F.interpolate: _interpolate,
    F.avg_pool2d: _avg_pool2d,
    F.adaptive_avg_pool2d: _adaptive_avg_pool2d,
    torch.ops.torchvision.deform_conv2d: _deform_conv2d,
}
