from dataclasses import replace

import pytest
import torch

from align_det.assignment import OTAAssigner
from align_det.losses import DenseCriterion
from align_det.ops.boxes import boxes_from_distances, compute_box_areas
from align_det.ops.focal import focal_negative
from align_det.structures import DensePredictions, Targets
from tests.helpers import assert_close, get_error_message, load_golden, make_grid, make_instances, make_random_problem
from tests.reference.ota import dense_ota

CASES = ["small", "ordinary", "crowded", "untrained", "tiny", "empty"]


def build_golden_problem(*names):
    cases = [load_golden("ota/assign", name) for name in names]
    grid = make_grid(cases[0]["image_size"])
    leaves = [torch.stack([case[key] for case in cases]).requires_grad_() for key in ("logits", "ltrb", "iou_logits")]
    predictions = DensePredictions(grid, leaves[0], boxes_from_distances(grid.points, leaves[1]), leaves[2])
    labels = [make_instances(case["gt_boxes"], case["gt_classes"], case["image_size"]) for case in cases]
    return predictions, Targets.from_instances(labels), leaves


def to_dense(picks, values):
    """Scatter the first image's slots into a (G, N) matrix."""
    zeros = torch.zeros(picks.locations.shape[1], len(picks.grid), dtype=values.dtype)
    return zeros.scatter_add(1, picks.locations[0], values[0].masked_fill(~picks.active[0], 0))


def run_reference(predictions, targets, image, **options):
    valid_mask = targets.valid_mask[image]
    labels = targets.boxes[image, valid_mask], targets.classes[image, valid_mask]
    with torch.no_grad():
        return dense_ota(predictions.grid, predictions.logits[image], predictions.boxes[image], *labels, **options)


@pytest.mark.parametrize("name", CASES)
def test_ota_assignment_matches_golden(name, cpu_and_accelerator):
    case, (predictions, targets, _) = load_golden("ota/assign", name), build_golden_problem(name)
    assigner, num_gt = OTAAssigner(), len(case["k"])
    assert torch.equal(predictions.grid.points, case["points"])
    assert torch.equal(predictions.grid.strides, case["strides"])

    candidates = assigner.select_candidates(predictions, targets)
    assert torch.equal(to_dense(candidates, candidates.active)[:num_gt], case["candidates"])
    _, iou, _ = assigner.solve_transport(predictions, targets)
    assert assigner.compute_supply(iou * candidates.active)[0, :num_gt].tolist() == case["k"].tolist()

    assignment = assigner(predictions, targets)
    assert torch.equal(assignment.matched[0], case["matched"])
    assert_close(assignment.quality[0], case["iou_targets"], atol=1e-5)


@pytest.mark.parametrize("name", [*CASES, "batch"])
def test_ota_losses_and_gradients_match_golden(name, cpu_and_accelerator):
    names = ["ordinary", "crowded", "tiny", "empty"] if name == "batch" else [name]
    expected, (predictions, targets, leaves) = load_golden("ota/assign", name), build_golden_problem(*names)
    losses = DenseCriterion()(predictions, targets, OTAAssigner()(predictions, targets))
    assert list(losses) == ["loss_cls", "loss_box_reg", "loss_iou"]
    assert_close(torch.stack(list(losses.values())), expected["losses"], rtol=1e-4)
    gradients = torch.autograd.grad(sum(losses.values()), leaves)
    assert_close(torch.stack([gradient.norm() for gradient in gradients]), expected["grad_norms"], rtol=1e-4)


@pytest.mark.parametrize("name", ["ordinary", "crowded"])
@pytest.mark.parametrize(
    ("key", "options"),
    [("r3", {"radius": 1.5}), ("r7", {"radius": 3.5}), ("k1", {"fixed_k": 1}), ("k10", {"fixed_k": 10})],
)
def test_ota_ablations_match_golden(name, key, options):
    predictions, targets, _ = build_golden_problem(name)
    matched = OTAAssigner(**options)(predictions, targets).matched[0]
    assert torch.equal(matched, load_golden("ota/assign", name)[f"matched_{key}"])


