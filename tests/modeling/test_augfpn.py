import pytest
import torch
from detectron2 import modeling
from detectron2.config import get_cfg
from detectron2.structures import PolygonMasks
from detectron2.utils.events import EventStorage

from align_det.checkpoint import Checkpoint, load_weights
from align_det.config import add_augfpn, build_from_config, get_config
from align_det.engine.precision import Precision
from align_det.modeling import ProposalSampler
from tests.helpers import CPU, assert_close, get_error_message, make_instances, make_random_batch, make_random_boxes

BOX = [10, 12, 50, 44]
DETECTORS = ["retinanet", "fcos", "faster_rcnn", "mask_rcnn"]


def build_small_model(name, edit_config=lambda model: None):
    cfg = get_config(name)
    edit_config(cfg.model)
    cfg.model.backbone.bottom_up.update(depth=10, width=8, norm="BN", freeze_at=0)
    cfg.model.backbone.out_channels, cfg.model.num_classes = 64, 3
    if "roi_heads" in cfg.model:
        cfg.model.roi_heads.batch_size_per_image = 16
        cfg.model.proposal_generator.post_nms_topk = [20, 20]
    torch.manual_seed(0)
    return build_from_config(cfg.model).to(memory_format=torch.channels_last)


def make_batch_with_masks(boxes_per_image):
    batch = make_random_batch(boxes_per_image)
    for sample, boxes in zip(batch, boxes_per_image, strict=True):
        sample["instances"].gt_masks = PolygonMasks([[[x1, y1, x2, y1, x2, y2]] for x1, y1, x2, y2 in boxes])
    return batch


def run_forward_backward(model, batch, precision="fp32"):
    precision = Precision(CPU, precision)
    with EventStorage(), precision.kernel_context():
        with precision.autocast():
            losses = model.train()(batch)
        sum(losses.values()).backward()
    assert all(loss.dtype == torch.float32 and 0 <= loss < torch.inf for loss in losses.values())
    # DistributedDataParallel hangs on a parameter without a gradient.
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters() if parameter.requires_grad)
    return losses


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("boxes", [[[BOX], []], [[], []]], ids=["objects", "none"])
@pytest.mark.parametrize("detector", DETECTORS)
def test_augfpn_every_detector_trains_and_predicts(detector, boxes, precision):
    model, batch = build_small_model(f"augfpn_{detector}_R50_1x"), make_batch_with_masks(boxes)
    losses = run_forward_backward(model, batch, precision)
    assert sum(name.startswith("loss_cls_level") for name in losses) == (4 if "rcnn" in detector else 3)
    assert ("loss_mask_level3" in losses) == (detector == "mask_rcnn")
    with torch.no_grad(), Precision(CPU, precision).kernel_context(), Precision(CPU, precision).autocast():
        detections = model.eval()(batch)[0]["instances"]
    assert detections.scores.dtype == detections.pred_boxes.tensor.dtype == torch.float32
    assert detections.has("pred_masks") == (detector == "mask_rcnn")


@pytest.mark.parametrize("boxes", [[[BOX], []], [[], []]], ids=["objects", "none"])
def test_augfpn_no_proposals_supervises_ground_truth_only(boxes):
    model = build_small_model(
        "augfpn_retinanet_R50_1x", lambda model: model.proposal_sampler.update(score_threshold=0.9)
    )
    losses = run_forward_backward(model, make_random_batch(boxes))
    assert (losses["loss_cls_level0"] > 0) == bool(boxes[0])


@pytest.mark.parametrize("name", ["ota_fcos_R50_1x", "tood_R50_1x"])
def test_add_augfpn_other_detector_trains_augfpn_modules(name):
    model = build_small_model(name, add_augfpn)
    if name == "tood_R50_1x":
        model.assigner.switch.update_phase(1, max_iter=1)
    assert "loss_reg_level2" in run_forward_backward(model, make_random_batch([[BOX]]))
    assert model.backbone.context.reductions[0].weight.grad.any()


@pytest.mark.parametrize(
    "disabled", ["backbone.residual_augmentation", "roi_heads.soft_selection", "roi_heads.auxiliary"]
)
def test_augfpn_disabled_module_has_no_weights(disabled):
    module, setting = disabled.split(".")
    model = build_small_model("augfpn_mask_rcnn_R50_1x", lambda model: model[module].update({setting: None}))
    run_forward_backward(model, make_batch_with_masks([[BOX]]))
    has_weights = [any(word in key for key in model.state_dict()) for word in (".context.", "_pooler.", ".auxiliary.")]
    assert has_weights == [setting != name for name in ("residual_augmentation", "soft_selection", "auxiliary")]


