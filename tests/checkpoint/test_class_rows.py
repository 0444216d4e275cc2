"""Fine-tuning matches the per-class weights by class name."""

import pytest
import torch

from align_det.checkpoint import Checkpoint, load_weights
from align_det.data.datasets.split import match_class_names
from tests.helpers import assert_close, build_model, get_error_message, make_random_batch

TRAINED_CLASSES = ["cat", "dog", "traffic light"]
SMALL = [f"model.backbone.{x}" for x in ("bottom_up.depth=10", "bottom_up.width=8", "out_channels=32")]
SMALL_RCNN = ["model.roi_heads.box_head.fc_dims=[16,16]", "model.roi_heads.auxiliary.hidden_size=16"]
MODELS = {
    "finetune/tood_R18": [],
    "finetune/augfpn_retinanet_R18": ["model.auxiliary.hidden_size=16"],
    "finetune/rank_detr_R18": [],
    "finetune/consistent_teacher_R18": [],
    "augfpn_mask_rcnn_R50_1x": SMALL_RCNN,
}


def build_small_model(config, classes, *overrides):
    return build_model(config, *SMALL, *MODELS[config], *overrides, f"model.num_classes={len(classes)}").eval()


def build_trained_model(config, *overrides):
    model = build_small_model(config, TRAINED_CLASSES, *overrides)
    for key, tensor in model.state_dict().items():
        if tensor.is_floating_point() and "backbone" not in key:
            tensor += 0.02 * torch.randn_like(tensor)
    return model


def load_for_fine_tuning(source, config, classes, *overrides):
    model = build_small_model(config, classes, *overrides)
    load_weights(model, Checkpoint(source.state_dict(), classes=TRAINED_CLASSES), strict=False, classes=classes)
    return model


@pytest.mark.parametrize("config", MODELS)
def test_load_weights_added_class_keeps_trained_rows(config):
    source, classes = build_trained_model(config), ["new", "traffic_light", "Cat", "dog"]
    before, initial = source.state_dict(), build_small_model(config, classes).state_dict()
    after = load_for_fine_tuning(source, config, classes).state_dict()
    resized_keys = [key for key in after if after[key].shape != before[key].shape]
    assert resized_keys
    for key in resized_keys:
        is_kept = after[key] != initial[key]
        assert_close(after[key][is_kept].sort().values, before[key].flatten().sort().values)


@pytest.mark.parametrize("config", ["finetune/tood_R18", "finetune/augfpn_retinanet_R18", "finetune/rank_detr_R18"])
def test_load_weights_permuted_classes_permutes_scores(config):
    source = build_trained_model(config)
    model = load_for_fine_tuning(source, config, [TRAINED_CLASSES[2], TRAINED_CLASSES[0], TRAINED_CLASSES[1]])
    images = source.collate_images(make_random_batch([[]]))
    with torch.no_grad():
        before, after = (
            x[0] if isinstance(x, tuple) else x.logits for x in (m.outputs(images) for m in (source, model))
        )
    assert_close(after, before[..., [2, 0, 1]], atol=1e-5)


def test_load_weights_roi_heads_remaps_rows_and_keeps_background_last():
    source = build_trained_model(config := "augfpn_mask_rcnn_R50_1x")
    before, after = source.state_dict(), load_for_fine_tuning(source, config, ["dog", "cat"]).state_dict()
    rows = {
        ("box_predictor.cls_score", "auxiliary.class_output"): [1, 0, 3],
        ("box_predictor.bbox_pred", "auxiliary.box_output"): [4, 5, 6, 7, 0, 1, 2, 3],
        ("mask_head.predictor", "auxiliary.mask_head.predictor"): [1, 0],
    }
    for layers, order in rows.items():
        for key in (f"roi_heads.{layer}.{kind}" for layer in layers for kind in ("weight", "bias")):
            assert_close(after[key], before[key][order])


def test_load_weights_class_agnostic_proposer_keeps_first_row():
    agnostic = "finetune/rank_detr_R18", "model.proposer.class_agnostic=True"
    source = build_trained_model(*agnostic)
    model = load_for_fine_tuning(source, agnostic[0], ["dog", "new"], agnostic[1])
    assert_close(model.proposer.head.class_output.weight[0], source.proposer.head.class_output.weight[0])


def test_load_weights_same_count_of_new_classes_keeps_initialization():
    config, classes = "finetune/tood_R18", ["a", "b", "c"]
    model = load_for_fine_tuning(build_trained_model(config), config, classes)
    assert_close(model.head.class_output.weight, build_small_model(config, classes).head.class_output.weight)


def test_class_matching_different_word_separators_match():
    names = ["traffic_light", "E-Bike", "a", "b-"]
    assert match_class_names(names, ["e bike", "A", "traffic light", "b_"]) == [2, 0, None, None]


@pytest.mark.parametrize(
    "override",
    [
        "model.backbone.bottom_up.depth=18",
        "model.backbone.bottom_up={_target_: align_det.modeling.TimmBackbone, name: mobilenetv3_small_050}",
    ],
)
def test_load_weights_different_backbone_raises_user_error(override):
    checkpoint = Checkpoint(build_trained_model("finetune/tood_R18").state_dict())
    model = build_small_model("finetune/tood_R18", TRAINED_CLASSES, override)
    assert "does not match the config's backbone" in get_error_message(load_weights, model, checkpoint, strict=False)


@pytest.mark.slow
def test_load_weights_added_deformable_offsets_loads_backbone():
    source = build_model("tood_R101_2x", "model.backbone.bottom_up.depth=50")
    model = build_model("tood_R101_dcn_2x", "model.backbone.bottom_up.depth=50")
    load_weights(model, Checkpoint(source.state_dict()), strict=False)
    assert_close(model.backbone.bottom_up.res5[0].conv2.weight, source.backbone.bottom_up.res5[0].conv2.weight)
