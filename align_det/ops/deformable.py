"""Multi-scale deformable attention sampling (Zhu et al., 2021), computed with `F.embedding_bag`.

The levels are packed into one table with a common row pitch and zero borders. A sample's four neighbors are then one
index into four shifted views of the table, so no bounds check is needed and the samples are never materialized.
"""

import logging
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from align_det.errors import get_first_line
from align_det.ops.host import can_sync, device_constant
from align_det.ops.tracing import is_exporting, sample_bilinear

logger = logging.getLogger(__name__)

LevelShapes = Sequence[tuple[int, int]]  # each level's rows and columns

_BORDER = 2  # cells; a position clamped into the border has zero value and zero gradient


def deformable_attention(value: Tensor, shapes: LevelShapes, positions: Tensor, weights: Tensor) -> Tensor:
    """Compute the weighted sum of bilinear samples for each query and head. Samples outside a level are 0.

    Args:
        value: (B, tokens, heads, channels), each level in row-major order.
        shapes: the rows and columns of each level.
        positions: (B, Q, heads, levels, points, 2): x and y in cells, with cell centers at integers.
        weights: (B, Q, heads, levels, points).

    Returns:
        (B, Q, heads * channels), in float32 or wider.
    """
    if is_exporting():
        return _sample_per_level(value, shapes, positions, weights)
    use_triton = value.is_cuda and positions.dtype == torch.float32
    sample = _select_cuda_sampler(value.device) if use_triton else _TableSampling.apply
    return sample(value, shapes, positions, weights)


@cache
def _select_cuda_sampler(device: torch.device) -> Callable[..., Tensor]:
    """Return the Triton kernel if it compiles on this machine and matches `_TableSampling`, else `_TableSampling`."""
    shapes, generator = [(5, 7), (2, 3)], torch.Generator().manual_seed(0)
    try:
        from align_det.ops.deformable_triton import TritonSampling

        with torch.inference_mode(False), torch.enable_grad():
            sizes = (2, 41, 2, 8), (2, 9, 2, 2, 3, 2), (2, 9, 2, 2, 3)
            inputs = [(2 * torch.randn(size, generator=generator)).to(device).requires_grad_() for size in sizes]
            outputs = [sampler.apply(inputs[0], shapes, *inputs[1:]) for sampler in (TritonSampling, _TableSampling)]
            results = [(output, torch.autograd.grad(output.sin().sum(), inputs)) for output in outputs]
        torch.testing.assert_close(results[0], results[1], atol=1e-3, rtol=1e-3)
    except Exception as error:  # a missing package, a missing C compiler, an old GPU or a wrong result
        logger.warning("Deformable attention cannot use its Triton kernel, and is slower: %s", get_first_line(error))
        return _TableSampling.apply
    return TritonSampling.apply


def _sample_per_level(value: Tensor, shapes: LevelShapes, positions: Tensor, weights: Tensor) -> Tensor:
    """Compute the same result with operators that ONNX supports."""
    levels = value.float().permute(0, 2, 3, 1).flatten(0, 1).split([rows * columns for rows, columns in shapes], dim=2)
    xy_per_level, weights_per_level = (x.transpose(1, 2).flatten(0, 1).unbind(2) for x in (positions, weights))
    sums = [
        (sample_bilinear(level.reshape(*level.shape[:2], *shape), *xy.unbind(3)) * weight.unsqueeze(1)).sum(3)
        for level, shape, xy, weight in zip(levels, shapes, xy_per_level, weights_per_level, strict=True)
    ]
    return sum(sums[1:], sums[0]).view(value.shape[0], -1, weights.shape[1]).transpose(1, 2)


