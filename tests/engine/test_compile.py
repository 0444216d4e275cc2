from itertools import cycle, product

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from align_det.batch import IterationBatch, PaddingPolicy
from align_det.engine import trainer as trainer_module
from align_det.engine.compile import CompiledModules, resolve_compile_mode
from align_det.engine.precision import Precision
from align_det.modeling.layers import ConvNorm, FixedStatisticsBatchNorm
from tests.engine.helpers import build_tiny_trainer, make_random_image, train_and_collect
from tests.engine.simulated_graphs import SimulatedGraphBackend
from tests.helpers import CPU, get_error_message, make_instances, make_random_boxes

pytestmark = pytest.mark.usefixtures("simulate_accelerator")
GPU = torch.device("cuda")


@pytest.fixture
def use_backend(monkeypatch):
    """Provide a function that selects a compiler backend with fullgraph=True, so a graph break logs a warning."""
    torch.compiler.reset()
    compile = torch.compile

    def use(backend):
        monkeypatch.setattr(
            torch,
            "compile",
            lambda module, mode, dynamic: compile(module, backend=backend, dynamic=dynamic, fullgraph=True),
        )
        monkeypatch.setattr(trainer_module, "EAGER_WARMUP_ITERS", 2)
        return backend

    return use


def get_warnings(caplog):
    return [record.message for record in caplog.records if record.name.startswith("align_det")]


def train_and_get_losses(trainer):
    return [metrics["total_loss"] for metrics in train_and_collect(trainer)[-1]]


@pytest.mark.parametrize(
    ("setting", "device", "num_images", "short_side", "expected"),
    [
        ("auto", GPU, 2 * 90_000, 800, "default"),  # a published recipe, on each of 8 GPUs
        ("auto", GPU, 4 * 1000, 288, None),
        ("auto", CPU, 2 * 90_000, 800, None),
        (None, GPU, 2 * 90_000, 800, None),
        ("reduce-overhead", CPU, 1, 64, "default"),
        ("max-autotune", GPU, 1, 64, "max-autotune-no-cudagraphs"),
    ],
)
def test_resolve_compile_mode_for_setting_and_workload_matches_expected(
    setting, device, num_images, short_side, expected
):
    assert resolve_compile_mode(setting, device, num_images, short_side) == expected


def test_resolve_compile_mode_with_unknown_mode_raises():
    assert "train.compile is 'fast'" in get_error_message(resolve_compile_mode, "fast", CPU, 1, 64)


def make_scaling_backend(factor):
    def backend(graph, inputs):
        return lambda *args: [x * factor if x.requires_grad else x for x in graph(*args)]

    return backend


def raise_missing_compiler(graph, inputs):
    raise OSError("no C compiler")


@pytest.mark.parametrize(
    ("backend", "reason"), [(make_scaling_backend(1.1), "outputs differed"), (raise_missing_compiler, "no C compiler")]
)
def test_compile_with_mismatch_or_failure_falls_back_to_eager(backend, reason, use_backend, caplog):
    use_backend(backend)
    trainer = build_tiny_trainer("fcos", 3, compile_mode="default")
    del trainer.compiled.forwards[:2]  # compile only the criterion, for speed
    torch.testing.assert_close(
        train_and_collect(trainer), train_and_collect(build_tiny_trainer("fcos", 3)), atol=0, rtol=0
    )
    assert [reason in message for message in get_warnings(caplog)] == [True]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["retinanet", "ota", "consistent_teacher"])
def test_compile_with_replay_has_no_graph_break_and_matches_eager(name, use_backend, caplog):
    use_backend("aot_eager")
    trainer = build_tiny_trainer(name, 14, compile_mode="default", graphs=SimulatedGraphBackend())
    torch.testing.assert_close(
        train_and_get_losses(trainer), train_and_get_losses(build_tiny_trainer(name, 14)), atol=0, rtol=1e-3
    )
    assert trainer.replayer.num_replays >= 10
    assert get_warnings(caplog) == []
    assert "forward" not in vars(trainer.model.compilable_parts()[0])


@pytest.mark.slow
def test_compile_with_multi_scale_training_has_bounded_recompilations(use_backend, caplog):
    counter = use_backend(CompileCounterWithBackend("aot_eager"))
    trainer = build_tiny_trainer("tood", 0, compile_mode="default")
    wide = list(product((672, 800), (800, 1088, 1216, 1344)))
    for size, count in zip([*wide, *(size[::-1] for size in wide)], cycle([3, 30, 90])):
        sample = {
            "image": make_random_image(size),
            "instances": make_instances(make_random_boxes(count, size), [0] * count, size),
        }
        trainer.loader.append(IterationBatch.from_samples([sample] * 2, PaddingPolicy(32, 800)))
    train_and_collect(trainer)
    assert get_warnings(caplog) == []
    assert counter.frame_count <= 2 + 4  # the backbone and the head once, and the criterion once or twice per phase


def test_verification_of_second_shape_preserves_pending_backward(monkeypatch):
    """A student runs its labeled and unlabeled num_images in one iteration, with different shapes."""
    monkeypatch.setattr(torch, "compile", lambda module, **options: module)
    layer = ConvNorm(3, 4, 1, bias=False, norm=FixedStatisticsBatchNorm(4))
    compiled = CompiledModules([layer], "default", Precision(CPU, "fp32"))
    compiled.start()
    with compiled.patch_forwards():
        sum(layer(torch.ones(num_images, 3, 2, 2)).sum() for num_images in (1, 4)).backward()
    assert layer.norm.bias.grad.tolist() == [5 * 2 * 2] * 4
