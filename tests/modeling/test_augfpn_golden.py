"""AugFPN's three components against the official modules, built with few channels."""

import json
from types import SimpleNamespace

import pytest
import torch
from detectron2.layers import ShapeSpec
from detectron2.modeling.poolers import convert_boxes_to_pooler_format
from detectron2.structures import Boxes

from align_det.checkpoint.key_mapping import KeyMapping
from align_det.modeling import Anchors, ConsistentSupervision, DeltaCoder, FeaturePyramid, ProposalSampler
from align_det.modeling.necks.fpn import get_laterals
from align_det.modeling.roi.pooling import SoftRoISelection, pool_all_levels
from align_det.ops.boxes import compute_anchor_deltas, get_box_centers
from align_det.structures import DensePredictions, SampledRoIs
from tests.golden.synthetic_checkpoint import build_synthetic_state
from tests.helpers import GOLDEN, assert_close, load_golden, make_grid, make_instances

TENSORS = build_synthetic_state(json.loads((GOLDEN / "augfpn/weights.json").read_text()))
LEVELS, STRIDES = [TENSORS[f"input.level{level}"] for level in range(2, 6)], [4, 8, 16, 32]
NECKS = {
    "rcnn": {"in_features": ["c2", "c3", "c4", "c5"], "p6_by_subsampling": True},
    "retinanet": {"in_features": ["c3", "c4", "c5"], "p6_from_backbone": True, "relu_before_p7": False},
    "fcos": {"in_features": ["c3", "c4", "c5"]},
}
BOX_HEAD = (("shared_fcs.0", "fc1"), ("shared_fcs.1", "fc2"), ("fc_cls", "class_output"), ("fc_reg", "box_output"))
MASK_HEAD = (
    *((f"convs.{index}.conv", f"mask_fcn{index + 1}") for index in range(4)),
    ("upsample", "deconv"),
    ("conv_logits", "predictor"),
    ("^", "mask_head."),
)


def rename_keys(tensors, renames):
    return KeyMapping("", "", "", tuple(renames)).convert_weights(tensors)


def get_official_tensors(prefix, *renames):
    return rename_keys({key.removeprefix(prefix): t for key, t in TENSORS.items() if key.startswith(prefix)}, renames)


class StubBackbone(torch.nn.Identity):
    def output_shape(self):
        return {f"c{n}": ShapeSpec(channels=TENSORS[f"input.small.c{n}"].shape[1], stride=2**n) for n in range(2, 6)}


@pytest.mark.parametrize("size", ["large", "small"])
@pytest.mark.parametrize("variant", NECKS)
def test_residual_feature_augmentation_matches_golden(variant, size):
    neck = FeaturePyramid(bottom_up=StubBackbone(), out_channels=8, residual_augmentation=True, **NECKS[variant])
    weights = get_official_tensors(
        f"{variant}.neck.",
        *((f"^lateral_convs.{i}.conv", f"fpn_lateral{level}") for i, level in enumerate(neck.levels)),
        *((f"fpn_convs.{i}.conv", f"fpn_output{level}") for i, level in enumerate(neck.levels)),
        *((f"fpn_convs.{i}.conv", f"top_block.p{i + 3}") for i in (3, 4)),
        ("high_lateral_conv_attention", "context.fusion.gates"),
        ("high_lateral_conv", "context.reductions"),
    )
    neck.load_state_dict(weights)
    outputs = neck(get_official_tensors(f"input.{size}."))
    strides = {name: {"2": 7, "3": 5, "4": 3}.get(name[1], 1) for name in outputs}
    sampled = {f"{variant}.{size}.{name}": x[..., :: strides[name], :: strides[name]] for name, x in outputs.items()}
    expected = {key: value for key, value in load_golden("augfpn/neck").items() if key.startswith(f"{variant}.{size}.")}
    assert_close(sampled, expected, atol=1e-4)


@pytest.mark.parametrize(("branch", "size"), [("bbox", 7), ("mask", 14)])
def test_soft_roi_selection_matches_golden(branch, size):
    values = load_golden("augfpn/soft_roi")
    order = values["image"].argsort(stable=True)
    boxes = [Boxes(values["boxes"][values["image"] == image]) for image in range(2)]
    pooled = pool_all_levels(LEVELS, STRIDES, convert_boxes_to_pooler_format(boxes), 7, legacy_alignment=True)
    assert_close(torch.stack(pooled), values["bbox.pooled"][:, order], atol=1e-4)
    selection = SoftRoISelection(size=size, strides=STRIDES, channels=8, legacy_alignment=True)
    selection.load_state_dict(
        get_official_tensors(f"{branch}_roi_extractor.", ("spatial_attention_conv", "fusion.gates"))
    )
    assert_close(selection(LEVELS, boxes), values[f"{branch}.output"][order], atol=1e-4)


def sample_golden_rois():
    values = load_golden("augfpn/aux_loss")
    labels = [make_instances(values[f"gt.{i}.boxes"], values[f"gt.{i}.classes"], (128, 160)) for i in range(2)]
    return [ProposalSampler().sample_rois(Boxes(values[f"proposals.{i}"]), labels[i], num_classes=5) for i in range(2)]


