import re
import subprocess
import sys
from copy import deepcopy
from unittest.mock import Mock

import pytest
import torch
from torch import nn

from align_det.batch import IterationBatch
from align_det.config import build_from_config, get_config
from align_det.engine import launch
from align_det.engine.hooks import MetricsHook, PeriodicCallback
from align_det.engine.optimizer import build_parameter_groups
from align_det.engine.optimizer_step import GradScaler
from align_det.engine.precision import Precision, resolve_device
from align_det.engine.trainer import Trainer
from align_det.modeling.meta_arch.rcnn import as_detection_model
from tests.helpers import CPU, ROOT, assert_close, build_model, get_error_message, make_instances


class ToyModel(nn.Module):
    num_classes, input_format = 1, "RGB"

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)

    def forward(self, samples):
        images, factor = torch.stack([x["image"] for x in samples]), samples[0]["instances"].gt_boxes.tensor[0, 0]
        return {"loss": self.norm(self.conv(images)).float().pow(3).mean() * factor}


def make_toy_batch(factor):
    instances = make_instances([factor] * 4, [0], (6, 6))
    return IterationBatch.from_samples([{"image": torch.randn(3, 6, 6), "instances": instances} for _ in range(2)])


def build_toy_trainer(
    factors, optimizer_class=torch.optim.SGD, precision="fp32", ema_decay=None, fused=True, **options
):
    torch.manual_seed(0)
    model = as_detection_model(ToyModel().to(memory_format=torch.channels_last))
    return Trainer(
        model=model,
        loader=list(map(make_toy_batch, factors)),
        optimizer=optimizer_class(model.parameters(), lr=0.05, weight_decay=0.1, fused=fused, **options),
        lr_multiplier=lambda progress: 1 - progress,
        precision=Precision(CPU, precision),
        ema_decay=ema_decay,
    )


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(
    ("optimizer_class", "options"), [(torch.optim.SGD, {"momentum": 0.9}), (torch.optim.AdamW, {})]
)
def test_trainer_with_non_finite_losses_matches_reference_loop(optimizer_class, options, fused):
    factors = [torch.inf, 1, 1, torch.nan, 1]
    trainer = build_toy_trainer(factors, optimizer_class, fused=fused, **options)
    reference = deepcopy(trainer.model)
    trainer.train(0, len(factors))

    optimizer = optimizer_class(reference.parameters(), weight_decay=0.1, **options)
    for iteration, (factor, batch) in enumerate(zip(factors, trainer.loader, strict=True)):
        if factor == 1:
            optimizer.param_groups[0]["lr"] = 0.05 * (1 - iteration / len(factors))
            optimizer.zero_grad()
            reference.losses(batch.micro_batches[0])["loss"].backward()
            optimizer.step()
    for key in ("conv.weight", "norm.weight", "norm.running_var"):
        assert_close(trainer.model.state_dict()[key], reference.state_dict()[key], atol=1e-6)
    assert trainer.optimizer_step.skipped_steps == 2


def test_trainer_with_fp16_overflow_lowers_scale_and_trains():
    trainer = build_toy_trainer([100] * 12, precision="fp16", momentum=0.9)
    before = trainer.model.conv.weight.clone()
    trainer.train(0, 12)
    assert trainer.optimizer_step.grad_scaler.scale < 2**16
    assert trainer.model.conv.weight.isfinite().all()
    assert not torch.equal(trainer.model.conv.weight, before)


def test_grad_scaler_with_overflows_matches_pytorch():
    scaler, reference, weight = GradScaler(CPU), torch.amp.GradScaler("cpu"), nn.Parameter(torch.zeros(1))
    optimizer = torch.optim.SGD([weight], lr=0)
    reference.scale(weight)
    for iteration in range(2100):
        weight.grad = torch.full((1,), torch.inf if iteration in (0, 1, 30) else 1.0)
        scaler.update(weight.grad[0].isinf())
        reference.step(optimizer)
        reference.update()
    assert scaler.state_dict().items() <= reference.state_dict().items()
    assert scaler.scale == 2**14


def test_metrics_hook_per_period_stores_means():
    trainer, losses = build_toy_trainer([1] * 5), []
    trainer.register_hooks([MetricsHook(3), PeriodicCallback(1, lambda: losses.append(trainer.metrics["loss"].item()))])
    trainer.train(0, 5)
    values, iterations = zip(*trainer.storage.history("total_loss").values(), strict=True)
    assert iterations == (2, 4)
    assert values == pytest.approx([sum(losses[:3]) / 3, sum(losses[3:]) / 2])


def test_metrics_hook_with_consecutive_skips_raises():
    trainer = build_toy_trainer([1, 1] + [torch.nan] * 30)
    trainer.register_hooks([MetricsHook(5)])
    message = get_error_message(trainer.train, 0, 32)
    assert "every iteration since iteration 3 was skipped. At iteration 3, loss was not finite. Lower" in message


def test_ema_of_weights_and_bn_statistics_matches_reference(cpu_and_accelerator):
    trainer, history = build_toy_trainer([1] * 20, ema_decay=0.5), []
    trainer.register_hooks([PeriodicCallback(1, lambda: history.append(deepcopy(trainer.model.state_dict())))])
    trainer.train(0, 20)
    for key in ("conv.weight", "norm.running_var"):
        average = 0
        for iteration, state in enumerate(history):
            decay = min(0.5, iteration / (iteration + 9))
            average = decay * average + (1 - decay) * state[key]
        assert_close(trainer.ema_model.state_dict()[key], average, atol=1e-6)


