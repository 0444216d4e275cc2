import pytest
import torch
from detectron2.layers import Conv2d, FrozenBatchNorm2d

from align_det.modeling import build_resnet
from align_det.modeling.layers import ConvNorm, DeformableConvNorm
from tests.helpers import assert_close


@pytest.mark.parametrize("bias", [False, True])
def test_conv_norm_folded_matches_unfolded_output_and_gradient(bias):
    torch.manual_seed(0)
    norm = FrozenBatchNorm2d(6)
    for statistic in norm.buffers():
        statistic.uniform_(0.5, 2)
    folded, reference = (cls(4, 6, 3, bias=bias, norm=norm) for cls in (ConvNorm, Conv2d))
    reference.load_state_dict(folded.state_dict())
    x = torch.randn(2, 4, 7, 7)
    assert_close(folded(x), reference(x), atol=1e-5)
    gradients = [torch.autograd.grad(layer(x).square().mean(), layer.weight) for layer in (folded, reference)]
    assert_close(*gradients, atol=1e-5)


@pytest.mark.parametrize("stride", [1, 2])
def test_deformable_conv_at_initialization_equals_half_of_regular_conv(stride):
    torch.manual_seed(0)
    layer, x = DeformableConvNorm(8, 8, 3, stride, 1, groups=2, bias=False, offset_groups=4), torch.randn(2, 8, 9, 9)
    assert_close(layer(x), ConvNorm.convolve(layer, x, layer.weight, None) / 2, atol=1e-5)


def test_deformable_conv_offset_channels_are_ordered_y_x_mask():
    layer, x = DeformableConvNorm(1, 1, 1, bias=False), torch.rand(1, 1, 5, 5)
    layer.weight.data.fill_(1)
    layer.offset.bias.data = torch.tensor([1.0, 2.0, 100.0])
    assert_close(layer(x)[..., :4, :3], x[..., 1:, 2:], atol=1e-6)


def test_deformable_stages_under_autocast_receive_gradients():
    backbone = build_resnet(depth=10, width=8, deformable_stages=["res5"])
    with torch.autocast("cpu", torch.bfloat16):
        output = backbone(torch.randn(1, 3, 64, 64))["res5"]
    output.sum().backward()
    assert output.dtype == torch.bfloat16
    assert backbone.res5[0].conv2.offset.weight.grad.any()


def test_resnext_parameter_count_matches_torchvision():
    with torch.device("meta"):
        backbone = build_resnet(depth=101, groups=64, width_per_group=4, norm="BN", freeze_at=0)
    classifier = 2048 * 1000 + 1000
    assert sum(parameter.numel() for parameter in backbone.parameters()) + classifier == 83_455_272
