"""Every assigner and criterion on edge-case ground truth and predictions."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from align_det import assignment, structures
from align_det.losses import DenseCriterion, QueryCriterion
from align_det.structures import QueryGroup, Targets
from tests.helpers import assert_close, make_instances, make_random_boxes, make_random_problem

SIZE = (96, 128)
ASSIGNERS = [
    getattr(assignment, f"{name}Assigner")()
    for name in ("FCOS", "MaxIoU", "ATSS", "OTA", "TaskAligned", "Adaptive", "PAA")
]
BOXES = {
    "none": lambda: torch.zeros(0, 4),
    "2,000": lambda: make_random_boxes(2000, SIZE, (2, 90)),
    "duplicates": lambda: make_random_boxes(2, SIZE).repeat(20, 1),
    "sub-pixel": lambda: make_random_boxes(9, SIZE, (1e-3, 0.5)),
    "image-sized": lambda: torch.tensor([[0.0, 0, 128, 96]] * 3),
    "extreme shapes": lambda: torch.tensor([[0, 40, 128, 40.01], [64, 0, 64.3, 96], [0, 0, 128, 1]]),
}
# (num_classes, logit scale, autocast dtype)
CONDITIONS = [(1, 1, torch.float32), (1200, 1, torch.bfloat16), (5, 1e4, torch.float16), (5, -40, torch.float32)]
parametrize_assigners = pytest.mark.parametrize("assigner", ASSIGNERS, ids=lambda assigner: type(assigner).__name__)


def make_edge_case_targets(name, num_classes):
    labels = [BOXES[name](), torch.zeros(0, 4)]
    return Targets.from_instances([make_instances(x, torch.randint(num_classes, (len(x),)), SIZE) for x in labels])


def round_to_dtype(dtype, values):
    return values.clamp(-6e4, 6e4).to(dtype).float().requires_grad_()


def assert_valid_losses(losses, inputs):
    assert all(loss.dtype == torch.float32 and 0 <= loss < torch.inf for loss in losses.values()), losses
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(sum(losses.values()), inputs))


@pytest.mark.parametrize("name", BOXES)
@parametrize_assigners
def test_dense_criterion_edge_cases_give_finite_non_negative_losses(assigner, name):
    for seed, (num_classes, scale, dtype) in enumerate(CONDITIONS):
        predictions, _ = make_random_problem(seed, [0, 0], SIZE, num_classes)
        outputs = {x: round_to_dtype(dtype, getattr(predictions, x) * scale) for x in ("logits", "quality_logits")}
        outputs["boxes"] = round_to_dtype(dtype, predictions.boxes)
        predictions, targets = replace(predictions, **outputs), make_edge_case_targets(name, num_classes)
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            result = assigner(predictions, targets)
            losses = DenseCriterion(balance_objects=seed % 2 == 1)(predictions, targets, result)
        assert not result.positive[1].any()
        assert_valid_losses(losses, list(outputs.values()))


@pytest.mark.parametrize("name", BOXES)
@pytest.mark.parametrize("class_loss", ["giou_aware", "varifocal", "focal"])
def test_query_criterion_edge_cases_give_finite_non_negative_losses(class_loss, name):
    for seed, (num_classes, scale, dtype) in enumerate(CONDITIONS):
        torch.manual_seed(seed)
        logits = round_to_dtype(dtype, scale * torch.randn(2, 2, 50, num_classes))
        boxes = round_to_dtype(dtype, (scale * torch.randn(2, 2, 50, 4)).sigmoid())
        groups = [QueryGroup("one2many", logits, boxes, make_edge_case_targets(name, num_classes), queries_per_gt=2)]
        matcher = assignment.HungarianMatcher(high_order_from=0.5)
        matcher.switch.update_phase(seed % 2, max_iter=2)
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            assert_valid_losses(QueryCriterion(class_loss)(groups, matcher(groups)), [logits, boxes])


class MaxNumelTracker(TorchDispatchMode):
    max_numel = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        sizes = [x.untyped_storage().nbytes() // x.element_size() for x in tree_leaves(result) if torch.is_tensor(x)]
        self.max_numel = max([self.max_numel, *sizes])
        return result


@parametrize_assigners
def test_assigner_chunking_bounds_memory_with_same_result(assigner, monkeypatch, cpu_and_accelerator):
    predictions, targets = make_random_problem(0, [300, 7], (512, 640), sides=(2, 200))
    expected = assigner(predictions, targets)
    monkeypatch.setattr(structures, "_MAX_PAIRS", 2**18)
    with MaxNumelTracker() as tracker:
        chunked = assigner(predictions, targets)
    assert torch.equal(chunked.matched, expected.matched)
    assert_close(chunked.box_weights, expected.box_weights, atol=1e-6)
    assert tracker.max_numel < 2 * 300 * len(predictions.grid) / 4
