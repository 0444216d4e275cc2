"""The capabilities, attribute paths and roles that modules declare."""

from inspect import signature

import pytest
from torch import nn

from align_det.assignment import ATSSAssigner
from align_det.checkpoint.key_mapping import (
    BOTTOM_UP_PREFIX,
    DETAIL_PREFIX,
    KEY_MAPPINGS,
    NON_LEARNED_SUFFIXES,
    TIMM_PREFIX,
)
from align_det.config import build_from_config, get_config
from align_det.engine.optimizer import build_parameter_groups
from align_det.losses import DenseCriterion
from align_det.modeling import DenseDetector, PostProcessor
from align_det.modeling.meta_arch.rcnn import as_detection_model
from align_det.modeling.roles import ClassRows, get_key_prefixes, is_valid_path
from tests.helpers import build_model, get_error_message

SMALL = [f"model.backbone.{x}" for x in ("bottom_up.depth=10", "bottom_up.width=8", "out_channels=32")]


class InheritingCriterion(DenseCriterion):
    def __init__(self, **options):
        super().__init__(**options | {"box_weight": 5.0})


class OverridingCriterion(DenseCriterion):
    def forward(self, predictions, targets, assignment):
        return {name: 2 * loss for name, loss in super().forward(predictions, targets, assignment).items()}


class DeclaringCriterion(OverridingCriterion):
    supports_soft_labels = True


def build_teacher(criterion):
    cfg = get_config("finetune/consistent_teacher_R18")
    cfg.model.detector.backbone.bottom_up.update(depth=10, width=8)
    cfg.model.soft_labels, cfg.model.detector.criterion._target_ = True, criterion
    return build_from_config(cfg.model)


@pytest.mark.parametrize(
    ("criterion", "expected"), [(InheritingCriterion, True), (OverridingCriterion, False), (DeclaringCriterion, True)]
)
def test_soft_labels_with_criterion_subclass_follow_its_capability(criterion, expected):
    assert build_teacher(criterion).soft_labels is expected


def test_soft_labels_with_undeclared_override_log_remedy(caplog):
    build_teacher(OverridingCriterion)
    assert "supports_soft_labels = True" in caplog.text


@pytest.mark.parametrize(
    ("base", "method", "capability"),
    [
        (DenseDetector, "losses", "supports_soft_labels"),
        (DenseDetector, "detections", "supports_selection"),
        (DenseCriterion, "_compute_class_loss", "supports_soft_labels"),
        (PostProcessor, "_detect", "supports_selection"),
    ],
)
def test_capability_with_override_from_mixin_is_false(base, method, capability):
    mixin = type("Mixin", (), {method: lambda *arguments: None})
    assert getattr(type("Inheriting", (base,), {}), capability)
    assert not getattr(type("Overriding", (mixin, base), {}), capability)


def test_display_name_of_assigner_subclass_is_not_inherited():
    class WiderATSS(ATSSAssigner): ...

    assert ATSSAssigner.display_name == "ATSS"
    assert WiderATSS.display_name == "WiderATSS"


@pytest.mark.parametrize("path", ["renamed", "head.renamed"])
def test_training_only_with_stale_path_raises_user_error(path):
    model = build_model("finetune/tood_R18", *SMALL)
    model.training_only += (path,)
    assert f"training_only lists {path!r}" in get_error_message(as_detection_model, model)


def test_path_of_unstored_constructor_argument_is_valid():
    assert is_valid_path(nn.Sequential(nn.Linear(1, 1)), "0.device")


@pytest.mark.parametrize("config", ["finetune/tood_R18", "finetune/rank_detr_R18", "augfpn_faster_rcnn_R50_1x"])
def test_optional_paths_in_shipped_config_exist(config):
    cfg = get_config(config)
    for path in cfg.model._target_.optional_paths:
        *parents, name = path.split(".")
        node = cfg.model
        for parent in parents:
            node = node[parent]
        assert name in signature(node._target_).parameters


def test_class_layers_with_stale_path_raise_user_error():
    model = build_model("finetune/tood_R18", *SMALL)
    model.head.class_layers = {"renamed": ClassRows()}
    assert "class_layers lists 'renamed'" in get_error_message(model.get_class_rows)


def test_class_layers_of_head_without_default_layer_are_accepted():
    model = build_model("finetune/tood_R18", *SMALL)
    del model.head.class_output
    assert list(model.get_class_rows()) == ["head.class_output"]


def test_stored_key_prefixes_in_hybrid_model_match_its_modules():
    options = "model.backbone.bottom_up.options={depth: 4, embed_dim: 48, num_heads: 2}"
    model = build_model("finetune/hybrid", options)
    backbone = model.backbone.bottom_up
    prefixes = get_key_prefixes(model, [backbone, backbone.get_pretrained_network(), backbone.detail])
    assert prefixes == (BOTTOM_UP_PREFIX, TIMM_PREFIX, DETAIL_PREFIX)


def test_unlearned_suffixes_in_teacher_name_buffers():
    modules = nn.ModuleList([build_teacher(DenseCriterion), nn.BatchNorm2d(1)])
    assert set(NON_LEARNED_SUFFIXES) <= {name.rpartition(".")[2] for name, _ in modules.named_buffers()}


def test_key_mapping_hints_in_tood_name_attributes():
    model = build_model("finetune/tood_R18", *SMALL)
    assert {is_valid_path(model, path) for mapping in KEY_MAPPINGS for _, path, _ in mapping.hints} == {True}


def test_offsets_lr_factor_in_rank_detr_scales_only_sampling_offsets():
    model = build_model("finetune/rank_detr_R18", *SMALL)
    groups = build_parameter_groups(model=model, base_lr=1.0, offsets_lr_factor=0.1)
    scaled = {parameter for group in groups if group["lr"] == 0.1 for parameter in group["params"]}
    assert scaled
    assert scaled == {parameter for name, parameter in model.named_parameters() if ".sampling_offsets." in name}
