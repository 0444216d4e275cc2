"""Replay must match eager training: bitwise with simulated graphs, and within a tolerance with real CUDA graphs."""

import itertools
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from detectron2.utils import comm
from torch.utils._python_dispatch import TorchDispatchMode

from align_det.batch import to_device
from align_det.engine import cuda_graphs
from align_det.engine.cuda_graphs import CudaGraphBackend, HostCallLog, flatten_tensors
from align_det.engine.hooks import PeriodicCallback
from align_det.engine.launch import LaunchConfig, launch
from align_det.ops import host
from align_det.ops.phases import find_phase_switches
from tests.engine.helpers import MODELS, build_tiny_trainer, train_and_collect
from tests.engine.simulated_graphs import SimulatedGraphBackend

pytestmark = [pytest.mark.usefixtures("simulate_accelerator"), pytest.mark.filterwarnings("ignore:.*TeacherHook")]


def assert_replay_matches_eager(name, max_iter, *overrides, patch=lambda trainer: None, **options):
    trainers = [
        build_tiny_trainer(name, max_iter, *overrides, graphs=x, **options) for x in (SimulatedGraphBackend(), None)
    ]
    for trainer in trainers:
        patch(trainer)
    torch.testing.assert_close(*map(train_and_collect, trainers), atol=0, rtol=0, equal_nan=True)
    return trainers[0]


def make_loss_patch(factor):
    """Return a trainer patch that multiplies each loss by `factor(trainer, loss)`, as a custom module might."""

    def patch(trainer):
        trainer.model.criterion.register_forward_hook(
            lambda module, inputs, losses: {name: loss * factor(trainer, loss) for name, loss in losses.items()}
        )

    return patch


@pytest.mark.parametrize(
    "name", [x if x in ("tood", "rank_detr") else pytest.param(x, marks=pytest.mark.slow) for x in MODELS]
)
def test_replay_across_shapes_and_phases_matches_eager(name, caplog):
    trainer = assert_replay_matches_eager(name, 20)
    num_graphs = 2 * (2 if find_phase_switches(trainer.model) else 1) + 1  # per size and phase, plus the optimizer
    assert trainer.replayer.graphs.num_captures == num_graphs
    assert caplog.text == ""
    assert trainer.replayer.num_replays == 2 * 20 - 2 * num_graphs  # each is captured once and verified once
    assert trainer.optimizer_step.skipped_steps == 0


def test_replay_with_random_micro_batches_matches_eager():
    assert assert_replay_matches_eager("rank_dino", 5, micro_batch_size=1).replayer.num_replays > 3


def test_replay_with_non_finite_loss_skips_update():
    def corrupt_batches(trainer):
        for index in (2, 7):  # the first is due for a parity check
            trainer.loader[index].micro_batches[0].targets.image_sizes.zero_()  # boxes are divided by them

    trainer = assert_replay_matches_eager("rank_detr", 9, "model.matcher.high_order_from=None", patch=corrupt_batches)
    assert trainer.optimizer_step.skipped_steps == 2
    assert trainer.replayer.graphs is not None


def test_replay_with_fp16_overflow_adjusts_loss_scale():
    trainer = assert_replay_matches_eager("fcos", 12, precision="fp16", patch=make_loss_patch(lambda *_: 20))
    assert 0 < trainer.optimizer_step.skipped_steps < 10
    assert trainer.replayer.num_replays > 0


@pytest.mark.parametrize(
    ("factor", "reason"),
    [
        (lambda trainer, loss: 1 / loss.item(), "_local_scalar_dense.default is not permitted"),
        (lambda trainer, loss: 1 + trainer.iter, "a module depends on a Python value"),
    ],
)
def test_replay_with_uncapturable_module_warns_once_and_falls_back(factor, reason, caplog):
    trainer = assert_replay_matches_eager("fcos", 8, patch=make_loss_patch(factor))
    assert trainer.replayer.graphs is None
    assert [reason in message for message in caplog.messages] == [True]


def test_replay_with_changed_python_value_recaptures_at_next_verification(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "_VERIFY_PERIOD", 1)
    trainer, losses = build_tiny_trainer("fcos", 14, graphs=SimulatedGraphBackend()), []
    make_loss_patch(lambda trainer, loss: 1 if trainer.iter < 5 else 1000)(trainer)
    trainer.register_hooks([PeriodicCallback(1, lambda: losses.append(trainer.metrics["total_loss"]))])
    train_and_collect(trainer)
    assert min(losses[8:]) > 10
    assert trainer.replayer.graphs is not None


