"""The head of RetinaNet, FCOS, ATSS and OTA."""

from collections.abc import Sequence

from torch import Tensor, nn

from align_det.modeling.heads.base import (
    DENSE_HEAD_REGISTRY,
    Anchors,
    BoxCoder,
    DenseHead,
    DistanceCoder,
    build_conv_block,
    build_output_conv,
)
from align_det.modeling.layers import PRIOR_LOGIT, flatten_levels
from align_det.structures import DensePredictions, Grid


@DENSE_HEAD_REGISTRY.register()
class TowerHead(DenseHead):
    """Two convolution towers: one for classification, and one for box regression and the optional quality branch.

    Args:
        num_classes: number of foreground classes.
        channels: channels of the pyramid levels and of the towers.
        anchors, box_coder, learn_scales: as in `DenseHead`.
        num_convs: depth of each tower.
        norm_groups: number of GroupNorm groups. None disables normalization, as in RetinaNet.
        conv_bias: whether the towers' convolutions have a bias.
        quality_branch: also predict each box's IoU or centerness, whichever the assigner gives as the target.
        deformable_last_conv: make each tower's last convolution deformable.
    """

    def __init__(
        self,
        *,
        num_classes: int,
        channels: int = 256,
        anchors: Anchors = Anchors(),
        box_coder: BoxCoder = DistanceCoder(),
        num_convs: int = 4,
        norm_groups: int | None = 32,
        conv_bias: bool = True,
        quality_branch: bool = True,
        learn_scales: bool = True,
        deformable_last_conv: bool = False,
    ) -> None:
        super().__init__(anchors=anchors, box_coder=box_coder, learn_scales=learn_scales)
        self.num_classes = num_classes

        def build_tower() -> nn.Sequential:
            blocks = nn.Sequential()
            for index in range(num_convs):
                groups = 1 if deformable_last_conv and index == num_convs - 1 else 0
                blocks.append(build_conv_block(channels, norm_groups=norm_groups, bias=conv_bias, offset_groups=groups))
            return blocks

        self.class_tower = build_tower()
        self.box_tower = build_tower()
        self.class_output = build_output_conv(channels, anchors.per_cell * num_classes, bias=PRIOR_LOGIT)
        self.box_output = build_output_conv(channels, anchors.per_cell * 4)
        self.quality_output = build_output_conv(channels, anchors.per_cell) if quality_branch else None

    def forward(self, features: Sequence[Tensor], grid: Grid) -> DensePredictions:
        logits = flatten_levels([self.class_output(self.class_tower(level)) for level in features], self.num_classes)
        box_features = [self.box_tower(level) for level in features]
        values = flatten_levels([self.box_output(level) for level in box_features], 4)
        scales = self.location_scales(grid)
        quality = None
        if self.quality_output is not None:
            quality = flatten_levels([self.quality_output(level) for level in box_features], 1).squeeze(-1)
        boxes = self.box_coder.decode(values, scales, grid)
        return DensePredictions(grid, logits, boxes, quality, deltas=self.box_coder.get_deltas(values, scales))
