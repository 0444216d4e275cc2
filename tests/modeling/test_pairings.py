"""Every combination of a dense head and a dense assigner."""

import pytest
import torch

from align_det import assignment
from align_det.batch import IterationBatch, PaddingPolicy
from align_det.config import build_from_config, get_config
from align_det.engine.precision import Precision
from align_det.engine.trainer import Trainer
from align_det.losses import DenseCriterion
from tests.helpers import CPU, get_error_message, make_random_batch

HEADS = [
    *("ota_fcos_R50_1x", "fcos_R50_1x", "atss_R50_1x", "retinanet_R50_1x"),
    *("tood_R50_1x", "tood_R50_anchor_based_1x", "fam3d_R50_1x"),
]
ASSIGNERS = [
    name for name in assignment.__all__ if name not in ("Assigner", "PhasedAssigner", "HungarianMatcher", "Picks")
]
INCOMPATIBLE = {
    ("tood_R50_1x", "HungarianMatcher"): "is not a dense Assigner",
    ("retinanet_R50_1x", "FCOSAssigner"): "requires 1 anchor per cell, got 9",
    **{(head, "MaxIoUAssigner"): "cannot regress" for head in ("ota_fcos_R50_1x", "fcos_R50_1x", "tood_R50_1x")},
}
COMPATIBLE = [(head, assigner) for head in HEADS for assigner in ASSIGNERS if (head, assigner) not in INCOMPATIBLE]
BOX = [10, 12, 50, 44]


def build_small_model(head, assigner, **modules):
    model = get_config(head).model
    model.backbone.bottom_up.update(depth=10, width=8, norm="BN", freeze_at=0)
    model.backbone.out_channels, model.num_classes = 64, 3
    torch.manual_seed(0)
    return build_from_config(model, assigner=getattr(assignment, assigner)(), **modules)


@pytest.mark.parametrize(("head", "assigner"), COMPATIBLE)
def test_compatible_pairing_trains_one_iteration(head, assigner):
    model = build_small_model(head, assigner)
    batch = make_random_batch([[BOX, BOX, [21, 21, 22, 22], [0, 0, 96, 64]]]) + make_random_batch([[]], size=(20, 40))
    initial_weight = model.head.box_output.weight.clone()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)  # moves a weight however small its gradient is
    trainer = Trainer(
        model=model,
        loader=[IterationBatch.from_samples(batch, PaddingPolicy(32))],
        optimizer=optimizer,
        lr_multiplier=lambda _: 1,
        precision=Precision(CPU, "fp32"),
    )
    trainer.train(0, 1)
    assert all(0 <= value < torch.inf for value in trainer.metrics.values())
    assert trainer.metrics["assignment/positives_per_object"] > 0
    assert not torch.equal(model.head.box_output.weight, initial_weight)


@pytest.mark.parametrize(("head", "assigner"), COMPATIBLE)
def test_pairing_empty_batch_gives_every_parameter_a_gradient(head, assigner, cpu_and_accelerator):
    model = build_small_model(head, assigner)
    sum(model(make_random_batch([[], []])).values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("head", "assigner"),
    [
        *(("tood_R50_anchor_based_1x", assigner) for assigner in ASSIGNERS),
        ("retinanet_R50_1x", "MaxIoUAssigner"),
        ("fam3d_R50_1x", "AdaptiveAssigner"),
    ],
)
def test_pairing_forward_backward_has_no_host_sync(head, assigner):
    """Meta tensors have no values, so any device-to-host read or data-dependent shape raises."""
    model = build_small_model(head, assigner).to("meta")
    sum(model(make_random_batch([[BOX], []])).values()).backward()
    assert all(parameter.grad.is_meta for parameter in model.parameters())


@pytest.mark.parametrize(("head", "assigner"), INCOMPATIBLE)
def test_incompatible_pairing_raises_user_error(head, assigner):
    assert INCOMPATIBLE[head, assigner] in get_error_message(build_small_model, head, assigner)


@pytest.mark.parametrize("head", ["fcos_R50_1x", "tood_R50_anchor_based_1x", "fam3d_R50_1x"])
def test_l1_loss_head_without_deltas_raises_user_error(head):
    assert 'Use box_loss="giou"' in get_error_message(
        build_small_model, head, "ATSSAssigner", criterion=DenseCriterion(box_loss="l1")
    )
