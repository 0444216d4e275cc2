"""The neck of the deformable transformers."""

from collections.abc import Sequence

from detectron2.modeling import Backbone
from torch import Tensor, nn

from align_det.errors import UserError
from align_det.modeling.layers import ConvNorm, GroupNorm, init_xavier


class ChannelMapper(Backbone):
    """Project each backbone stage to `out_channels` without fusion, and add a stride-2 level from the last stage.

    Args:
        bottom_up: the backbone.
        in_features: names of the backbone stages to use, finest first.
        out_channels: channels of every output level.
        norm_groups: number of groups of the GroupNorm after each convolution.
    """

    def __init__(
        self,
        *,
        bottom_up: Backbone,
        in_features: Sequence[str] = ("res3", "res4", "res5"),
        out_channels: int = 256,
        norm_groups: int = 32,
    ) -> None:
        super().__init__()
        if out_channels % norm_groups:
            raise UserError(f"The neck's out_channels={out_channels} must be a multiple of norm_groups={norm_groups}.")
        self.bottom_up, self.in_features = bottom_up, list(in_features)

        def build_conv(in_channels: int, size: int, stride: int) -> nn.Module:
            norm = GroupNorm(norm_groups, out_channels)
            return init_xavier(ConvNorm(in_channels, out_channels, size, stride, size // 2, norm=norm))

        shapes = [bottom_up.output_shape()[name] for name in in_features]
        self.convs = nn.ModuleList(build_conv(shape.channels, size=1, stride=1) for shape in shapes)
        self.convs.append(build_conv(shapes[-1].channels, size=3, stride=2))
        strides = [*(shape.stride for shape in shapes), 2 * shapes[-1].stride]
        self._out_feature_strides = {f"p{stride.bit_length() - 1}": stride for stride in strides}
        self._out_features = list(self._out_feature_strides)
        self._out_feature_channels = dict.fromkeys(self._out_features, out_channels)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        features = self.bottom_up(images)
        inputs = [features[name] for name in (*self.in_features, self.in_features[-1])]
        return {name: conv(x) for name, conv, x in zip(self._out_features, self.convs, inputs, strict=True)}
