"""Convolution and group normalization, with workarounds for cases in which PyTorch's backends are wrong or slow."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# For `isinstance`, since PyTorch's common base classes are private.
BatchNorm = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm
Dropout = nn.Dropout | nn.Dropout1d | nn.Dropout2d | nn.Dropout3d | nn.AlphaDropout | nn.FeatureAlphaDropout


def apply_conv2d(layer: nn.Conv2d, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve `x` with `weight` and `bias`, using the stride, padding, dilation and groups of `layer`."""
    stride: Any = layer.stride
    options: tuple[Any, Any, int] = layer.padding, layer.dilation, layer.groups
    if not x.is_cpu and _is_depthwise(layer):
        # In channels-last, cuDNN takes seconds for each new input shape. One operand in that layout would select it.
        row_major_weight = weight.flatten().view(weight.shape)
        result = F.conv2d(x.contiguous(), row_major_weight, bias, stride, *options)
        return result.contiguous(memory_format=torch.channels_last)

    if x.is_cpu:
        is_pointwise = (layer.kernel_size, *options) == ((1, 1), (0, 0), (1, 1), 1)
        if is_pointwise and stride != (1, 1) and x.shape[1] < 16:  # a buffer overflow in oneDNN (its issue 6035)
            return F.conv2d(x[..., :: stride[0], :: stride[1]], weight, bias)
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
        if dtype.itemsize == 2 and torch.is_grad_enabled() and _backward_needs_float32(layer, x):
            with torch.autocast("cpu", enabled=False):
                fp32_bias = None if bias is None else bias.float()
                return F.conv2d(x.float(), weight.float(), fp32_bias, stride, *options).to(dtype)
    return F.conv2d(x, weight, bias, stride, *options)


def _is_depthwise(layer: nn.Conv2d) -> bool:
    return layer.groups == layer.in_channels > 1


def _backward_needs_float32(layer: nn.Conv2d, x: Tensor) -> bool:
    # In bf16, oneDNN 3.7's weight gradient is wrong for strided inputs of width 1, and slow for most depthwise layers.
    is_strided = layer.stride[1] > 1
    return (is_strided and x.shape[3] == 1) or (_is_depthwise(layer) and (is_strided or layer.kernel_size[1] > 3))


def group_norm(x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Apply `F.group_norm`. On a CPU its backward pass uses float32, which is 3 times faster than bf16, with casts."""
    if x.is_cpu and x.dtype == torch.bfloat16 and x.requires_grad and not torch.compiler.is_compiling():
        return _Float32Backward.apply(x.contiguous(memory_format=torch.channels_last), groups, weight, bias, eps)
    return F.group_norm(x, groups, weight, bias, eps)


class _Float32Backward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        ctx.sizes = *x.shape[:2], x.shape[2:].numel(), groups
        result, mean, rstd = torch.ops.aten.native_group_norm(x, weight, bias, *ctx.sizes, eps)
        ctx.save_for_backward(x, mean, rstd, weight)
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, *saved = ctx.saved_tensors
        fp32 = (torch.empty_like(x, dtype=torch.float32).copy_(maps) for maps in (gradient, x))  # in one layout
        dx, dweight, dbias = torch.ops.aten.native_group_norm_backward(*fp32, *saved, *ctx.sizes, [True] * 3)
        return dx, None, dweight, dbias, None
