import pytest
import torch
from detectron2.engine import SimpleTrainer

from align_det.engine.hooks import PeriodicCallback, PhaseHook
from tests.helpers import build_model, get_error_message, make_random_batch

SMALL = "model.backbone.bottom_up.depth=10", "model.backbone.bottom_up.width=8", "model.backbone.out_channels=16"
BATCH = make_random_batch([[[10, 12, 50, 44]]])


@pytest.mark.parametrize(("start", "expected"), [(0, [False] * 2 + [True] * 4), (1, [False] + [True] * 4), (5, [True])])
def test_phase_hook_with_simple_trainer_sets_phase_from_iteration(start, expected, caplog):
    model, phases = build_model("finetune/tood_R18", *SMALL, "model.assigner.switch_at=0.34"), []
    trainer = SimpleTrainer(model, [BATCH] * 6, torch.optim.SGD(model.parameters(), lr=1e-3))
    trainer.register_hooks([PhaseHook(model), PeriodicCallback(1, lambda: phases.append(model.assigner.switch.passed))])
    with caplog.at_level("INFO"):
        trainer.train(start, 6)
    assert phases == expected
    assert ("Switching from ATSSAssigner to TaskAlignedAssigner, after 2 iterations." in caplog.text) == (start <= 2)


def test_phase_switch_without_hook_warns():
    with pytest.warns(UserWarning, match="without a PhaseHook, so it will never switch from ATSSAssigner"):
        build_model("finetune/tood_R18", *SMALL)(BATCH)


def test_phase_switch_with_iteration_count_raises():
    message = get_error_message(build_model, "finetune/tood_R18", *SMALL, "model.assigner.switch_at=29320")
    assert "a fraction of max_iter" in message