@torch.no_grad()
def test_ota_cost_and_plan_match_golden():
    case, (predictions, targets, _) = load_golden("ota/assign", "small"), build_golden_problem("small")
    assigner, candidates = OTAAssigner(), case["candidates"]
    picks, iou, plan = assigner.solve_transport(predictions, targets)
    assert_close(to_dense(picks, iou), case["iou"] * candidates, atol=1e-4)

    background_cost = 0.75 * focal_negative(predictions.logits[0], 2).sum(-1)
    relative_cost = assigner.compute_cost(picks.gather_class_logits(predictions.logits, targets), iou)
    cost = to_dense(picks, relative_cost) + background_cost
    assert_close(cost[candidates], case["cost"][:-1][candidates], atol=1e-4)

    assert_close(to_dense(picks, plan.boxes), case["plan"][:-1], atol=1e-4)
    assert_close(to_dense(picks, plan.background), case["plan"][-1] * candidates, atol=1e-4)
    rescaled = to_dense(picks, plan.background / plan.background_peak)
    assert_close(rescaled, case["plan_rescaled"][-1] * candidates, atol=1e-4)


def test_dense_reference_matches_golden():
    case, dense = load_golden("ota/assign", "small"), run_reference(*build_golden_problem("small")[:2], image=0)
    for key in ("iou", "supply", "plan", "plan_rescaled", "matched"):
        assert_close(getattr(dense, key), case[key], atol=1e-4)
    assert_close(dense.cost[case["cost"] < 1e5], case["cost"][case["cost"] < 1e5], atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"radius": None}, {"radius": 1.2}, {"fixed_k": 3}])
@pytest.mark.parametrize("seed", range(3))
def test_ota_random_problems_match_dense_reference(seed, options, cpu_and_accelerator):
    predictions, targets = make_random_problem(seed, counts=[1, 14, 0, 6], sides=(3, 150))
    assignment = OTAAssigner(**options)(predictions, targets)
    for image in range(4):
        dense = run_reference(predictions, targets, image, dtype=torch.float64, **options)
        assert torch.equal(assignment.matched[image], dense.matched)
        assert torch.equal(assignment.ambiguous[image], dense.plan.amax(0) < 0.9)


@pytest.mark.parametrize("rule", ["min_area", "max_iou", "min_loss"])
def test_ota_hand_rule_resolves_ambiguous_candidates(rule):
    predictions, targets = make_random_problem(0, counts=[25], sides=(40, 150))
    candidates = OTAAssigner().select_candidates(predictions, targets)
    dense = run_reference(predictions, targets, 0)
    rule_cost = {
        "min_area": compute_box_areas(targets.boxes[0])[:, None],
        "max_iou": -dense.iou,
        "min_loss": dense.cost[:-1],
    }[rule]
    expected = rule_cost.where(to_dense(candidates, candidates.active), torch.inf).argmin(0)

    with_rule, without_rule = (OTAAssigner(hand_rule=r)(predictions, targets).matched[0] for r in (rule, None))
    assert (with_rule >= 0).sum() > 20
    assert torch.equal(with_rule[with_rule >= 0], expected[with_rule >= 0])
    assert not torch.equal(without_rule[without_rule >= 0], expected[without_rule >= 0])


@pytest.mark.parametrize("logit", [-1e4, 1e4])
def test_ota_saturated_logits_give_finite_plan(logit):
    predictions, targets = make_random_problem(0, counts=[8])
    predictions = replace(predictions, logits=torch.full_like(predictions.logits, logit))
    assert OTAAssigner().solve_transport(predictions, targets)[2].boxes.isfinite().all()
    assert OTAAssigner()(predictions, targets).compute_statistics(targets)["assignment/unmatched_objects"] == 0


def test_ota_supply_above_demand_gives_finite_plan():
    predictions, targets = make_random_problem(0, counts=[200], size=(16, 16), sides=(9, 16))
    assert len(predictions.grid) < 20
    assigner = OTAAssigner(fixed_k=20)
    assert assigner.solve_transport(predictions, targets)[2].boxes.isfinite().all()
    assert assigner(predictions, targets).positive.any()


def test_ota_statistics_match_golden_assignment():
    predictions, targets, _ = build_golden_problem("crowded", "empty")
    matched, num_gt = load_golden("ota/assign", "crowded")["matched"], targets.valid_mask.sum().item()
    statistics = OTAAssigner()(predictions, targets).compute_statistics(targets)
    ambiguous = (run_reference(predictions, targets, 0).plan.amax(0) < 0.9).sum()
    assert statistics["assignment/positives_per_object"] == pytest.approx((matched >= 0).sum() / num_gt)
    assert statistics["assignment/unmatched_objects"] == (num_gt - len(matched[matched >= 0].unique())) / 2
    assert statistics["assignment/ambiguous_locations"] == ambiguous / 2 > 0


def test_ota_unknown_hand_rule_raises_user_error():
    assert "min_area" in get_error_message(OTAAssigner, hand_rule="smallest")


def test_ota_zero_radius_raises_user_error():
    assert "positive" in get_error_message(OTAAssigner, radius=0)
