"""timm's non-hierarchical vision transformers, such as DINOv2 and DINOv3, as multi-scale backbones."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.modeling import Backbone
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from align_det.errors import UserError
from align_det.modeling.backbones.timm_backbone import TOKENS, cache_rotary_embedding, create_network
from align_det.modeling.layers import ConvNorm, GroupNorm

RES4_STRIDE = 16
_STEM = ((16, 2), (32, 2), (64, 2), (64, 1))  # each layer's channels and stride
_PRECOMPILED_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class ViTBackbone(Backbone):
    """Project the tokens of several layers to res4, and resample that to res3 and res5, at any image size.

    Tokens are too coarse for localization, so a convolutional `detail` network adds high-resolution features.
    train.init_checkpoint=timm://NAME loads the transformer's pretrained weights, and train.init_detail that network's.

    Args:
        name: timm model name, such as "vit_small_patch14_dinov2", with or without a pretrained tag.
        frozen: freeze the transformer, which skips its backward pass.
        layers: number of layers whose tokens are used, evenly spaced and ending with the last.
        channels: output channels of the token projection.
        token_stride: pixels between adjacent tokens. The image is resized to achieve it for any patch size.
        detail: backbone whose res3 to res5 are concatenated to the tokens. The default is a small stem for res3 only.
        options: extra arguments of `timm.create_model`, such as `drop_path_rate`.
    """

    def __init__(
        self,
        *,
        name: str,
        frozen: bool = False,
        layers: int = 4,
        channels: int = 256,
        token_stride: int = 16,
        detail: Backbone | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.timm = create_network(name, **{"dynamic_img_size": True, **(options or {})})
        depth = len(self.timm.blocks)
        if not 1 <= layers <= depth:
            raise UserError(f"The backbone has layers={layers}, but {name} has {depth} layers. Use 1 to {depth}.")
        self.indices = [depth * (index + 1) // layers - 1 for index in range(layers)]
        self.timm.prune_intermediate_layers(self.indices, prune_norm=False, prune_head=True)
        self.timm.requires_grad_(not frozen)
        cache_rotary_embedding(self.timm)
        self.frozen, self.patch = frozen, self.timm.patch_embed.patch_size

        # A pretrained transformer has outlier channels, which would dominate the projection.
        self.standardise = nn.BatchNorm2d(layers * self.timm.embed_dim)
        self.mix = ConvNorm(layers * self.timm.embed_dim, channels, 1, norm=GroupNorm(32, channels))
        self.downsample = ConvNorm(channels, channels, 3, stride=2, padding=1, norm=GroupNorm(32, channels))
        self.token_stride, self.token_channels = token_stride, self.timm.embed_dim
        self.detail = detail or _Stem()

        self._out_feature_strides = {"res3": 8, "res4": 16, "res5": 32}
        self._out_features = list(self._out_feature_strides)
        extra_channels = {name: shape.channels for name, shape in self.detail.output_shape().items()}
        self._out_feature_channels = {name: channels + extra_channels.get(name, 0) for name in self._out_features}

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        height, width = ((side + RES4_STRIDE - 1) // RES4_STRIDE * RES4_STRIDE for side in images.shape[2:])
        padded = F.pad(images, (0, width - images.shape[3], 0, height - images.shape[2]))
        tokens = self.standardise(self.extract_tokens(padded))
        res4 = self.mix(tokens)
        if self.token_stride != RES4_STRIDE:
            res4 = F.interpolate(res4, (height // RES4_STRIDE, width // RES4_STRIDE), mode="bilinear")
        res3 = F.interpolate(res4, scale_factor=2.0, mode="bilinear")
        stages = {"res3": res3, "res4": res4, "res5": self.downsample(res4)}
        for name, detail in self.detail(images).items():
            if name in stages:
                mixed = stages[name][..., : detail.shape[2], : detail.shape[3]]
                stages[name] = torch.cat([mixed.to(detail.dtype), detail], dim=1)
        return stages | {TOKENS: tokens[:, -self.token_channels :]}

    def extract_tokens(self, images: Tensor) -> Tensor:
        """Return the (B, layers * embed_dim, H / token_stride, W / token_stride) token maps."""
        rows, columns = ((side + self.token_stride - 1) // self.token_stride for side in images.shape[2:])
        if self.token_stride >= 2 * self.patch[0]:
            images = F.avg_pool2d(images, 2)  # bilinear interpolation alone would skip pixels
        if (self.token_stride, self.patch) != (RES4_STRIDE, (RES4_STRIDE, RES4_STRIDE)):
            images = F.interpolate(images, (rows * self.patch[0], columns * self.patch[1]), mode="bilinear")
        # cuDNN's attention compiles for each new shape. Training has few shapes, but inference may have many.
        with sdpa_kernel(_PRECOMPILED_ATTENTION) if images.is_cuda and not self.training else nullcontext():
            maps = self.timm.forward_intermediates(images, indices=self.indices, norm=True, intermediates_only=True)
        return torch.cat(maps, dim=1).contiguous(memory_format=torch.channels_last)

    def train(self, mode: bool = True) -> "ViTBackbone":
        super().train(mode)
        self.timm.train(mode and not self.frozen)
        return self

    def get_pretrained_network(self) -> nn.Module:
        return self.timm

    def get_layer_depths(self) -> dict[nn.Parameter, int]:
        """Return, for each transformer parameter, the number of timm's layers between its own and the output."""
        from timm.models import group_parameters

        layer_ids = group_parameters(self.timm, self.timm.group_matcher(coarse=False), reverse=True)
        layer_ids |= {name: 0 for name, _ in self.timm.named_parameters(recurse=False)}  # the matcher omits registers
        last_id = max(layer_ids.values())
        return {parameter: last_id - layer_ids[name] for name, parameter in self.timm.named_parameters()}

    def get_embedding_parameters(self) -> set[nn.Parameter]:
        """Return the position embeddings and the class and register tokens."""
        return set(self.timm.parameters(recurse=False))


class _Stem(Backbone):
    def __init__(self) -> None:
        super().__init__()
        self.layers, channels = nn.Sequential(), 3
        for width, stride in _STEM:
            options = {"norm": nn.BatchNorm2d(width), "activation": F.relu_}
            self.layers.append(ConvNorm(channels, width, 3, stride, padding=1, bias=False, **options))
            channels = width
        self._out_features = ["res3"]
        self._out_feature_strides, self._out_feature_channels = {"res3": 8}, {"res3": channels}

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        return {"res3": self.layers(images)}
