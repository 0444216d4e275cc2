"""The keys of the ONNX metadata are a file format: files that exist must keep loading."""

import json

import pytest

from align_det import UserError
from align_det.inference.onnx_model import OnnxMetadata
from align_det.inference.tiling import TrainedSizes
from align_det.modeling.meta_arch.base import Limits
from align_det.modeling.meta_arch.static_outputs import NMSConfig

METADATA = OnnxMetadata(
    classes=["cat", "dog"],
    class_thresholds=[0.4, 0.25],
    resizing={"height": 384, "width": 512, "antialias": True, "padding": [124, 116, 104]},
    nms=NMSConfig(0.6, False),
    precision="int8",
    white_level=4095.0,
    category_ids=[3, 7],
    has_class_names=True,
    limits=Limits(100, 0.05, 1000),
    chosen_limits=["max_detections"],
    sizes=TrainedSizes(512.0, 0.5, 0.25, 12.0, 300.0, False),
)
# The metadata that format 1 stores for METADATA. Never edit it to follow a rename.
FORMAT_1 = {
    "classes": '["cat", "dog"]',
    "class_thresholds": "[0.4, 0.25]",
    "resizing": '{"height": 384, "width": 512, "antialias": true, "padding": [124, 116, 104]}',
    "nms": '{"iou": 0.6, "clip": false}',
    "precision": '"int8"',
    "score_threshold": "0.25",
    "white_level": "4095",
    "align_det": (
        '{"white_level": 4095.0, "category_ids": [3, 7], "has_class_names": true, '
        '"limits": {"max_detections": 100, "min_score": 0.05, "max_candidates": 1000}, '
        '"chosen_limits": ["max_detections"], "sizes": {"image_size": 512.0, "scale": 0.5, "least_scale": 0.25, '
        '"small_object": 12.0, "large_object": 300.0, "was_cropped": false}, "format": 1}'
    ),
}


def parse_values(properties):
    return {key: json.loads(value) for key, value in properties.items()}


def test_from_properties_format_1_returns_metadata():
    assert OnnxMetadata.from_properties(FORMAT_1, "model.onnx") == METADATA


def test_to_properties_all_fields_set_match_format_1():
    assert parse_values(METADATA.to_properties()) == parse_values(FORMAT_1)


def test_from_properties_missing_key_raises_user_error():
    with pytest.raises(UserError, match=r"model\.onnx: its metadata cannot be read .*clip"):
        OnnxMetadata.from_properties(FORMAT_1 | {"nms": '{"iou": 0.6}'}, "model.onnx")