def test_augfpn_inference_does_not_use_auxiliary_head():
    def disable_threshold(model):
        model.postprocessor.score_threshold = 0

    full = build_small_model("augfpn_retinanet_R50_1x", disable_threshold).eval()
    without_auxiliary = build_small_model(
        "augfpn_retinanet_R50_1x", lambda model: (disable_threshold(model), model.update(auxiliary=None))
    ).eval()
    load_weights(without_auxiliary, Checkpoint(full.state_dict()), strict=True)
    load_weights(full, Checkpoint(without_auxiliary.state_dict()), strict=True)
    full.auxiliary.forward = None
    batch = make_random_batch([[]])
    assert_close(full.predict(batch)[0].pred_boxes.tensor, without_auxiliary.predict(batch)[0].pred_boxes.tensor)


@pytest.mark.parametrize(
    ("detector", "count"), [("faster_rcnn", 5_121_795), ("retinanet", 9_774_851), ("fcos", 5_646_083)]
)
def test_augfpn_parameter_counts_match_official(detector, count):
    with torch.device("meta"):
        sizes = {
            name: p.numel()
            for name, p in build_from_config(get_config(f"augfpn_{detector}_R50_1x").model).named_parameters()
        }
    assert sum(n for name, n in sizes.items() if name.startswith("backbone.") and ".bottom_up." not in name) == count
    # Minus the official head's unused deltas for the background.
    assert sum(n for name, n in sizes.items() if "auxiliary." in name) == 14_310_805 - 4 * 1025
    assert sum(n for name, n in sizes.items() if "box_pooler." in name) == (271_620 if detector == "faster_rcnn" else 0)


def test_sample_rois_caps_positives_and_fills_with_background():
    torch.manual_seed(0)
    labels = make_instances(make_random_boxes(30, (500, 500)), [1] * 30, (500, 500))
    proposals = make_instances(make_random_boxes(300, (500, 500)), [0] * 300, (500, 500)).gt_boxes
    rois = ProposalSampler(rois_per_image=64).sample_rois(proposals, labels, num_classes=3)
    assert rois.gt_classes.tolist() == [1] * 16 + [3] * 48


def build_yacs_model(architecture, backbone, roi_heads="StandardROIHeads"):
    cfg = get_cfg()
    levels = ["res2", "res3", "res4", "res5"][architecture == "RetinaNet" :]
    cfg.merge_from_list(
        ["MODEL.META_ARCHITECTURE", architecture, "MODEL.DEVICE", "cpu", "MODEL.BACKBONE.NAME", backbone]
    )
    cfg.MODEL.RESNETS.OUT_FEATURES = cfg.MODEL.FPN.IN_FEATURES = levels
    cfg.MODEL.RESNETS.NORM, cfg.MODEL.FPN.OUT_CHANNELS, cfg.MODEL.BACKBONE.FREEZE_AT = "BN", 16, 0
    cfg.MODEL.RPN.IN_FEATURES, cfg.MODEL.ROI_HEADS.IN_FEATURES = (
        ["p2", "p3", "p4", "p5", "p6"],
        ["p2", "p3", "p4", "p5"],
    )
    cfg.MODEL.ROI_HEADS.NAME, cfg.MODEL.ROI_BOX_HEAD.NAME, cfg.MODEL.ROI_BOX_HEAD.NUM_FC = (
        roi_heads,
        "FastRCNNConvFCHead",
        1,
    )
    return modeling.build_model(cfg)


@pytest.mark.parametrize(
    ("architecture", "backbone", "roi_heads"),
    [
        ("RetinaNet", "build_retinanet_resnet_augfpn_backbone", ""),
        ("GeneralizedRCNN", "build_resnet_augfpn_backbone", "StandardROIHeads"),
        ("GeneralizedRCNN", "build_resnet_augfpn_backbone", "AugFPNROIHeads"),
    ],
)
def test_augfpn_in_detectron2_meta_architectures_trains(architecture, backbone, roi_heads):
    model = build_yacs_model(architecture, backbone, roi_heads)
    losses = run_forward_backward(model, make_random_batch([[BOX], []]))
    assert model.backbone.context.reductions[0].weight.grad.any()
    assert ("loss_cls_level0" in losses) == (roi_heads == "AugFPNROIHeads")


def test_consistent_supervision_without_laterals_raises_user_error():
    model = build_yacs_model("GeneralizedRCNN", "build_resnet_fpn_backbone", "AugFPNROIHeads")
    assert "Use FeaturePyramid" in get_error_message(run_forward_backward, model, make_random_batch([[BOX], []]))
