"""Detectron2's ResNet, with foldable norms and deformable stages that need no compiled extension."""

from collections.abc import Sequence

from detectron2.modeling.backbone.resnet import BasicBlock, BasicStem, BottleneckBlock, ResNet

from align_det.errors import check_choice
from align_det.modeling.layers import FixedStatisticsBatchNorm, replace_convolutions

_BLOCKS_PER_STAGE = {
    10: (1, 1, 1, 1),
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}
_STAGES = ("res2", "res3", "res4", "res5")


def build_resnet(
    *,
    depth: int,
    norm: str = "FrozenBN",
    freeze_at: int = 2,
    stride_in_1x1: bool = False,
    width: int = 64,
    groups: int = 1,
    width_per_group: int = 64,
    deformable_stages: Sequence[str] = (),
) -> ResNet:
    """Build a ResNet or ResNeXt that outputs res2 to res5.

    Args:
        norm: "FrozenBN", "FixedStatsBN" (frozen statistics with a trainable scale and bias), "BN", "SyncBN" or "GN".
        freeze_at: 1 freezes the stem, 2 also res2, and so on.
        stride_in_1x1: true for the MSRA weights; torchvision, timm and ResNeXt stride in the 3x3 convolution.
        width: number of channels of the stem. The stages scale with it.
        groups, width_per_group: ResNeXt's cardinality and width.
        deformable_stages: stages in which every block's last 3x3 convolution is deformable.
    """
    check_choice("The ResNet's depth", depth, _BLOCKS_PER_STAGE)
    check_choice("The ResNet's norm", norm, ["FrozenBN", "FixedStatsBN", "BN", "SyncBN", "GN"])
    for name in deformable_stages:
        check_choice("A deformable stage", name, _STAGES)

    make_norm = FixedStatisticsBatchNorm if norm == "FixedStatsBN" else norm
    stem = BasicStem(out_channels=width, norm=make_norm)
    replace_convolutions(stem)
    stages, in_channels = [], width
    for index, (name, num_blocks) in enumerate(zip(_STAGES, _BLOCKS_PER_STAGE[depth], strict=True)):
        blocks, channels = [], width * 2**index
        for position in range(num_blocks):
            stride = 2 if index > 0 and position == 0 else 1
            if depth < 50:
                block = BasicBlock(in_channels, channels, stride=stride, norm=make_norm)
            else:
                block = BottleneckBlock(
                    in_channels,
                    4 * channels,
                    bottleneck_channels=channels * groups * width_per_group // 64,
                    num_groups=groups,
                    stride=stride,
                    stride_in_1x1=stride_in_1x1,
                    norm=make_norm,
                )
            replace_convolutions(block, deformable="conv2" if name in deformable_stages else None)
            blocks.append(block)
            in_channels = block.out_channels
        stages.append(blocks)
    return ResNet(stem, stages, out_features=list(_STAGES), freeze_at=freeze_at)
