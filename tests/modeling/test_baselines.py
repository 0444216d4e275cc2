"""Compare whole models with their reference implementations, on the same weights and inputs."""

import pickle

import pytest
import torch
from detectron2 import modeling
from detectron2.config import get_cfg
from detectron2.utils.events import EventStorage

from align_det.checkpoint import load_weights, read_checkpoint
from align_det.checkpoint.key_mapping import find_key_mapping
from tests.golden.mmdetection.cases import build_weights, load_samples
from tests.helpers import (
    assert_close,
    assert_same_detections,
    build_loaded_model,
    build_model,
    build_official_checkpoint,
    load_golden,
    make_instances,
)


def make_samples_for(model):
    return [
        {
            "image": image.flip(0) if model.input_format == "BGR" else image,
            "instances": make_instances(*labels, image.shape[1:]),
        }
        for image, *labels in load_samples()
    ]


def get_gradient_norms(model):
    return {name: parameter.grad.norm() for name, parameter in model.named_parameters() if parameter.requires_grad}


@pytest.mark.parametrize(
    ("case", "config"), [("atss", "atss_R50_1x"), ("fcos", "fcos_R50_1x"), ("tood_dcn", "tood_R101_dcn_2x")]
)
def test_detector_with_same_weights_matches_mmdetection(case, config, tmp_path):
    values, state = load_golden(f"mmdetection/{case}"), build_weights(case)
    model = build_loaded_model(config, {"state_dict": state}, tmp_path, "model.backbone.bottom_up.depth=50")
    batch = make_samples_for(model)
    for i, sample in enumerate(batch[:2]):
        actual = model.eval().predict([sample])[0]
        if case != "tood_dcn":  # MMDetection clips the boxes of the other models
            actual.pred_boxes.clip(actual.image_size)
        assert_same_detections(actual, *(values[f"det_{name}_{i}"] for name in ("boxes", "scores", "classes")))

    if case == "tood_dcn":
        model.assigner.switch.update_phase(1, max_iter=1)
    losses = model.train()(batch)
    expected = {name.replace("bbox", "box_reg"): loss for name, loss in values.items() if name.startswith("loss_")}
    assert_close(losses, expected, rtol=2e-4)
    sum(losses.values()).backward()
    # This covers every trainable parameter, so it also checks which ones are frozen.
    expected = find_key_mapping(state).convert_weights(
        dict(zip(values["grad_names"], values["grad_norms"], strict=True))
    )
    assert_close(get_gradient_norms(model), expected, rtol=5e-3, atol=1e-7)


def test_retinanet_with_same_weights_matches_detectron2(tmp_path, cpu_and_accelerator):
    cfg = get_cfg()
    cfg.MODEL.META_ARCHITECTURE, cfg.MODEL.DEVICE = "RetinaNet", "cpu"
    cfg.MODEL.BACKBONE.NAME = "build_retinanet_resnet_fpn_backbone"
    cfg.MODEL.RESNETS.OUT_FEATURES = cfg.MODEL.FPN.IN_FEATURES = ["res3", "res4", "res5"]
    cfg.MODEL.ANCHOR_GENERATOR.SIZES = [[x, x * 2 ** (1 / 3), x * 2 ** (2 / 3)] for x in (32, 64, 128, 256, 512)]
    cfg.MODEL.RETINANET.SMOOTH_L1_LOSS_BETA = 0.0
    torch.manual_seed(0)
    reference = modeling.build_model(cfg)
    reference.load_state_dict(
        {k: v for k, v in build_official_checkpoint("ota")["model"].items() if "bottom_up" in k}, strict=False
    )
    for layer in (*reference.head.cls_subnet[::2], reference.head.cls_score):
        layer.weight.data *= 3  # so that there are detections
    state = {key: tensor.numpy() for key, tensor in reference.state_dict().items()}
    (tmp_path / "model_final.pkl").write_bytes(pickle.dumps({"model": state, "__author__": "Detectron2 Model Zoo"}))
    model = build_model("retinanet_R50_1x")
    load_weights(model, read_checkpoint(tmp_path / "model_final.pkl"), strict=True)

    batch = make_samples_for(model)
    with torch.no_grad():
        for actual, expected in zip(model.eval()(batch), reference.eval()(batch), strict=True):
            expected = expected["instances"]
            assert len(expected) > 50
            assert_same_detections(
                actual["instances"], expected.pred_boxes.tensor, expected.scores, expected.pred_classes
            )
    for samples in (batch[1:2], batch):  # twice, to test the normalizer's moving average
        with EventStorage():
            losses = [detector.train()(samples) for detector in (model, reference)]
        assert_close(*losses, rtol=1e-4)
    sum(loss for terms in losses for loss in terms.values()).backward()
    assert_close(
        get_gradient_norms(model), find_key_mapping(state).convert_weights(get_gradient_norms(reference)), rtol=5e-3
    )
