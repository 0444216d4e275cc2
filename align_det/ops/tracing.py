"""Operations that keep shapes dynamic when a model is traced for export.

Under tracing, sizes are tensors, which `min`, `int`, `torch.tensor` or a cache would freeze. Tracing runs on the CPU.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def is_exporting() -> bool:
    return torch.jit.is_tracing() or torch.compiler.is_exporting()


def sizes_to_tensor(sizes: Sequence[Any]) -> Tensor:
    if not torch.jit.is_tracing():
        return torch.tensor(sizes)
    return torch.stack([sizes_to_tensor(x) if isinstance(x, Sequence) else torch.as_tensor(x) for x in sizes])


def get_image_shapes(sizes: Tensor) -> list[tuple[int, int]]:
    """Convert (B, 2) widths and heights to Detectron2's (height, width) tuples. This causes a host-device sync."""
    rows: Any = [row.unbind() for row in sizes.unbind()] if torch.jit.is_tracing() else sizes.tolist()
    return [(height, width) for width, height in rows]


def traceable_min(first: Any, second: Any) -> Any:
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return torch.minimum(torch.as_tensor(first), torch.as_tensor(second))
    return min(first, second)


def top_k(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return `values.topk(count)`, with `count` limited to the length of the last axis."""
    return values.topk(traceable_min(count, values.size(values.dim() - 1)))


def argsort_descending(keys: Tensor, count: int | None = None) -> Tensor:
    """Return the first `count` (default: all) indices that sort (B, n) `keys`. The sort is stable, as ONNX's TopK."""
    if is_exporting():
        return top_k(keys, count or keys.size(1))[1]
    return keys.argsort(dim=1, descending=True, stable=True)[:, :count]


def pool_by_ratio(x: Tensor, ratio: float) -> Tensor:
    """Apply adaptive average pooling to `ratio` times the height and width of (B, C, H, W) `x`."""

    def scale_side(side: Any) -> Any:
        if isinstance(side, Tensor):
            return (side.double() * torch.tensor(ratio, dtype=torch.float64)).long().clamp(min=1)
        return max(1, int(ratio * side))

    return F.adaptive_avg_pool2d(x, (scale_side(x.shape[2]), scale_side(x.shape[3])))


def sample_bilinear(maps: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Sample (B, C, H, W) `maps` at (B, h, w) positions, with cell centers at integers and 0 outside the map."""
    grid = torch.stack([(2 * x + 1) / maps.shape[3] - 1, (2 * y + 1) / maps.shape[2] - 1], dim=-1)
    return F.grid_sample(maps, grid, align_corners=False)
