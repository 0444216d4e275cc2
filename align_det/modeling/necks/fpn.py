"""The feature pyramid network (Lin et al., 2017), with AugFPN's residual feature augmentation (Guo et al., 2020)."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone, build_resnet_backbone
from fvcore.nn.weight_init import c2_xavier_fill
from torch import Tensor, nn

from align_det.errors import UserError, check_choice
from align_det.modeling.backbones.timm_backbone import TOKENS
from align_det.modeling.layers import ConvNorm, init_xavier
from align_det.ops.tracing import pool_by_ratio


class AdaptiveSpatialFusion(nn.Module):
    """Adaptive spatial fusion, ASF: sum_j g_j * A_j for same-sized maps A_j, with g = sigmoid(convs(concat(A))).

    There is one gate per map and pixel, shared across channels. The gates are not normalized to sum to 1.
    """

    def __init__(self, num_maps: int, channels: int) -> None:
        super().__init__()
        self.gates = nn.Sequential(
            init_xavier(ConvNorm(num_maps * channels, channels, 1)),
            nn.ReLU(inplace=True),
            init_xavier(nn.Conv2d(channels, num_maps, 3, padding=1)),
            nn.Sigmoid(),
        )

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        gates = self.gates(torch.cat(list(maps), dim=1)).split(1, dim=1)  # (B, 1, H, W) each
        total = maps[0] * gates[0]
        for values, gate in zip(maps[1:], gates[1:], strict=True):
            total = total.addcmul(values, gate)
        return total


class ResidualFeatureAugmentation(nn.Module):
    """Compute the context M6 from the backbone's last stage C5, by ratio-invariant adaptive pooling and ASF.

    Args:
        in_channels: channels of C5.
        channels: channels of M6.
        ratios: the pooled sizes, as fractions of C5's height and width.
    """

    def __init__(self, in_channels: int, channels: int, ratios: Sequence[float] = (0.1, 0.2, 0.3)) -> None:
        super().__init__()
        self.ratios = tuple(ratios)
        self.reductions = nn.ModuleList(init_xavier(nn.Conv2d(in_channels, channels, 1)) for _ in ratios)
        self.fusion = AdaptiveSpatialFusion(len(ratios), channels)

    def forward(self, c5: Tensor) -> Tensor:
        size, maps = c5.shape[-2:], []
        for ratio, reduction in zip(self.ratios, self.reductions, strict=True):
            pooled = pool_by_ratio(c5, ratio)
            maps.append(F.interpolate(reduction(pooled), size, mode="bilinear", align_corners=True))
        return self.fusion(maps)


class FeaturePyramid(Backbone):
    """An FPN with Detectron2's parameter names, and options for the differences between code bases.

    Besides the levels p3, p4, ... of `output_shape()`, it returns the unfused laterals as m3, m4, ..., and the
    backbone's tokens if it has any.

    Args:
        bottom_up: the backbone.
        in_features: names of the backbone stages to use, finest first.
        out_channels: channels of every output level.
        residual_augmentation: add AugFPN's pooled context M6 to the top lateral, and its spatial mean to P6.
        p6_by_subsampling: compute P6 by subsampling P5 with stride 2, as in R-CNN. There is then no P7.
        p6_from_backbone: compute P6 from C5, as in RetinaNet, instead of from P5.
        relu_before_p7: True in Detectron2, False in MMDetection.
        init: "caffe2" is Detectron2's fan-in initialization, and "glorot" is MMDetection's Xavier initialization.
    """

    def __init__(
        self,
        *,
        bottom_up: Backbone,
        in_features: Sequence[str] = ("res3", "res4", "res5"),
        out_channels: int = 256,
        residual_augmentation: bool = False,
        p6_by_subsampling: bool = False,
        p6_from_backbone: bool = False,
        relu_before_p7: bool = True,
        init: str = "caffe2",
    ) -> None:
        super().__init__()
        check_choice("The pyramid's init", init, ["caffe2", "glorot"])
        self.bottom_up = bottom_up
        self.in_features = list(in_features)
        self.p6_from_backbone, self.relu_before_p7 = p6_from_backbone, relu_before_p7

        def build_conv(in_channels: int, size: int, stride: int = 1) -> nn.Conv2d:
            layer = ConvNorm(in_channels, out_channels, size, stride, padding=size // 2)
            c2_xavier_fill(layer)
            return init_xavier(layer) if init == "glorot" else layer

        shapes = [bottom_up.output_shape()[name] for name in in_features]
        self.levels = [shape.stride.bit_length() - 1 for shape in shapes]
        for level, shape in zip(self.levels, shapes, strict=True):
            self.add_module(f"fpn_lateral{level}", build_conv(shape.channels, 1))
            self.add_module(f"fpn_output{level}", build_conv(out_channels, 3))
        self.top_block = nn.ModuleDict()
        if not p6_by_subsampling:
            self.top_block["p6"] = build_conv(shapes[-1].channels if p6_from_backbone else out_channels, 3, stride=2)
            self.top_block["p7"] = build_conv(out_channels, 3, stride=2)
        self.context = ResidualFeatureAugmentation(shapes[-1].channels, out_channels) if residual_augmentation else None

        last_level = self.levels[-1] + (1 if p6_by_subsampling else 2)
        self._out_feature_strides = {f"p{level}": 2**level for level in range(self.levels[0], last_level + 1)}
        self._out_features = list(self._out_feature_strides)
        self._out_feature_channels = dict.fromkeys(self._out_features, out_channels)

    @property
    def size_divisibility(self) -> int:
        return 2 ** self.levels[-1]

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        features = self.bottom_up(images)
        c5 = features[self.in_features[-1]]
        context = None if self.context is None else self.context(c5)  # AugFPN's M6
        laterals: dict[str, Tensor] = {}
        outputs: list[Tensor] = []
        top_down = context
        for level, name in zip(reversed(self.levels), reversed(self.in_features), strict=True):
            lateral = getattr(self, f"fpn_lateral{level}")(features[name])
            laterals[f"m{level}"] = lateral
            merged = lateral if top_down is None else lateral + top_down
            outputs.insert(0, getattr(self, f"fpn_output{level}")(merged))
            top_down = F.interpolate(merged, scale_factor=2.0) if level > self.levels[0] else None
        outputs += self._compute_extra_levels(c5, outputs[-1], context)
        tokens = {TOKENS: features[TOKENS]} if TOKENS in features else {}
        return dict(zip(self._out_features, outputs, strict=True)) | laterals | tokens

    def _compute_extra_levels(self, c5: Tensor, p5: Tensor, context: Tensor | None) -> list[Tensor]:
        if not self.top_block:
            return [p5[..., ::2, ::2]]
        p6 = self.top_block["p6"](c5 if self.p6_from_backbone else p5)
        if context is not None:
            p6 = p6 + context.mean((2, 3), keepdim=True)
        return [p6, self.top_block["p7"](F.relu(p6) if self.relu_before_p7 else p6)]


def get_laterals(features: Mapping[str, Tensor]) -> dict[int, Tensor]:
    """Return the unfused laterals in a `FeaturePyramid`'s output, keyed by stride, finest first."""
    laterals = {2**level: features[f"m{level}"] for level in range(8) if f"m{level}" in features}
    if not laterals:
        raise UserError("Consistent supervision needs the pyramid's laterals. Use FeaturePyramid as the backbone.")
    return laterals


@BACKBONE_REGISTRY.register()
def build_resnet_augfpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FeaturePyramid:
    """Build the AugFPN counterpart of Detectron2's `build_resnet_fpn_backbone`."""
    return _build_from_yacs(cfg, input_shape, p6_by_subsampling=True)


@BACKBONE_REGISTRY.register()
def build_retinanet_resnet_augfpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FeaturePyramid:
    """Build the AugFPN counterpart of Detectron2's `build_retinanet_resnet_fpn_backbone`."""
    return _build_from_yacs(cfg, input_shape, p6_by_subsampling=False)


def _build_from_yacs(cfg: CfgNode, input_shape: ShapeSpec, *, p6_by_subsampling: bool) -> FeaturePyramid:
    return FeaturePyramid(
        bottom_up=build_resnet_backbone(cfg, input_shape),
        in_features=cfg.MODEL.FPN.IN_FEATURES,
        out_channels=cfg.MODEL.FPN.OUT_CHANNELS,
        residual_augmentation=True,
        p6_by_subsampling=p6_by_subsampling,
        p6_from_backbone=True,
    )