@pytest.mark.parametrize(
    ("config", "undecayed", "doubled"),
    [("ota_fcos_R50_1x", r"\.norm\.", "^$"), ("tood_R50_1x", "^$", "^$"), ("fcos_R50_1x", "bias$", "(?<!norm).bias$")],
)
def test_parameter_groups_of_published_configs_match_official_settings(config, undecayed, doubled):
    cfg = get_config(config)
    with torch.device("meta"):
        model = build_from_config(cfg.model)
    optimizer = build_from_config(
        cfg.optimizer, params=build_from_config(cfg.optimizer.params, model=model), fused=False
    )
    settings = {
        id(p): (group["weight_decay"], group["lr"]) for group in optimizer.param_groups for p in group["params"]
    }
    assert settings == {
        id(p): (0 if re.search(undecayed, name) else 1e-4, 0.02 if re.search(doubled, name) else 0.01)
        for name, p in model.named_parameters()
        if p.requires_grad
    }


def test_parameter_groups_with_backbone_factor_scale_only_bottom_up():
    model = build_model("demo")
    groups = build_parameter_groups(model=model, base_lr=1.0, backbone_lr_factor=0.1)
    rates = {id(p): group["lr"] for group in groups for p in group["params"]}
    assert rates == {id(p): 0.1 if ".bottom_up." in name else 1 for name, p in model.named_parameters()}
    assert groups[0]["lr"] == 1


@pytest.mark.parametrize(("major_version", "expected"), [(6, "fp32"), (7, "fp16"), (8, "bf16"), (9, "bf16")])
def test_precision_auto_on_gpu_follows_compute_capability(major_version, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major_version, 0))
    assert Precision.resolve(torch.device("cuda"), "auto").name == expected


@pytest.mark.parametrize(("name", "allows_tf32"), [("fp32", False), ("bf16", True)])
def test_kernel_context_on_gpu_disables_tf32_only_for_fp32(name, allows_tf32):
    with Precision(torch.device("cuda"), name).kernel_context():
        assert torch.backends.cudnn.allow_tf32 == allows_tf32
    assert torch.backends.cudnn.allow_tf32


_TF32_PROGRAM = """
import torch
from torch import backends
from align_det.engine.precision import Precision

def read_flags():
    flags = [x.fp32_precision for x in (backends.cudnn.conv, backends.cuda.matmul, backends.cudnn.rnn)]
    for backend in (backends.cudnn, backends.cuda.matmul):
        try:
            flags.append(backend.allow_tf32)
        except RuntimeError:
            flags.append(None)
    return flags

for setting in [
    "pass",
    "backends.fp32_precision = 'tf32'",
    "backends.fp32_precision = 'ieee'; assert backends.cuda.matmul.fp32_precision == 'ieee'",
    "backends.fp32_precision = 'none'; backends.cudnn.conv.fp32_precision = 'ieee'",
    "backends.cudnn.allow_tf32 = backends.cuda.matmul.allow_tf32 = True",
    "torch.set_float32_matmul_precision('medium')",
]:
    exec(setting)
    before = read_flags()
    with Precision(torch.device("cuda"), "fp32").kernel_context():
        assert read_flags()[:3] == ["ieee"] * 3, setting
        if None not in before:
            assert read_flags()[3:] == [False, False], setting
    assert read_flags() == before, setting
"""


def test_fp32_kernels_with_either_tf32_interface_disable_tf32_and_restore_it():
    # A subprocess, because PyTorch cannot reset these flags to their initial state.
    subprocess.run([sys.executable, "-c", _TF32_PROGRAM], check=True, cwd=ROOT)


def test_launch_with_device_index_starts_ranks_at_that_gpu(monkeypatch):
    selected = []
    monkeypatch.setattr(torch.cuda, "set_device", selected.append)
    monkeypatch.setattr(launch, "dist", Mock())
    monkeypatch.setattr(launch, "_create_local_group", Mock())
    for local_rank in range(2):
        launch._run_rank(local_rank, selected.append, torch.device("cuda:2"), launch.LaunchConfig(2))
    assert [device.index for device in selected] == [2, 2, 3, 3]


def test_resolve_device_with_ranks_past_last_gpu_raises(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    assert "needs 4 GPUs, but PyTorch sees 3" in get_error_message(resolve_device, "cuda:2", 2)


def test_resolve_device_with_index_list_raises():
    assert "Give one index" in get_error_message(resolve_device, "cuda:2,3", 2)


def test_resolve_device_with_too_few_gpus_raises(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert "needs 8 GPUs, but PyTorch sees 2" in get_error_message(resolve_device, "auto", 8)


def test_resolve_device_with_cpu_ranks_needs_no_gpu():
    assert resolve_device("cpu", 8) == CPU


def test_kernel_context_without_bf16_kernels_matches_bf16_rounding(monkeypatch):
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: False)
    torch.manual_seed(0)
    precision, conv, x = Precision(CPU, "bf16"), nn.Conv2d(4, 4, 3, bias=False), torch.randn(2, 4, 8, 8)
    with precision.kernel_context(), precision.autocast():
        output = conv(x)
        (gradient,) = torch.autograd.grad(output.sum(), conv.weight)
    expected = torch.conv2d(x.bfloat16().double(), conv.weight.bfloat16().double())
    assert output.dtype == torch.bfloat16
    assert_close(output, expected, rtol=2**-8)
    assert torch.equal(gradient, gradient.bfloat16().float())
