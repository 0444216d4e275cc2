"""Published configs under Detectron2's own tools/lazyconfig_train_net.py, which conda-forge's package includes."""

import runpy
from pathlib import Path

import detectron2
import pytest
import timm
import torch
from detectron2.config import LazyConfig, instantiate
from detectron2.engine import SimpleTrainer, default_argument_parser

from align_det.config import get_config, load_config
from align_det.engine.hooks import PhaseHook
from tests.helpers import ROOT, make_random_batch
from tests.training.runs import read_metrics

SCRIPT = Path(detectron2.__file__).parents[1] / "tools/lazyconfig_train_net.py"
SMALL = "backbone.bottom_up.depth=18", "backbone.out_channels=64"


@pytest.fixture
def run_script(digits, tmp_path, monkeypatch):
    """Provide a function that runs the script on a small model, and returns the trainer and the mock timm backbone."""
    if not SCRIPT.is_file():
        pytest.skip("this Detectron2 was installed without its tools")
    imagenet, trainers, train = timm.create_model("resnet18"), [], SimpleTrainer.train
    monkeypatch.setattr(timm, "create_model", lambda *args, **kwargs: imagenet)
    monkeypatch.setattr(SimpleTrainer, "train", lambda self, *args: (trainers.append(self), train(self, *args)))
    monkeypatch.setenv("FVCORE_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)

    def run(config, *overrides, detector="model"):
        small = [f"{detector}.{x}" for x in SMALL] + [
            "dataloader.image_size=64",
            "train.max_iter=4",
            "train.log_period=1",
        ]
        data = [f"dataloader.source={digits}", "model.num_classes=10", "dataloader.train.total_batch_size=2"]
        arguments = ["--config-file", str(ROOT / f"configs/{config}.py"), *small, *data, *overrides]
        runpy.run_path(str(SCRIPT))["main"](default_argument_parser().parse_args(arguments))
        return trainers[0], imagenet

    return run


def test_script_with_tood_loads_weights_switches_phase_and_evaluates(run_script, caplog):
    caplog.set_level("INFO", "align_det")
    trainer, imagenet = run_script("tood_R50_1x", "model.assigner.switch_at=0.5")
    assert "Switching from ATSSAssigner to TaskAlignedAssigner, after 2 iterations." in caplog.text
    assert torch.equal(trainer.model.backbone.bottom_up.stem.conv1.weight.cpu(), imagenet.conv1.weight)
    assert "bbox/AP" in read_metrics(Path("output"))[-1]


def test_script_with_teacher_updates_ema_and_ends_burn_in(run_script):
    settings = "model.burn_in=0.5", "model.ema_span=1", "dataloader.train.unlabeled_batch_size=2"
    trainer, imagenet = run_script(
        "consistent_teacher_R50_10pct", *settings, "dataloader.labeled_percent=50", detector="model.detector"
    )
    has_unsup_loss = ["unsup_loss_cls" in line for line in read_metrics(Path("output")) if "total_loss" in line]
    assert has_unsup_loss == [False, False, True, True]
    student, teacher = trainer.model.copies().values()
    assert torch.equal(teacher.backbone.bottom_up.stem.conv1.weight.cpu(), imagenet.conv1.weight)
    bias_changes = [
        (x.head.class_output.bias - x.head.class_output.bias.new_tensor(-4.59512)).norm() for x in (teacher, student)
    ]
    assert 0 < bias_changes[0] < bias_changes[1]


def test_simple_trainer_with_phase_hook_uses_that_hook_and_clips_gradients():
    cfg = get_config("finetune/tood_R18")
    cfg.train.max_gradient_norm, cfg.model.backbone.bottom_up.depth = 1e-3, 10
    cfg.optimizer.params.model = model = instantiate(cfg.model)
    trainer = SimpleTrainer(model, [make_random_batch([[[10, 12, 50, 44]]] * 2)] * 2, instantiate(cfg.optimizer))
    trainer.register_hooks([PhaseHook(model)])
    trainer.train(0, 2)
    assert model.assigner.switch.passed  # PhaseHook uses the trainer's max_iter of 2, not the config's 600
    gradient_norm = torch.nn.utils.get_total_norm([x.grad for x in model.parameters() if x.requires_grad])
    assert gradient_norm == pytest.approx(1e-3, rel=1e-3)


def test_placeholders_under_lazyconfig_resolve_to_script_values():
    cfg = LazyConfig.load(str(ROOT / "configs/tood_R50_1x.py"))
    assert cfg.train.eval_period == 5000
    assert cfg.train.amp.enabled is False
    assert cfg.optimizer.fused is False


def test_placeholders_under_load_config_resolve_to_defaults():
    cfg = load_config("tood_R50_1x")
    assert cfg.train.eval_period is None
    assert cfg.train.amp.enabled is True
    assert cfg.optimizer.fused is True
    assert cfg.train.device == "auto"
    assert "run" not in cfg.optimizer.params
