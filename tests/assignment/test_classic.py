"""The FCOS and ATSS assigners against per-box reference loops, and max-IoU against Detectron2 and MMDetection."""

from dataclasses import replace

import pytest
import torch
from detectron2.modeling.matcher import Matcher
from torchvision.ops import box_area, box_iou

from align_det.assignment import ATSSAssigner, FCOSAssigner, MaxIoUAssigner
from align_det.losses import DenseCriterion, Normalizer
from align_det.modeling import Anchors, DeltaCoder
from align_det.structures import BACKGROUND, IGNORED, DensePredictions, Targets
from tests.helpers import assert_close, load_golden, make_grid, make_instances, make_random_problem

NINE_ANCHORS = Anchors(sizes=[4 * 2 ** (third / 3) for third in range(3)], aspect_ratios=[0.5, 1, 2])
SIZES = [(160, 224), (32, 640), (608, 96), (512, 704)]


def select_best_box(priorities):
    priority, box = torch.stack(priorities).max(0)
    return box.where(priority > -torch.inf, BACKGROUND)


def compute_ltrb(grid, box):
    return torch.cat([grid.points - box[:2], box[2:] - grid.points], dim=1)


@pytest.mark.parametrize("size", SIZES)
def test_fcos_assigner_matches_reference_loop(size):
    predictions, targets = make_random_problem(0, [30], size, sides=(4, 700), anchors=Anchors(offset=0.5))
    grid, priorities = predictions.grid, []
    low, high = torch.tensor([[-1, 64], [64, 128], [128, 256], [256, 512], [512, 1e8]])[grid.levels].T
    for box in targets.boxes[0]:
        sides = compute_ltrb(grid, box)
        is_near_center = (grid.points - (box[:2] + box[2:]) / 2).abs().amax(1) < 1.5 * grid.strides
        is_selected = is_near_center & (sides.amin(1) > 0) & (low <= sides.amax(1)) & (sides.amax(1) <= high)
        priorities.append(torch.where(is_selected, -box_area(box[None]), -torch.inf))
    assert torch.equal(FCOSAssigner()(predictions, targets).matched[0], select_best_box(priorities))


@pytest.mark.parametrize("anchors", [Anchors(), NINE_ANCHORS])
@pytest.mark.parametrize("size", SIZES)
def test_atss_assigner_matches_reference_loop(size, anchors):
    predictions, targets = make_random_problem(0, [30], size, sides=(4, 700), anchors=anchors)
    grid, priorities = predictions.grid, []
    for box in targets.boxes[0]:
        distance = (grid.points - (box[:2] + box[2:]) / 2).norm(dim=1)
        levels = zip(grid.level_starts, distance.split(grid.level_sizes), strict=True)
        nearest = torch.cat([start + level.argsort(stable=True)[: 9 * anchors.per_cell] for start, level in levels])
        iou = box_iou(box[None], grid.anchors)[0]
        is_selected = torch.isin(torch.arange(len(grid)), nearest) & (iou >= iou[nearest].mean() + iou[nearest].std())
        priorities.append(iou.where(is_selected & (compute_ltrb(grid, box).amin(1) > 0.01), -torch.inf))
    assert torch.equal(ATSSAssigner()(predictions, targets).matched[0], select_best_box(priorities))


@pytest.mark.parametrize("size", SIZES)
def test_max_iou_assigner_matches_detectron2_matcher(size):
    predictions, targets = make_random_problem(0, [20, 0, 3], size, sides=(4, 700), anchors=NINE_ANCHORS)
    matcher = Matcher([0.4, 0.5], [0, -1, 1], allow_low_quality_matches=True)
    for boxes, valid_mask, matched in zip(
        targets.boxes, targets.valid_mask, MaxIoUAssigner()(predictions, targets).matched, strict=True
    ):
        box, label = matcher(box_iou(boxes[valid_mask], predictions.grid.anchors))
        assert torch.equal(matched, torch.where(label == 1, box, torch.where(label == 0, BACKGROUND, IGNORED)))


def test_max_iou_assigner_mmdetection_options_match_golden():
    values = load_golden("consistent_teacher/baseline_loss")
    grid = make_grid(values["size"], replace(NINE_ANCHORS, ratio_major=True))
    assert_close(grid.anchors, values["anchors"], atol=1e-4)
    predictions = DensePredictions(grid, values["logits"], DeltaCoder().decode(values["deltas"], 1.0, grid))
    labels = [
        make_instances(values["gt_boxes"], values["gt_classes"], values["size"]),
        make_instances([], [], values["size"]),
    ]
    targets = Targets.from_instances(labels)

    assignment = MaxIoUAssigner(best_anchors_follow_box=True, ignore_batch_padding=True)(predictions, targets)
    assert_close(assignment.matched[0], values["matched_gt"])
    losses = DenseCriterion(normalizer=Normalizer(at_least_one_per_image=True))(predictions, targets, assignment)
    assert_close(list(losses.values()), [values["loss_cls"], values["loss_bbox"]], rtol=1e-5)
