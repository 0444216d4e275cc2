"""Deformable attention sampling as one Triton kernel, the default on a GPU."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from align_det.ops.host import device_constant

_BAGS_PER_PROGRAM = 16  # a bag is one head of one query


class TritonSampling(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, value: Tensor, shapes: Sequence[tuple[int, int]], positions: Tensor, weights: Tensor
    ) -> Tensor:
        starts = accumulate((rows * columns for rows, columns in shapes), initial=0)
        levels = tuple((*shape, start) for shape, start in zip(shapes, starts, strict=False))
        inputs = [tensor.contiguous() for tensor in (value, positions, weights)]
        inputs.append(device_constant(levels, torch.int64, value.device))
        ctx.save_for_backward(*inputs)
        output = value.new_empty(*weights.shape[:2], value.shape[2] * value.shape[3], dtype=torch.float32)
        _launch(inputs, output, gradients=None)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor, Tensor]:
        inputs = list(ctx.saved_tensors)
        gradients = [torch.zeros_like(tensor, dtype=torch.float32) for tensor in inputs[:3]]
        _launch(inputs, gradient.contiguous(), gradients)
        return gradients[0], None, gradients[1], gradients[2]


def _launch(inputs: list[Tensor], output: Tensor, gradients: list[Tensor] | None) -> None:
    _, tokens, _, channels = inputs[0].shape
    images, queries, heads, levels, points = inputs[2].shape
    bags = images * queries * heads
    sizes = bags, queries, tokens, heads, levels, points, channels, triton.next_power_of_2(channels), _BAGS_PER_PROGRAM
    programs = (triton.cdiv(bags, _BAGS_PER_PROGRAM),)
    _kernel[programs](*inputs, output, *(gradients or [output] * 3), *sizes, gradients is not None)


@triton.jit
def _kernel(
    value: tl.tensor,
    positions: tl.tensor,
    weights: tl.tensor,
    levels: tl.tensor,
    output: tl.tensor,  # in the backward pass, the output's gradient
    grad_value: tl.tensor,
    grad_positions: tl.tensor,
    grad_weights: tl.tensor,
    bags: tl.tensor,
    queries: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    LEVELS: tl.constexpr,
    POINTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    bag = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    channel = tl.arange(0, WIDTH)[None, :]
    bag_mask = bag < bags
    lane_mask = bag_mask[:, None] & (channel < CHANNELS)
    first_row = bag // (queries * HEADS) * tokens * HEADS + bag % HEADS
    result = tl.zeros((BLOCK, WIDTH), tl.float32)
    if BACKWARD:
        result += tl.load(output + bag[:, None] * CHANNELS + channel, lane_mask, 0.0)

    for index in range(LEVELS * POINTS):
        level = levels + 3 * (index // POINTS)
        rows, columns, start = tl.load(level), tl.load(level + 1), tl.load(level + 2)
        sample = bag * (LEVELS * POINTS) + index
        x, y = tl.load(positions + 2 * sample, bag_mask, 0.0), tl.load(positions + 2 * sample + 1, bag_mask, 0.0)
        weight = tl.load(weights + sample, bag_mask, 0.0).to(tl.float32)
        left, top = tl.floor(x), tl.floor(y)
        grad_weight, grad_x, grad_y = tl.zeros_like(x), tl.zeros_like(x), tl.zeros_like(x)
        for corner in tl.static_range(4):
            column, row = left + corner % 2, top + corner // 2
            weight_x, weight_y = 1 - tl.abs(x - column), 1 - tl.abs(y - row)
            inside = lane_mask & ((column >= 0) & (column < columns) & (row >= 0) & (row < rows))[:, None]
            token = start + row.to(tl.int64) * columns + column.to(tl.int64)
            offset = (first_row + token * HEADS)[:, None] * CHANNELS + channel
            neighbor = tl.load(value + offset, inside, 0.0).to(tl.float32)
            corner_weight = (weight * weight_x * weight_y)[:, None]
            if BACKWARD:
                tl.atomic_add(grad_value + offset, corner_weight * result, inside, sem="relaxed")
                dot = tl.sum(neighbor * result, 1)
                grad_weight += dot * weight_x * weight_y
                grad_x += dot * weight_y * (corner % 2 * 2 - 1)
                grad_y += dot * weight_x * (corner // 2 * 2 - 1)
            else:
                result += corner_weight * neighbor
        if BACKWARD:
            tl.store(grad_weights + sample, grad_weight, bag_mask)
            tl.store(grad_positions + 2 * sample, grad_x * weight, bag_mask)
            tl.store(grad_positions + 2 * sample + 1, grad_y * weight, bag_mask)

    if not BACKWARD:
        tl.store(output + bag[:, None] * CHANNELS + channel, result, lane_mask)
