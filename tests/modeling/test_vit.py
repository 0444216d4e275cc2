import pytest
import timm
import torch

from align_det.checkpoint import Checkpoint, load_weights, read_checkpoint
from align_det.cli import main
from align_det.config import build_from_config, get_config, to_primitive_config
from align_det.engine.optimizer import build_parameter_groups
from align_det.modeling import ViTBackbone
from align_det.ops.phases import find_phase_switches
from tests.helpers import assert_close, build_model, get_error_message, make_random_batch

SMALL = {"depth": 4, "embed_dim": 48, "num_heads": 2}
DINOV2, DINOV3 = "vit_small_patch14_reg4_dinov2", "vit_small_patch16_dinov3"


def build_vit_model(config, name=DINOV2, *overrides, detector="model"):
    backbone = f"{{_target_: align_det.modeling.ViTBackbone, name: {name}, channels: 32, options: {SMALL}}}"
    return build_model(config, f"{detector}.backbone.bottom_up={backbone}", *overrides)


@pytest.mark.parametrize("size", [(64, 96), (70, 33), (1, 1)])
@pytest.mark.parametrize("name", [DINOV2, DINOV3, "deit_tiny_distilled_patch16_224", "vit_small_patch8_224"])
def test_vit_at_any_size_matches_output_shape_and_has_gradients(name, size):
    backbone = ViTBackbone(name=name, channels=32, options=SMALL)
    stages = backbone(torch.randn(2, 3, *size))
    assert stages.pop("tokens").shape == (2, 48, *stages["res4"].shape[2:])
    assert {key: x.shape[1:] for key, x in stages.items()} == {
        key: (shape.channels, *(-(-side // shape.stride) for side in size))
        for key, shape in backbone.output_shape().items()
    }
    sum(x.sum() for x in stages.values()).backward()
    assert all(parameter.grad is not None for parameter in backbone.parameters())


def test_vit_with_loaded_weights_matches_timm_tokens(tmp_path):
    classifier = timm.create_model(DINOV3, **SMALL).eval()
    torch.save(classifier.state_dict(), tmp_path / "weights.pth")
    model = build_vit_model("finetune/tood_R18", DINOV3).eval()
    load_weights(model, read_checkpoint(tmp_path / "weights.pth"), strict=False)
    images = torch.randn(1, 3, 64, 96)
    expected = classifier.forward_features(images)[:, classifier.num_prefix_tokens :]
    assert_close(model.backbone.bottom_up.extract_tokens(images)[:, -48:].flatten(2).mT, expected, atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*TeacherHook")
@pytest.mark.parametrize("method", ["ota_fcos", "tood", "augfpn_retinanet", "rank_detr", "consistent_teacher"])
def test_each_method_with_vit_trains_and_predicts(method):
    detector = "model.detector" if method == "consistent_teacher" else "model"
    model = build_vit_model(f"finetune/{method}_R18", DINOV2, "model.num_classes=3", detector=detector)
    for switch in find_phase_switches(model):
        switch.update_phase(0, max_iter=100)
    batch = make_random_batch([[[10, 12, 50, 44]]] * 2, size=(70, 90))
    sum(model(batch).values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters() if parameter.requires_grad)
    assert [instances.image_size for instances in model.eval().predict(batch)] == [(70, 90)] * 2


@pytest.mark.parametrize("config", ["finetune/tood_R18", "finetune/retinanet_R18"])
def test_class_shortcut_adds_token_logits_at_each_location(config):
    model = build_vit_model(config, DINOV3, "model.num_classes=3").eval()
    images = model.collate_images(make_random_batch([[]]))
    before, tokens = model.outputs(images), model.extract_features(images)["tokens"]
    model.class_shortcut.reading.weight.data[1, 5] = 1
    added, grid = (model.outputs(images).logits - before.logits)[0], before.grid
    assert not added[:, [0, 2]].any()
    assert_close(
        added[grid.strides == 16, 1], tokens[0, 5].flatten().repeat_interleave(grid.anchors_per_cell), atol=1e-5
    )
    assert_close(added[grid.strides == 128, 1].mean(), tokens[0, 5].mean(), atol=1e-5)


@pytest.mark.parametrize("levels", [["res3", "res4", "res5"], ["res5"]])
def test_class_shortcut_on_cnn_uses_last_stage_as_tokens(levels):
    strides = [8, 16, 32, 64, 128][3 - len(levels) :]
    overrides = f"model.backbone.in_features={levels}", f"model.head.anchors.strides={strides}"
    model = build_model("finetune/tiny", "model.num_classes=3", *overrides).eval()
    model.backbone.bottom_up.standardise.running_mean[5] = -2
    images = model.collate_images(make_random_batch([[]]))
    before = model.outputs(images)
    stages = model.backbone.bottom_up(images.normalize(model.pixel_mean, model.pixel_std))
    model.class_shortcut.reading.weight.data[1, 5] = 1
    added = (model.outputs(images).logits - before.logits)[0]
    assert not added[:, [0, 2]].any()
    assert_close(added[before.grid.strides == 128, 1].mean(), stages["res5"][0, 5].mean() + 2, atol=1e-4)


@pytest.mark.parametrize("name", [DINOV2, DINOV3])
def test_vit_dynamic_export_passes_parity_check(name, tmp_path):
    cfg = get_config("finetune/vit")
    cfg.model.backbone.bottom_up.update(name=name, channels=32, options=SMALL)
    cfg.model.num_classes, cfg.dataloader.image_size = 3, 96
    torch.manual_seed(0)
    model = build_from_config(cfg.model)
    model.class_shortcut.reading.weight.data.normal_(std=0.2)
    for embedding in model.backbone.bottom_up.get_embedding_parameters():
        embedding.data.normal_()
    Checkpoint(model.state_dict(), to_primitive_config(cfg)).save(tmp_path / "model.pth")
    main(["export", str(tmp_path / "model.pth"), "--output", str(tmp_path / "model.onnx")])
    assert (tmp_path / "model.onnx").is_file()


def test_frozen_vit_has_no_gradient_or_drop_path():
    backbone = ViTBackbone(name=DINOV2, frozen=True, options=SMALL | {"drop_path_rate": 0.9}).train()
    images = torch.randn(2, 3, 32, 32)
    assert torch.equal(backbone.extract_tokens(images), backbone.extract_tokens(images))
    assert not backbone.extract_tokens(images).requires_grad


def test_layer_decay_applies_only_to_transformer():
    model = build_vit_model("finetune/tood_R18")
    groups = build_parameter_groups(
        model=model, base_lr=1.0, transformer_lr_factor=0.1, layer_decay=0.5, decay_norms=False
    )
    settings = {id(p): (group["lr"], "weight_decay" not in group) for group in groups for p in group["params"]}
    expected = {
        "mix.weight": (1, True),
        "timm.norm.weight": (0.1, False),
        "timm.blocks.3.mlp.fc1.weight": (0.1, True),
        "timm.blocks.0.attn.qkv.weight": (0.1 / 8, True),
        "timm.patch_embed.proj.weight": (0.1 / 16, True),
        "timm.reg_token": (0.1 / 16, False),
    }
    assert {name: settings[id(model.backbone.bottom_up.get_parameter(name))] for name in expected} == expected
    assert groups[0]["lr"] == 1


def test_vit_with_cnn_name_raises_user_error():
    assert "timm cannot build resnet18" in get_error_message(ViTBackbone, name="resnet18")


def test_vit_with_too_many_layers_raises_user_error():
    assert "has layers=5" in get_error_message(ViTBackbone, name=DINOV2, layers=5, options=SMALL)
