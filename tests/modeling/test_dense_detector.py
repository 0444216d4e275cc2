import pytest
import torch
from detectron2 import modeling
from detectron2.config import get_cfg

from align_det.config import get_config
from align_det.modeling import TaskAlignedHead
from align_det.modeling.papers import add_dense_head_config
from tests.helpers import build_model, get_error_message, make_random_batch

BOX = [10, 12, 50, 44]
HARD_BATCHES = {
    "an empty image": [[BOX], []],
    "an all-empty batch": [[], []],
    "a one-pixel box": [[[21, 21, 22, 22]], [[16, 16, 17, 17], BOX]],
    "duplicates and an image-sized box": [[BOX] * 30, [[0, 0, 96, 64]]],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", HARD_BATCHES)
@pytest.mark.parametrize("config", ["finetune/ota_fcos_R18", "finetune/tood_R18"])
def test_dense_detector_edge_case_batch_has_finite_losses_and_gradients(config, name, dtype, cpu_and_accelerator):
    resnet = [f"model.backbone.bottom_up.{setting}" for setting in ("depth=10", "width=8", "norm=BN", "freeze_at=0")]
    model = build_model(config, *resnet, "model.backbone.out_channels=16")
    if config == "finetune/tood_R18":
        model.assigner.switch.update_phase(1, max_iter=1)
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        losses = model(make_random_batch(HARD_BATCHES[name]))
    assert all(loss.dtype == torch.float32 and 0 <= loss < torch.inf for loss in losses.values())
    sum(losses.values()).backward()
    # DistributedDataParallel hangs if a parameter has no gradient.
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("key", "value"), [("fixed_k", 10), ("radius", 3.5), ("radius", None), ("hand_rule", "max_iou")]
)
def test_assigner_ablation_override_is_applied(key, value):
    model = build_model("demo", f"model.assigner.{key}={value}")
    assert getattr(model.assigner, key) == value
    assert sum(model(make_random_batch([[BOX, [14, 10, 60, 50]]])).values()).isfinite()


def test_score_without_quality_branch_equals_class_probability():
    model = build_model("demo", "model.head.quality_branch=False", "model.postprocessor.score_threshold=0")
    batch = make_random_batch([[BOX]])
    assert list(model(batch)) == ["loss_cls", "loss_box_reg"]
    assert model.eval().predict(batch)[0].scores[0] == model.outputs(model.collate_images(batch)).logits.sigmoid().max()


def test_collate_images_different_sizes_are_zero_padded_after_normalization():
    batch = make_random_batch([[]], size=(40, 70)) + make_random_batch([[]], size=(65, 20))
    model = build_model("demo")
    images = model.collate_images(batch).normalize(model.pixel_mean, model.pixel_std)
    assert images.shape == (2, 3, 96, 96)
    assert images.is_contiguous(memory_format=torch.channels_last)
    assert images[0, :, :40, :70].ne(0).all()
    assert images.count_nonzero() == 3 * (40 * 70 + 65 * 20)


def test_head_strides_mismatch_raises_user_error():
    assert "model.head.anchors.strides" in get_error_message(
        build_model, "demo", "model.head.anchors.strides=[8,16,32]"
    )


def make_yacs_config(architecture):
    cfg = get_cfg()
    cfg.MODEL.META_ARCHITECTURE, cfg.MODEL.DEVICE = architecture, "cpu"
    cfg.MODEL.BACKBONE.NAME = "build_retinanet_resnet_fpn_backbone"
    cfg.MODEL.RESNETS.OUT_FEATURES = cfg.MODEL.FPN.IN_FEATURES = ["res3", "res4", "res5"]
    return cfg


def test_yacs_dense_head_name_builds_registered_head():
    cfg = make_yacs_config("OTAFCOS")
    add_dense_head_config(cfg)
    cfg.merge_from_list(["MODEL.DENSE_HEAD.NAME", "TaskAlignedHead", "MODEL.RETINANET.NUM_CLASSES", 3])
    cfg.MODEL.FPN.OUT_CHANNELS = 32
    model = modeling.build_model(cfg)
    assert type(model.head) is TaskAlignedHead
    assert model.head.class_output.weight.shape[:2] == (3, 32)
    assert sum(model(make_random_batch([[BOX], []])).values()).isfinite()


def test_yacs_dense_head_name_misspelled_suggests_nearest():
    cfg = make_yacs_config("OTAFCOS")
    add_dense_head_config(cfg)
    cfg.MODEL.DENSE_HEAD.NAME = "TaskAlined"
    assert "TaskAlignedHead" in get_error_message(modeling.build_model, cfg)


@pytest.mark.parametrize(
    ("name", "config"),
    [("OTAFCOS", "ota_fcos_R50_1x"), ("TOOD", "tood_R50_1x"), ("AugFPNRetinaNet", "augfpn_retinanet_R50_1x")],
)
def test_registered_meta_arch_matches_published_config(name, config):
    cfg = make_yacs_config(name)
    cfg.MODEL.RETINANET.NMS_THRESH_TEST = get_config(config).model.postprocessor.nms_threshold
    registered, published = modeling.build_model(cfg), build_model(config)
    assert type(registered) is get_config(config).model._target_
    for component in ("head", "assigner", "criterion", "postprocessor"):
        assert repr(vars(getattr(registered, component))) == repr(vars(getattr(published, component)))
    assert repr(registered.auxiliary) == repr(published.auxiliary)
    assert repr(vars(registered.criterion.normalizer)) == repr(vars(published.criterion.normalizer))
