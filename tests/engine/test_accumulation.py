"""Gradient accumulation must give the whole batch's gradients and losses for any micro-batch size."""

import pytest
import torch

from align_det.batch import IterationBatch, PaddingPolicy
from tests.engine.helpers import MODELS, build_tiny_trainer, make_random_samples, train_and_collect
from tests.helpers import assert_close

# AugFPN's regions and DINO's denoising queries are sampled per micro-batch, as they are per rank.
SETTINGS = {name: [] for name in MODELS} | {"augfpn": ["model.auxiliary=None"], "rank_dino": ["model.denoiser=None"]}


def train_two_iterations(name, micro_batch_size, *overrides):
    """Return the first moments and metrics for 4 labeled images (one empty) and, for a teacher, 6 unlabeled ones."""
    has_teacher = name == "consistent_teacher"
    frozen_bn = f"model.{'detector.' * has_teacher}backbone.bottom_up.norm=FrozenBN"
    trainer = build_tiny_trainer(name, 0, frozen_bn, *SETTINGS[name], *overrides)
    trainer.optimizer_step.max_gradient_norm = None  # clipping would hide a wrong scale
    torch.manual_seed(1)
    for _ in range(2):
        samples = [*make_random_samples(wide=False), *make_random_samples(wide=False, num_unlabeled=6 * has_teacher)]
        samples[0]["instances"] = samples[0]["instances"][:0]
        trainer.loader.append(IterationBatch.from_samples(samples, PaddingPolicy(32), micro_batch_size))
    *_, state, metrics = train_and_collect(trainer)
    moments = [x.get("exp_avg", x.get("momentum_buffer")).flatten() for x in state["optimizer"].values()]
    return torch.cat(moments), [{name: x for name, x in row.items() if "assignment" not in name} for row in metrics]


def assert_same_objective(actual, expected):
    assert (actual[0] - expected[0]).norm() < 1e-3 * expected[0].norm()
    assert_close(actual[1], expected[1], rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("name", [name for name in MODELS if name != "vit_teacher"])  # its norms use batch statistics
def test_accumulation_with_any_micro_batch_size_matches_whole_batch(name):
    expected = train_two_iterations(name, None)
    for size in (1, 3):
        assert_same_objective(train_two_iterations(name, size), expected)


@pytest.mark.parametrize("setting", ["model.pseudo_filter.floor=0.99", "model.weigh_by_image_count=True"])
def test_accumulation_with_batch_level_teacher_settings_matches_whole_batch(setting):
    assert_same_objective(*(train_two_iterations("consistent_teacher", size, setting) for size in (2, None)))
