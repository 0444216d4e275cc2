"""Shared layers: convolutions with an attached norm, weight initializers, and pyramid flattening."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from torch import Tensor, nn
from torchvision.ops import deform_conv2d

from align_det.ops.conv import BatchNorm, apply_conv2d, group_norm

PRIOR_LOGIT = -math.log(99)  # initializes every class probability to 0.01


class FixedStatisticsBatchNorm(FrozenBatchNorm2d):
    """BatchNorm with frozen statistics and a trainable scale and bias, as in MMDetection's backbones."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))


class GroupNorm(nn.GroupNorm):
    def forward(self, x: Tensor) -> Tensor:
        return group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


class ConvNorm(Conv2d):
    """Conv2d that folds a frozen BatchNorm into its kernel, saving one forward and backward pass over activations."""

    norm: nn.Module | None

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(self.norm, FrozenBatchNorm2d):
            x = self.convolve(x, *self._compute_folded_weights(self.norm))
        else:
            x = self.convolve(x, self.weight, self.bias)
            x = x if self.norm is None else self.norm(x)
        return x if self.activation is None else self.activation(x)

    def fold_norm(self) -> None:
        """Fold the BatchNorm into the weights permanently. The layer then supports only inference."""
        if isinstance(self.norm, FrozenBatchNorm2d | BatchNorm):
            weight, bias = map(nn.Parameter, self._compute_folded_weights(self.norm))
            self.weight: nn.Parameter = weight
            self.bias: nn.Parameter | None = bias
            self.norm = None

    def _compute_folded_weights(self, norm: Any) -> tuple[Tensor, Tensor]:
        """Fold `norm` differentiably. PyTorch's `fuse_conv_bn_weights` returns new parameters, which cut the graph."""
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        mean = norm.running_mean if self.bias is None else norm.running_mean - self.bias
        return self.weight * scale.view(-1, 1, 1, 1), norm.bias - mean * scale

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return apply_conv2d(self, x, weight, bias)


class DeformableConvNorm(ConvNorm):
    """Modulated deformable convolution (Zhu et al., 2019), with zero-initialized offsets.

    `offset_groups` is the number of input channel groups with separate offsets. The other arguments are Conv2d's.
    """

    def __init__(self, *args: Any, offset_groups: int = 1, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.taps = offset_groups * self.kernel_size[0] * self.kernel_size[1]
        self.offset = nn.Conv2d(self.in_channels, 3 * self.taps, self.kernel_size, self.stride, self.padding)
        for parameter in self.offset.parameters():
            nn.init.zeros_(parameter)

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        prediction = self.offset(x)
        offsets, mask = prediction.float().split([2 * self.taps, self.taps], dim=1)
        with torch.autocast(x.device.type, enabled=False):  # sampling positions need float32
            x = deform_conv2d(x.float(), offsets, weight, bias, self.stride, self.padding, mask=mask.sigmoid())
        return x.to(prediction.dtype, memory_format=torch.channels_last)


def replace_convolutions(block: nn.Module, *, deformable: str | None = None) -> None:
    """Replace the Conv2d children of `block` with ConvNorm, keeping their weights. Child `deformable` becomes DCN."""
    children: list[tuple[str, Any]] = list(block.named_children())
    for name, old in children:
        if type(old) in (Conv2d, nn.Conv2d) and old.padding_mode == "zeros":
            conv_class = DeformableConvNorm if name == deformable else ConvNorm
            shape = old.in_channels, old.out_channels, old.kernel_size, old.stride, old.padding, old.dilation
            attached: Any = {key: getattr(old, key, None) for key in ("norm", "activation")}
            new = conv_class(*shape, groups=old.groups, bias=False, **attached)
            new.weight, new.bias = old.weight, old.bias
            setattr(block, name, new)


def init_normal(layer: Any, std: float = 0.01, bias: float = 0.0) -> Any:
    nn.init.normal_(layer.weight, std=std)
    if layer.bias is not None:
        nn.init.constant_(layer.bias, bias)
    return layer


def init_xavier(layer: Any) -> Any:
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def flatten_levels(maps: Sequence[Tensor], width: int) -> Tensor:
    """Concatenate per-level (B, anchors * width, rows, columns) maps into a float32 (B, N, width) tensor."""
    return torch.cat([level.permute(0, 2, 3, 1).reshape(len(level), -1, width) for level in maps], dim=1).float()


def unflatten_levels(values: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """Invert `flatten_levels` for one anchor per cell. The maps have the spatial sizes of `like`."""
    levels = values.split([level.shape[2] * level.shape[3] for level in like], dim=1)
    return [level.mT.unflatten(2, other.shape[2:]) for level, other in zip(levels, like, strict=True)]