def build_golden_head(masks=False):
    """Build the head from the official weights, whose first class is background, with separate deltas and a mask."""
    weights = get_official_tensors("auxiliary_bbox_head.", *BOX_HEAD) | (
        get_official_tensors("auxiliary_mask_head.", *MASK_HEAD) if masks else {}
    )
    for key, tensor in weights.items():
        dropped = 4 if key.startswith("box_output") else 1 if ".predictor." in key else 0
        weights[key] = tensor.roll(-1, 0) if key.startswith("class_output") else tensor[dropped:]
    head = ConsistentSupervision(num_classes=5, channels=8, hidden_size=32, masks=masks, legacy_alignment=True)
    head.load_state_dict(weights)
    return head


def test_sample_rois_matches_golden():
    values = load_golden("augfpn/aux_loss")
    for image, rois in enumerate(sample_golden_rois()):
        in_image, positive = values["image"] == image, rois.gt_classes < 5
        assert_close(rois.proposal_boxes.tensor, values["boxes"][in_image], atol=1e-4)
        assert_close(rois.gt_classes.where(positive, -1), values["classes"][in_image])
        gt_boxes = rois.gt_boxes.tensor[positive]
        assert_close(gt_boxes, values[f"gt.{image}.boxes"][values["matched_gt"][in_image][positive]])
        deltas = compute_anchor_deltas(rois.proposal_boxes.tensor[positive], gt_boxes) * torch.tensor([10, 10, 5, 5])
        assert_close(deltas, values["target_deltas"][in_image][positive], atol=1e-4)


@pytest.mark.parametrize(("variant", "first_level"), [("retinanet", 3), ("rcnn", 2)])
def test_consistent_supervision_matches_golden(variant, first_level):
    values, head, rois = load_golden("augfpn/aux_loss"), build_golden_head(), sample_golden_rois()
    features = {f"m{level}": LEVELS[level - 2].clone().requires_grad_() for level in range(first_level, 6)}
    logits, deltas = head.predict_boxes(get_laterals(features), SampledRoIs.from_instances(rois))
    assert_close(logits.roll(1, -1), values[f"{variant}.logits"], atol=1e-4)
    assert_close(deltas.flatten(2), values[f"{variant}.deltas"][..., 4:], atol=1e-4)

    losses = head(features, SampledRoIs.from_instances(rois))
    terms = ("loss_cls", "loss_reg")
    expected = {f"{term}_level{i}": loss for term in terms for i, loss in enumerate(values[f"{variant}.{term}"])}
    assert_close(losses, expected, rtol=1e-5)
    sum(losses.values()).backward()
    norms = torch.stack([lateral.grad.norm() for lateral in features.values()])
    assert_close(norms, values[f"{variant}.feature_grad_norms"], rtol=1e-4)
    expected = rename_keys(
        dict(zip(values["param_names"], values[f"{variant}.param_grad_norms"], strict=True)), BOX_HEAD
    )
    assert_close({name: p.grad.norm() for name, p in head.named_parameters()}, expected, rtol=1e-4)


class StubMasks(SimpleNamespace):
    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        return StubMasks(targets=self.targets[index])

    def crop_and_resize(self, boxes, size):
        return self.targets


def test_consistent_supervision_mask_loss_matches_golden():
    values, rois = load_golden("augfpn/aux_loss"), sample_golden_rois()
    targets = torch.zeros(len(values["boxes"]), 28, 28)
    targets[values["classes"] >= 0] = values["mask.targets"].float()
    for image, image_targets in zip(rois, targets.split([len(image) for image in rois]), strict=True):
        image.gt_masks = StubMasks(targets=image_targets)
    losses = build_golden_head(masks=True)(
        {f"m{level}": LEVELS[level - 2] for level in range(2, 6)}, SampledRoIs.from_instances(rois), rois
    )
    assert_close(torch.stack([losses[f"loss_mask_level{i}"] for i in range(4)]), values["mask.loss"], rtol=1e-5)


@pytest.mark.parametrize(
    ("case", "limits"), [("official", {}), ("capped", {"locations_per_level": 60, "max_proposals": 50})]
)
def test_generate_proposals_matches_golden(case, limits):
    values = load_golden("augfpn/proposals")
    size = tuple(values["size"].tolist())
    layout = make_grid([-(-side // 32) * 32 for side in size], Anchors(sizes=[1] * 9))
    grid = SimpleNamespace(
        **vars(layout) | {"anchors": values["anchors"], "points": get_box_centers(values["anchors"])}
    )
    boxes = DeltaCoder(1.0, 1.0).decode(values["deltas"][None], 1.0, grid)
    (proposals,) = ProposalSampler(**limits).generate_proposals(
        DensePredictions(grid, values["logits"][None], boxes), [size]
    )
    assert_close(proposals.pred_boxes.tensor, values[f"{case}.boxes"], atol=1e-3)
    assert_close(proposals.scores, values[f"{case}.scores"], atol=1e-6)
