import torch

from align_det.assignment import PAAAssigner
from align_det.losses import DenseCriterion
from align_det.modeling import DeltaCoder
from align_det.structures import DensePredictions, Targets
from tests.helpers import assert_close, load_golden, make_grid, make_instances


def test_paa_assignment_and_losses_match_mmdetection(cpu_and_accelerator):
    values = load_golden("mmdetection/paa")
    grid = make_grid(values["sizes"][0])
    boxes = DeltaCoder().decode(values["deltas"], 1.0, grid)
    predictions = DensePredictions(grid, values["logits"], boxes, values["quality"].squeeze(-1))
    labels = [
        make_instances(values[f"gt_bboxes_{i}"], values[f"gt_labels_{i}"], x) for i, x in enumerate(values["sizes"])
    ]
    targets = Targets.from_instances(labels)

    assignment = PAAAssigner()(predictions, targets)
    assert assignment.positive.sum() > 100
    assert torch.equal(assignment.matched, values["matched"])
    losses = DenseCriterion(box_weight=1.3)(predictions, targets, assignment)
    assert_close(list(losses.values()), [values[name] for name in ("loss_cls", "loss_bbox", "loss_iou")], rtol=1e-5)
