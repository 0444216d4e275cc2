"""Checkpoints, detectors and assertions for the export tests."""

import torch

from align_det import Detector
from align_det.checkpoint import Checkpoint
from align_det.config import build_from_config, get_config, to_primitive_config
from align_det.engine.precision import Precision
from align_det.inference.onnx_model import create_ort_session, load_exported
from tests.helpers import assert_same_detections
from tests.inference import models

VITS = {"dinov2": "vit_small_patch14_dinov2", "dinov3": "vit_small_patch16_dinov3"}


def write_checkpoint(name, file):
    """Write a checkpoint of a model in tests.inference.models, or of TOOD on a small ViT with a class shortcut."""
    if name not in VITS:
        return models.write_checkpoint(name, file)
    cfg = get_config("finetune/tood_R18")
    small = {"embed_dim": 48, "depth": 2, "num_heads": 2}
    cfg.model.backbone.bottom_up = {
        "_target_": "align_det.modeling.ViTBackbone",
        **{"name": VITS[name], "channels": 32, "layers": 2, "options": small},
    }
    cfg.model.num_classes, cfg.model.backbone.out_channels, cfg.model.head.num_convs = 3, 32, 1
    cfg.dataloader.image_size = 96
    torch.manual_seed(0)
    model = build_from_config(cfg.model)
    model.class_shortcut.reading.weight.data.normal_(std=0.5)
    for weights in (*model.backbone.bottom_up.get_embedding_parameters(), model.head.offset_map_output.bias):
        weights.data.normal_()
    Checkpoint(model.state_dict(), to_primitive_config(cfg)).save(file)
    return file


def load_pytorch_detector(checkpoint, **options):
    return Detector.load(checkpoint, precision="fp32", device="cpu", **options)


def load_onnx_detector(file, runtime=create_ort_session, **options):
    return Detector(load_exported(file, runtime), Precision(torch.device("cpu"), "fp32"), **options)


def assert_same_instances(expected, actual, **tolerances):
    assert len(expected)
    assert_same_detections(expected, actual.pred_boxes.tensor, actual.scores, actual.pred_classes, **tolerances)
