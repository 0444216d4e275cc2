"""The CPU implementations of convolution, group norm and RoIAlign, against PyTorch and torchvision."""

import pytest
import torch
import torchvision
from torch._prims_common import suggest_memory_format
from torch.utils._python_dispatch import TorchDispatchMode

from align_det.engine.precision import Precision
from align_det.modeling.layers import ConvNorm, GroupNorm
from align_det.ops.roi_align import roi_align
from tests.helpers import CPU, assert_close, make_random_boxes


def append_gradients(result, inputs):
    weights = torch.randn(result.shape, generator=torch.Generator().manual_seed(1), dtype=torch.float32)
    return [result, *torch.autograd.grad(result, inputs, weights.to(result.dtype))]


def compute_errors(layer, x, precision="fp32"):
    """Return the `grad_fn` name, and the relative errors of the output and gradients against PyTorch in float64."""
    precision, layer = Precision(CPU, precision), layer.train()
    with precision.kernel_context():
        with precision.autocast():
            result = layer(x.requires_grad_())
        actual = append_gradients(result, [x, *layer.parameters()])
    assert result.dtype == precision.dtype
    reference, x = torch.nn.Conv2d if isinstance(layer, ConvNorm) else torch.nn.GroupNorm, x.double()
    expected = append_gradients(reference.forward(layer.double(), x), [x, *layer.parameters()])
    return result.grad_fn.name(), torch.stack(
        [(a - b).norm() / b.norm() for a, b in zip(actual, expected, strict=True)]
    )


class LayoutRecorder(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is torch.ops.aten.convolution.default:
            self.layouts = [suggest_memory_format(tensor) for tensor in args[:2]]
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize(("groups", "layout"), [(8, torch.contiguous_format), (1, torch.channels_last)])
def test_conv_on_accelerator_uses_contiguous_layout_only_if_depthwise(groups, layout):
    layer = ConvNorm(8, 8, 3, padding=1, groups=groups).to("meta", memory_format=torch.channels_last)
    with LayoutRecorder() as recorder:
        result = layer(torch.empty(2, 8, 5, 6, device="meta", memory_format=torch.channels_last))
    assert recorder.layouts == [layout, layout]
    assert groups == 1 or result.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(("size", "stride", "groups"), [(3, 2, 1), (3, 2, 32), (3, 2, 96), (5, 1, 96), (5, 2, 96)])
@pytest.mark.parametrize("shape", [(1, 1), (4, 1), (1, 4), (5, 6)])
def test_conv_in_bf16_on_tiny_maps_has_accurate_gradients(size, stride, groups, shape):
    torch.manual_seed(0)
    layer = ConvNorm(96, 96, size, stride, size // 2, groups=groups).to(memory_format=torch.channels_last)
    assert (
        compute_errors(layer, torch.randn(4, 96, *shape).to(memory_format=torch.channels_last), "bf16")[1].max() < 0.01
    )


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 3e-6), ("bf16", 0.01)])
@pytest.mark.parametrize("channels", [4, 8, 12])
def test_strided_pointwise_conv_with_few_channels_has_accurate_gradients(channels, precision, tolerance):
    torch.manual_seed(0)
    layer = ConvNorm(channels, 16, 1, 2).to(memory_format=torch.channels_last)
    x = torch.randn(4, channels, 47, 48).to(memory_format=torch.channels_last)
    assert compute_errors(layer, x, precision)[1].max() < tolerance


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("shape", [(1, 1), (3, 1), (9, 13)])
def test_group_norm_in_bf16_rounds_only_outputs(shape, layout):
    torch.manual_seed(0)
    layer = GroupNorm(4, 32)
    torch.nn.init.normal_(layer.weight)
    grad_fn_name, errors = compute_errors(
        layer, (torch.randn(3, 32, *shape) + 2).to(torch.bfloat16, memory_format=layout), "bf16"
    )
    assert grad_fn_name.startswith("_Float32Backward")
    assert errors.max() < 2**-8


@pytest.mark.parametrize(("count", "size", "samples"), [(40, 7, 2), (9, 14, 2), (9, 3, 1), (0, 7, 2)])
def test_roi_align_inside_and_outside_map_matches_torchvision(count, size, samples):
    torch.manual_seed(count)
    maps = torch.randn(2, 5, 9, 13, requires_grad=True)
    rois = torch.cat([torch.randint(2, (count, 1)), make_random_boxes(count, (130, 160), (0.1, 130)) - 28], dim=1)
    expected = append_gradients(torchvision.ops.roi_align(maps, rois, size, 1 / 8, samples, aligned=True), maps)
    assert_close(append_gradients(roi_align(maps, rois, size, 1 / 8, samples), maps), expected, atol=1e-4)
