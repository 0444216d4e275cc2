from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment

from align_det.assignment import HungarianMatcher
from align_det.losses import QueryCriterion
from align_det.ops.boxes import cxcywh_to_xyxy, generalized_iou
from align_det.structures import QueryGroup, Targets
from tests.helpers import assert_close, load_golden, make_instances, make_random_boxes

CASES = ["ordinary", "crowded", "tiny", "one_empty", "empty"]
VARIANTS = {
    "one2one": ("one2one", 1),
    "one2one_focal": ("one2one", 1),
    "one2many": ("one2many", 6),
    "encoder": ("enc", 1),
}


def make_matcher(cost):
    matcher = HungarianMatcher()
    matcher.switch.update_phase(67_500 if cost == "high_order" else 67_499, 90_000)
    return matcher


def load_golden_group(case, variant="one2one"):
    values, size = load_golden("rank_detr/criterion", case), load_golden("rank_detr/criterion")["image_size"]
    labels = [make_instances(values[f"gt_boxes_{i}"], values[f"gt_classes_{i}"], size) for i in range(2)]
    targets = Targets.from_instances(labels)
    role, queries_per_gt = VARIANTS[variant]
    logits, boxes = (values[name][None].clone().requires_grad_() for name in ("logits", "boxes_cxcywh"))
    return QueryGroup(role, logits, boxes, replace(targets, classes=targets.classes * (role != "enc")), queries_per_gt)


def make_random_group(counts, queries, queries_per_gt=1):
    labels = [make_instances(make_random_boxes(n, (200, 300)), torch.randint(4, (n,)), (200, 300)) for n in counts]
    shape = 2, len(counts), queries, 4
    targets = Targets.from_instances(labels)
    return QueryGroup("one2one", torch.randn(shape), torch.rand(shape) * 0.9 + 0.05, targets, queries_per_gt)


@pytest.mark.parametrize("cost", ["standard", "high_order"])
@pytest.mark.parametrize("case", CASES)
def test_matcher_costs_match_golden(case, cost):
    group = load_golden_group(case)
    for image, (actual, valid_mask) in enumerate(
        zip(make_matcher(cost).compute_cost(group)[0], group.targets.valid_mask, strict=True)
    ):
        expected = load_golden("rank_detr/criterion", f"{case}/{cost}")[f"cost_{image}"]
        assert_close(actual[valid_mask].T, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("cost", ["standard", "high_order"])
@pytest.mark.parametrize("case", CASES)
def test_query_matches_losses_and_gradients_match_golden(case, cost, variant):
    group, expected = load_golden_group(case, variant), load_golden("rank_detr/criterion", f"{case}/{cost}/{variant}")
    (matches,) = make_matcher(cost)([group])
    _, image, _, box = indices = (matches >= 0).nonzero(as_tuple=True)
    assert torch.equal(torch.full((2, 60), -1).index_put((image, matches[indices]), box), expected["match"].long())

    criterion = QueryCriterion(class_loss="focal" if variant == "one2one_focal" else "giou_aware")
    losses = torch.stack(list(criterion([group], [matches]).values()))
    assert_close(losses / torch.tensor([2, 5, 2]), expected["losses"], rtol=1e-5)
    if variant == "one2one":
        gradients = torch.autograd.grad(losses.sum(), [group.logits, group.boxes])
        for actual, name in zip(gradients, ["grad_logits", "grad_boxes"], strict=True):
            assert_close(actual[0], expected[name], atol=1e-4 * expected[name].abs().max().item())


def test_query_varifocal_loss_matches_dense_reference():
    group = load_golden_group("ordinary")
    (matches,) = make_matcher("standard")([group])
    _, image, _, box = indices = (matches >= 0).nonzero(as_tuple=True)
    giou = generalized_iou(
        cxcywh_to_xyxy(group.boxes[0, image, matches[indices]]),
        cxcywh_to_xyxy(group.targets.normalized_boxes[image, box]),
        1e-6,
    )
    logits = group.logits[0]
    target = torch.zeros_like(logits).index_put(
        (image, matches[indices], group.targets.classes[image, box]), (giou + 1) / 2
    )
    weight = torch.where(target > 0, target, 0.75 * logits.sigmoid() ** 2)
    expected = 2 * (weight * F.binary_cross_entropy_with_logits(logits, target, reduction="none")).sum() / len(box)
    assert_close(QueryCriterion(class_loss="varifocal")([group], [matches])["loss_class"], expected, rtol=1e-5)


@pytest.mark.parametrize("cost", ["standard", "high_order"])
@pytest.mark.parametrize(
    ("counts", "queries", "queries_per_gt"), [([9, 0, 3], 3000, 1), ([7], 2500, 3), ([30, 2], 20, 2)]
)
def test_matcher_pruned_or_too_few_queries_is_optimal(counts, queries, queries_per_gt, cost):
    torch.manual_seed(0)
    group, matcher = make_random_group(counts, queries, queries_per_gt), make_matcher(cost)
    for layer_costs, layer_matches in zip(matcher.compute_cost(group), matcher([group])[0], strict=True):
        for costs, matches, count in zip(layer_costs.double(), layer_matches, counts, strict=True):
            indices = (matches >= 0).nonzero(as_tuple=True)
            assert len(matches[indices].unique()) == len(indices[0]) == min(queries, count * queries_per_gt)
            tiled = costs[:count].repeat(queries_per_gt, 1)
            assert_close(
                costs[indices[1], matches[indices]].sum(), tiled[linear_sum_assignment(tiled)].sum(), atol=1e-9
            )


@pytest.mark.parametrize("field", ["logits", "boxes"])
def test_query_criterion_nan_prediction_gives_non_finite_loss(field):
    torch.manual_seed(0)
    group = make_random_group([3], 50)
    getattr(group, field)[1, 0, 17] = torch.nan
    losses = QueryCriterion()([group], make_matcher("standard")([group]))
    assert not (losses["loss_class"] + losses["loss_bbox"]).isfinite()
    assert (losses["loss_class_0"] + losses["loss_bbox_0"]).isfinite()
