"""The full R50 model against the official code, from a checkpoint in the official layout."""

import pytest
import torch

from align_det.checkpoint.key_mapping import find_key_mapping
from align_det.ops.boxes import compute_side_distances
from align_det.structures import Targets
from tests.helpers import (
    assert_close,
    assert_same_detections,
    build_golden_samples,
    build_loaded_model,
    build_official_checkpoint,
    load_golden,
)

VALUES = load_golden("ota/model")
BATCH = build_golden_samples(VALUES, "BGR")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return build_loaded_model("ota_fcos_R50_1x", build_official_checkpoint("ota"), tmp_path_factory.mktemp("ota"))


@torch.no_grad()
def test_ota_model_outputs_and_assignment_match_golden(model):
    pyramid = model.get_pyramid_levels(model.extract_features(model.collate_images(BATCH)))
    assert_close(torch.tensor([[level.mean(), level.std()] for level in pyramid]), VALUES["fpn_mean_std"], atol=1e-3)
    predictions = model.outputs(model.collate_images(BATCH))
    assert_close(predictions.logits[..., :4], VALUES["logits_first4"], atol=1e-3)
    assert_close(predictions.quality_logits, VALUES["iou_logits"], atol=1e-3)
    assert_close(compute_side_distances(predictions.grid.points, predictions.boxes), VALUES["ltrb"], atol=0.02)
    targets = Targets.from_instances([sample["instances"] for sample in BATCH])
    assert torch.equal(model.assigner(predictions, targets).matched, VALUES["matched"])


def test_ota_model_detections_match_golden(model):
    for i, result in enumerate(model.eval()(BATCH)):
        expected = (VALUES[f"det_{name}_{i}"] for name in ("boxes", "scores", "classes"))
        assert_same_detections(result["instances"], *expected)


def test_ota_model_losses_and_gradients_match_golden(model):
    losses = model.train()(BATCH)
    for name in ("loss_cls", "loss_box_reg", "loss_iou"):
        assert_close(losses[name], VALUES[name], rtol=1e-4)
    sum(losses.values()).backward()
    expected = find_key_mapping(["head.ious_pred.weight"]).convert_weights(
        dict(zip(VALUES["grad_names"], VALUES["grad_norms"], strict=True))
    )
    assert len(expected) == 13
    assert_close({name: model.get_parameter(name).grad.norm() for name in expected}, expected, rtol=5e-3)
    assert not any(p.requires_grad for name, p in model.named_parameters() if ".stem." in name or ".res2." in name)
