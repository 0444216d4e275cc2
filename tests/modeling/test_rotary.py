from copy import deepcopy

import pytest
import timm
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from align_det.engine.cuda_graphs import flatten_tensors
from align_det.modeling import ViTBackbone

SMALL = {"depth": 1, "embed_dim": 48, "num_heads": 2}
DINOV3, EVA02, MIXED = "vit_small_patch16_dinov3", "eva02_tiny_patch14_224", "vit_small_patch16_rope_mixed_224"
each_model = pytest.mark.parametrize("name", [DINOV3, EVA02, MIXED])


def build_backbone(name, **options):
    torch.manual_seed(0)
    return ViTBackbone(name=name, layers=1, channels=32, options=SMALL | options)


class HostOperatorLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if any(tensor.is_cpu and tensor.dim() for tensor in flatten_tensors([args, result])):
            self.operators.append(operator)
        return result


@each_model
def test_tokens_at_several_shapes_equal_timm(name):
    backbone, reference = build_backbone(name).eval(), timm.create_model(name, dynamic_img_size=True, **SMALL).eval()
    reference.load_state_dict(backbone.timm.state_dict(), strict=False)
    for rows, columns in [(2, 3), (3, 2), (2, 3)]:
        images = torch.randn(1, 3, rows * backbone.patch[0], columns * backbone.patch[1])
        actual, expected = (
            x.forward_intermediates(images, intermediates_only=True) for x in (backbone.timm, reference)
        )
        assert torch.equal(actual[0], expected[0])


@each_model
def test_second_forward_of_moved_copy_creates_no_host_tensor(name):
    original, images = build_backbone(name), torch.randn(2, 3, 32, 48)
    original(images)
    backbone, images = deepcopy(original).to("meta"), images.to("meta")
    backbone(images)
    with HostOperatorLog() as log:
        backbone(images)
    assert log.operators == []


@pytest.mark.parametrize("name", [DINOV3, EVA02])
def test_table_at_repeated_shape_is_cached(name):
    rope = build_backbone(name).timm.rope
    assert rope.get_embed((2, 3)) is rope.get_embed((2, 3))


def test_table_cached_in_inference_mode_supports_backward():
    backbone, images = build_backbone(DINOV3), torch.randn(2, 3, 32, 48)
    with torch.inference_mode():
        backbone.extract_tokens(images)
    backbone.extract_tokens(images).square().sum().backward()
    assert backbone.timm.patch_embed.proj.weight.grad.any()


def test_table_with_learned_frequencies_follows_their_update():
    rope = build_backbone(MIXED).timm.rope
    before = rope.get_embed((2, 3))
    rope.freqs.data += 1
    assert not torch.equal(rope.get_embed((2, 3)), before)


def test_tokens_without_dynamic_size_equal_dynamic_size():
    images = torch.randn(1, 3, 32, 32)
    static, dynamic = (
        build_backbone(DINOV3, img_size=32, dynamic_img_size=x).extract_tokens(images) for x in (False, True)
    )
    assert torch.equal(static, dynamic)


@pytest.mark.slow
@pytest.mark.parametrize("name", [DINOV3, EVA02])
def test_compiled_tokens_with_dynamic_shapes_equal_eager(name):
    backbone = build_backbone(name)
    compiled = torch.compile(backbone.extract_tokens, backend="eager", fullgraph=True, dynamic=True)
    for images in (torch.randn(2, 3, 64, 80), torch.randn(2, 3, 96, 64)):
        assert torch.equal(compiled(images), backbone.extract_tokens(images))


@pytest.mark.slow
def test_compiled_tokens_on_device_create_no_host_tensor():
    devices = set()

    def record_devices(graph, example_inputs):
        values = [node.meta.get("example_value") for node in graph.graph.nodes]
        devices.update(tensor.device.type for tensor in flatten_tensors(values) if tensor.dim())
        return graph.forward

    backbone = build_backbone(DINOV3).to("meta")
    torch.compile(backbone.extract_tokens, backend=record_devices, fullgraph=True)(
        torch.empty(2, 3, 32, 48, device="meta")
    )
    assert devices == {"meta"}