def test_replay_on_out_of_memory_repeats_iteration_eagerly(caplog):
    def raise_out_of_memory(trainer, loss):
        if trainer.iter == 2 and trainer.replayer.graphs is not None:
            raise torch.OutOfMemoryError
        return 1

    assert_replay_matches_eager("retinanet", 4, patch=make_loss_patch(raise_out_of_memory))
    assert "too little memory" in caplog.text


def test_replay_with_unfused_optimizer_steps_eagerly():
    assert assert_replay_matches_eager("fcos", 6, "optimizer.fused=False").replayer.num_replays == 2


def check_replay_on_two_ranks(device):
    host._is_in_host_memory = lambda tensor: False

    def reorder_batches(trainer):  # so that one rank captures or verifies while the other replays
        if comm.get_rank():
            trainer.loader.sort(key=lambda item: -item.micro_batches[0].images.pixels.shape[2])

    for name in ("ota", "consistent_teacher"):
        trainer = assert_replay_matches_eager(name, 12, seed=comm.get_rank(), patch=reorder_batches)
        assert trainer.replayer.graphs is not None
        assert trainer.replayer.num_replays > 10
        torch.testing.assert_close(*comm.all_gather(list(trainer.model.parameters())), atol=0, rtol=0)

    def all_reduce_loss(trainer, loss):
        dist.all_reduce(total := loss.detach().clone())
        return 1 / total

    unmarked = assert_replay_matches_eager("fcos", 3, seed=comm.get_rank(), patch=make_loss_patch(all_reduce_loss))
    assert unmarked.replayer.graphs is None


@pytest.mark.slow
def test_replay_with_ranks_capturing_at_different_iterations_matches_eager():
    launch(check_replay_on_two_ranks, "cpu", LaunchConfig(2))


class ForbidCpuTensors(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        assert not any(x.is_cpu and x.dim() for x in flatten_tensors([args, kwargs, result])), operation
        return result


@pytest.mark.parametrize(("name", "iteration"), list(itertools.product(MODELS, [0, 1])))
def test_losses_between_host_calls_need_no_cpu_tensor_or_sync(name, iteration, monkeypatch):
    """Meta tensors have no values, so any sync or data-dependent shape raises."""
    trainer, meta = build_tiny_trainer(name, 1), torch.device("meta")
    model, (batch,) = trainer.model, trainer.loader[0].micro_batches
    for switch in find_phase_switches(model):
        switch.update_phase(iteration, max_iter=2)
    with host.use_recorder(log := HostCallLog(torch.default_generator)):
        model.losses(batch)
    calls = [replace(call, result=to_device(call.result, meta)) for call in log.calls]
    expected_calls = {
        "augfpn": 1,
        "rank_detr": 1,
        "rank_dino": 1,
        "consistent_teacher": iteration,
        "vit_teacher": iteration,
    }
    assert len(calls) == expected_calls.get(name, 0)

    monkeypatch.setattr(torch, "autocast", lambda *args, **kwargs: nullcontext())  # unsupported on meta
    model, batch = model.to(meta), to_device(batch, meta)
    for mode in (nullcontext(), ForbidCpuTensors()):  # the first run caches the constants
        with mode, host.use_recorder(HostCallLog(torch.default_generator, cached_calls=calls)):
            sum(model.losses(batch).values()).backward()
    assert all(parameter.grad.is_meta for parameter in model.parameters() if parameter.requires_grad)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", MODELS)
def test_replay_with_real_cuda_graphs_passes_verification(name, caplog):
    device = torch.device("cuda")
    trainers = [build_tiny_trainer(name, 20, device=device, graphs=x) for x in (CudaGraphBackend(device), None)]
    replayed, eager = ([item["total_loss"] for item in train_and_collect(trainer)[-1]] for trainer in trainers)
    assert trainers[0].replayer.num_replays >= 30
    assert caplog.text == ""
    torch.testing.assert_close(replayed, eager, atol=0, rtol=0.02)  # GPU summation order is nondeterministic