class _TableLayout:
    """Index arithmetic for the table, whose rows are ordered by image, map row, map column and head."""

    def __init__(self, value: Tensor, shapes: LevelShapes) -> None:
        self.num_images, _, self.num_heads, self.num_channels = value.shape
        self.shapes = shapes
        self.pitch = _BORDER + max(columns for _, columns in shapes)  # adjacent rows overlap in their borders
        *self.tops, bottom = accumulate((rows + _BORDER for rows, _ in shapes), initial=_BORDER)
        self.height = bottom + 1
        self.shifts = [self.num_heads * (dy * self.pitch + dx) for dy in (0, 1) for dx in (0, 1)]

    def get_level_views(self, table: Tensor) -> list[Tensor]:
        maps = table.view(self.num_images, self.height, self.pitch, self.num_heads, self.num_channels)
        extents = zip(self.tops, self.shapes, strict=True)
        return [maps[:, top : top + rows, _BORDER : _BORDER + columns] for top, (rows, columns) in extents]

    def pack(self, value: Tensor, dtype: torch.dtype) -> Tensor:
        num_rows = self.num_images * self.height * self.pitch * self.num_heads
        table = value.new_zeros(num_rows, self.num_channels, dtype=dtype)
        levels = value.split([rows * columns for rows, columns in self.shapes], dim=1)
        for view, level in zip(self.get_level_views(table), levels, strict=True):
            view.copy_(level.view(view.shape))
        return table

    def locate(self, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each sample's upper-left table index and its fractional x and y offsets, all (bags, samples)."""
        levels = tuple((columns, rows, top) for top, (rows, columns) in zip(self.tops, self.shapes, strict=True))
        device, points = positions.device, positions.shape[-2]
        columns, rows, tops = device_constant(levels, torch.int32, device).T.repeat_interleave(points, dim=1)
        images, heads = (torch.arange(n, dtype=torch.int32, device=device) for n in (self.num_images, self.num_heads))
        first_cells = (images.view(-1, 1, 1, 1) * self.height + tops) * self.pitch + _BORDER
        origins = first_cells * self.num_heads + heads[:, None]

        x, y = (
            axis.nan_to_num().clamp_(min=-_BORDER).clamp_(max=limit.to(axis))
            for axis, limit in zip(positions.flatten(3, 4).unbind(-1), (columns, rows), strict=True)
        )
        column, row = x.floor(), y.floor()
        cell = torch.add(column, row, alpha=self.pitch).int()
        index = torch.add(origins, cell, alpha=self.num_heads)
        return index.flatten(0, 2), x.sub_(column).flatten(0, 2), y.sub_(row).flatten(0, 2)


class _TableSampling(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, shapes: LevelShapes, positions: Tensor, weights: Tensor) -> Tensor:
        ctx.layout = layout = _TableLayout(value, shapes)
        ctx.shape = weights.shape
        table = layout.pack(value, positions.dtype)
        index, frac_x, frac_y = layout.locate(positions)
        weights = weights.reshape(index.shape).to(table.dtype)
        ctx.save_for_backward(table, index, frac_x, frac_y, weights)

        total = table.new_zeros(len(index), layout.num_channels)
        for shift, coefficients in zip(layout.shifts, _compute_bilinear_weights(weights, frac_x, frac_y), strict=True):
            total += F.embedding_bag(index, table[shift:], mode="sum", per_sample_weights=coefficients)
        return total.view(*ctx.shape[:2], -1)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor, Tensor]:
        table, index, frac_x, frac_y, weights = ctx.saved_tensors
        layout, samples = ctx.layout, index.shape[1]
        gradient = gradient.reshape(-1, layout.num_channels).contiguous()
        bags = torch.arange(len(index), dtype=index.dtype, device=index.device)
        starts, bags, index = bags * samples, bags.unsqueeze(1).expand_as(index).flatten(), index.flatten()

        # The gradients of the weights and positions need only each neighbor's dot product with its bag's gradient.
        upper_left, upper_right, lower_left, lower_right = (
            _compute_dot_products(gradient, table[shift:], index, starts, bags).view_as(frac_x)
            for shift in layout.shifts
        )
        upper, lower = upper_left.lerp(upper_right, frac_x), lower_left.lerp(lower_right, frac_x)
        derivatives = [upper_right.sub_(upper_left).lerp_(lower_right.sub_(lower_left), frac_y), lower - upper]
        grad_positions = torch.stack([x.mul_(weights) for x in derivatives], dim=-1).view(*ctx.shape, 2)
        grad_weights = upper.lerp_(lower, frac_y).view(ctx.shape)

        # After sorting by row, the scatter into the table is an embedding bag too. All four neighbors use one sort.
        index, order = index.sort(stable=True)
        starts = torch.searchsorted(index, torch.arange(len(table), dtype=index.dtype, device=index.device))
        bags, weights, frac_x, frac_y = (values.take(order) for values in (bags, weights, frac_x, frac_y))
        grad_table = torch.zeros_like(table)
        for shift, coefficients in zip(layout.shifts, _compute_bilinear_weights(weights, frac_x, frac_y), strict=True):
            rows = starts[: len(table) - shift].to(bags.dtype)
            grad_table[shift:] += F.embedding_bag(bags, gradient, rows, mode="sum", per_sample_weights=coefficients)
        grad_value = torch.cat([level.flatten(1, 2) for level in layout.get_level_views(grad_table)], dim=1)
        return grad_value, None, grad_positions, grad_weights


def _compute_dot_products(gradient: Tensor, table: Tensor, index: Tensor, starts: Tensor, bags: Tensor) -> Tensor:
    """Compute `(table[index] * gradient[bags]).sum(1)` without materializing either operand."""
    if not can_sync(table):
        return torch.ops.aten._embedding_bag_per_sample_weights_backward(gradient, table, index, starts, bags, 0)
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns that sparse tensors are in beta
        csr_arrays = F.pad(starts, (0, 1), value=len(index)), index, table.new_zeros(len(index))
        pattern = torch.sparse_csr_tensor(*csr_arrays, (len(starts), len(table)))
    return torch.sparse.sampled_addmm(pattern, gradient, table.T, out=pattern).values()  # twice as fast on a CPU


def _compute_bilinear_weights(weights: Tensor, frac_x: Tensor, frac_y: Tensor) -> list[Tensor]:
    lower = weights * frac_y
    upper = weights - lower
    upper_right, lower_right = upper * frac_x, lower * frac_x
    return [upper.sub_(upper_right), upper_right, lower.sub_(lower_right), lower_right]
