"""The full R50 model against MMDetection's, from a checkpoint in its layout."""

import pytest
import torch

from align_det.checkpoint.key_mapping import find_key_mapping
from align_det.modeling.layers import flatten_levels
from align_det.structures import Targets
from tests.helpers import (
    assert_close,
    assert_same_detections,
    build_golden_samples,
    build_loaded_model,
    build_official_checkpoint,
    load_golden,
)

VALUES = load_golden("tood/model")
BATCH = build_golden_samples(VALUES, "RGB")
AUTHORS_NAMES = {
    "layer_attention.0": "la_conv1",
    "layer_attention.2": "la_conv2",
    "_module.0": "_conv1",
    "_module.2": "_conv2",
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return build_loaded_model("tood_R50_1x", build_official_checkpoint("tood"), tmp_path_factory.mktemp("tood"))


def test_tood_parameter_counts_match_official(model):
    assert sum(parameter.numel() for parameter in model.parameters()) == 32_200_494
    assert sum(parameter.numel() for parameter in model.head.parameters()) == 4_823_790


@torch.no_grad()
def test_tood_model_outputs_match_golden(model):
    pyramid = model.get_pyramid_levels(model.extract_features(model.collate_images(BATCH)))
    assert_close(torch.tensor([[level.mean(), level.std()] for level in pyramid]), VALUES["fpn_mean_std"], atol=1e-3)
    head, predictions = model.head, model.head(pyramid, model.head.anchors.get_grid(pyramid))
    assert_close(predictions.logits[..., :4].sigmoid(), VALUES["scores_first4"], atol=1e-4)
    assert_close(predictions.boxes, VALUES["boxes"], atol=0.02)

    values = flatten_levels([head.predict_level(level).box_values for level in pyramid], 4)
    unaligned = head.box_coder.decode(values, head.location_scales(predictions.grid), predictions.grid)
    assert_close(unaligned, VALUES["boxes_before_alignment"], atol=0.02)
    assert torch.equal((unaligned == predictions.boxes).all(-1), VALUES["fallback"])


@torch.no_grad()
def test_tood_anchor_based_boxes_match_golden(tmp_path):
    model = build_loaded_model("tood_R50_anchor_based_1x", build_official_checkpoint("tood"), tmp_path)
    assert_close(model.outputs(model.collate_images(BATCH)).boxes, VALUES["boxes_anchor_based"], atol=0.02)


def test_tood_model_detections_match_golden(model):
    for i, detections in enumerate(model.eval().predict(BATCH)):
        assert_same_detections(detections, *(VALUES[f"det_{name}_{i}"] for name in ("boxes", "scores", "classes")))


def test_tood_authors_checkpoint_keys_load_same_weights(model, tmp_path):
    weights = build_official_checkpoint("tood")["state_dict"]
    for mmdetection_name, authors_name in AUTHORS_NAMES.items():
        weights = {key.replace(mmdetection_name, authors_name): tensor for key, tensor in weights.items()}
    assert find_key_mapping(weights).name == "the TOOD authors' code"
    assert_close(build_loaded_model("tood_R50_1x", {"state_dict": weights}, tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize(("phase", "iteration"), [("atss", 29_319), ("tal", 29_320)])
def test_tood_model_losses_and_gradients_match_golden(model, phase, iteration):
    model.train().zero_grad()
    model.assigner.switch.update_phase(iteration, max_iter=87_960)
    targets = Targets.from_instances([sample["instances"] for sample in BATCH])
    assert_close(
        model.assigner(model.outputs(model.collate_images(BATCH)), targets).matched, VALUES[f"{phase}_matched"]
    )

    losses = model(BATCH)
    assert_close(list(losses.values()), [VALUES[f"{phase}_loss_cls"], VALUES[f"{phase}_loss_bbox"]], rtol=2e-4)
    sum(losses.values()).backward()
    norms = dict(zip(VALUES["grad_names"], VALUES[f"{phase}_grad_norms"], strict=True))
    expected = find_key_mapping(norms).convert_weights(norms)
    assert len(expected) == 16
    assert_close({name: model.get_parameter(name).grad.norm() for name in expected}, expected, rtol=5e-3)
