import pytest
import timm
import torch

from align_det.checkpoint import load_weights, read_checkpoint
from align_det.modeling import TimmBackbone
from tests.helpers import assert_close, build_model, get_error_message, make_random_batch


@pytest.mark.parametrize("name", ["resnet10t", "convnext_atto", "mobilenetv3_small_050", "regnetx_002"])
def test_timm_backbone_with_loaded_weights_matches_timm_features(name, tmp_path):
    classifier = timm.create_model(name).eval()
    torch.save(classifier.state_dict(), tmp_path / "weights.pth")
    model = build_model(
        "finetune/ota_fcos_R18", f"model.backbone.bottom_up={{_target_: align_det.modeling.TimmBackbone, name: {name}}}"
    )
    load_weights(model, read_checkpoint(tmp_path / "weights.pth"), strict=False)

    images = torch.randn(1, 3, 64, 96)
    features = model.backbone.bottom_up.eval()(images)
    assert_close(
        list(features.values()), classifier.forward_intermediates(images, intermediates_only=True)[-4:], atol=1e-5
    )
    assert [x.shape[1:] for x in features.values()] == [
        (shape.channels, 64 // shape.stride, 96 // shape.stride)
        for shape in model.backbone.bottom_up.output_shape().values()
    ]
    sum(model.train()(make_random_batch([[[10, 12, 50, 44]]] * 2)).values()).backward()
    assert all(
        parameter.grad is not None for parameter in model.parameters()
    )  # otherwise distributed training would hang


@pytest.mark.parametrize(
    ("name", "message"), [("hf-hub:a/b", "no model"), ("resnet19", "no model"), ("vit_tiny_patch16_224", "no stages")]
)
def test_timm_backbone_unsupported_name_raises_user_error(name, message):
    assert message in get_error_message(TimmBackbone, name=name)


@pytest.mark.parametrize("name", ["swin_tiny_patch4_window7_224", "efficientformerv2_s0", "dla46_c", "efficientvit_b0"])
def test_timm_backbone_at_non_native_size_matches_output_shape(name):
    backbone = TimmBackbone(name=name)
    stages = backbone(torch.randn(2, 3, 64, 256))
    assert {key: x.shape[1:] for key, x in stages.items()} == {
        key: (shape.channels, 64 // shape.stride, 256 // shape.stride) for key, shape in backbone.output_shape().items()
    }
    sum(x.sum() for x in stages.values()).backward()
    assert all(parameter.grad is not None for parameter in backbone.parameters())


@pytest.mark.parametrize("name", ["densenet121", "efficientvit_b0", "dla46_c"])
def test_feature_extractor_loads_classifier_weights(name, tmp_path):
    weights = {key: x + 1 for key, x in timm.create_model(name).state_dict().items()}
    torch.save(weights, tmp_path / "weights.pth")
    backbone = f"{{_target_: align_det.modeling.TimmBackbone, name: {name}}}"
    model = build_model("finetune/ota_fcos_R18", f"model.backbone.bottom_up={backbone}")
    load_weights(model, read_checkpoint(tmp_path / "weights.pth"), strict=False)
    loaded_values = {x.flatten()[0].item() for x in weights.values()}
    assert all(x.flatten()[0].item() in loaded_values for x in model.backbone.bottom_up.parameters())


@torch.no_grad()
def test_fixed_size_model_processes_tiles_independently():
    backbone, images = TimmBackbone(name="efficientformerv2_s0").eval(), torch.randn(2, 3, 448, 448)
    assert_close(backbone(images)["res4"][1, :, 14:, :14], backbone(images[1:, :, 224:, :224])["res4"][0], atol=1e-4)


def test_options_are_passed_to_timm():
    backbone = TimmBackbone(name="convnext_atto", options={"drop_path_rate": 0.5})
    assert backbone.timm.stages[-1].blocks[-1].drop_path.drop_prob == 0.5


def test_options_that_load_files_raise_user_error():
    message = get_error_message(TimmBackbone, name="resnet10t", options={"checkpoint_path": "a"})
    assert "checkpoint_path is not allowed" in message


def test_options_unknown_to_timm_raise_user_error():
    assert "'widht'" in get_error_message(TimmBackbone, name="resnet10t", options={"widht": 2})


@pytest.mark.parametrize("name", ["mobilenetv4_conv_small", "resnet10t"])
def test_freeze_at_freezes_weights_and_statistics(name):
    backbone = TimmBackbone(name=name, freeze_at=2).train()
    images = torch.randn(2, 3, 64, 64)
    stages = backbone(images)
    assert not stages["res2"].requires_grad
    assert stages["res3"].requires_grad
    assert torch.equal(stages["res2"], backbone.eval()(images)["res2"])
    assert not torch.equal(stages["res3"], backbone(images)["res3"])
