import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from align_det.ops.deformable import _compute_dot_products, _select_cuda_sampler, deformable_attention
from tests.helpers import ROOT, assert_close, load_golden
from tests.reference.deformable import reference_attention


def make_inputs(seed, shapes, dtype=torch.float64, heads=3, channels=5, points=2):
    """Return random inputs, with some positions far outside the map."""
    torch.manual_seed(seed)
    value = torch.randn(2, sum(rows * columns for rows, columns in shapes), heads, channels, dtype=dtype)
    extents = torch.tensor(shapes).flip(1).unsqueeze(1)
    positions = torch.rand(2, 11, heads, len(shapes), points, 2, dtype=dtype) * (extents + 7) - 4
    positions[:, 0] *= 1e6
    return value, positions, torch.rand(positions.shape[:-1], dtype=dtype)


def assert_matches_reference(function, shapes, inputs, atol):
    results = []
    for attend in (function, reference_attention):
        value, positions, weights = leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        output = attend(value, shapes, positions, weights)
        grad_output = torch.arange(output.numel()).view(output.shape).sin().to(output)
        results.append([output, *torch.autograd.grad(output, leaves, grad_output)])
    assert_close(*results, atol=atol)


def test_attention_output_and_gradients_match_golden():
    values = {name.removeprefix("msda_"): array for name, array in load_golden("rank_detr/geometry").items()}
    value, locations, weights = leaves = [values[n].clone().requires_grad_() for n in ("value", "locations", "weights")]
    positions = locations * values["shapes"].flip(1).unsqueeze(1) - 0.5
    output = deformable_attention(value, [tuple(shape) for shape in values["shapes"].tolist()], positions, weights)
    assert_close(output, values["output"], atol=1e-4)
    expected = [values[f"grad_{name}"] for name in ("value", "locations", "weights")]
    assert_close(list(torch.autograd.grad(output, leaves, values["grad_output"])), expected, atol=1e-4)


@pytest.mark.parametrize("shapes", [[(1, 1)], [(9, 2), (5, 1), (1, 1)], [(3, 4), (2, 7)], [(8, 12), (4, 6), (2, 3)]])
@pytest.mark.parametrize("seed", range(3))
def test_attention_on_random_inputs_matches_reference(seed, shapes):
    assert_matches_reference(deformable_attention, shapes, make_inputs(seed, shapes), atol=1e-10)


def test_attention_at_integer_positions_and_borders_matches_reference():
    shapes = [(4, 8), (2, 2)]  # powers of two, so that the reference's rescaling is exact
    value, positions, weights = make_inputs(0, shapes)
    assert_matches_reference(deformable_attention, shapes, (value, positions.round(), weights), atol=1e-10)


def test_attention_with_non_finite_positions_stays_in_bounds():
    value, positions, weights = make_inputs(0, [(3, 4)])
    positions[0, 1], positions[0, 2], positions[0, 3] = torch.inf, -torch.inf, torch.nan
    output = deformable_attention(value, [(3, 4)], positions, weights)
    assert output[0, 1:3].count_nonzero() == 0
    assert_close(output[1], reference_attention(value, [(3, 4)], positions, weights)[1], atol=1e-10)


def test_attention_for_backward_saves_no_samples():
    value, positions, weights = (x.requires_grad_() for x in make_inputs(0, [(3, 4)], channels=64, points=200))
    saved_sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved_sizes.append(tensor.numel()), lambda _: None):
        deformable_attention(value, [(3, 4)], positions, weights)
    assert sum(saved_sizes) < weights.numel() * 64 / 10


def check_triton_kernel():
    from align_det.ops.deformable_triton import TritonSampling

    shapes, device = [(5, 7), (3, 4), (1, 2)], "cuda" if torch.cuda.is_available() else "cpu"
    inputs = [tensor.to(device) for tensor in make_inputs(0, shapes, torch.float32)]
    assert_matches_reference(TritonSampling.apply, shapes, inputs, atol=1e-4)
    with torch.inference_mode():
        assert _select_cuda_sampler(torch.device(device)).__self__ is TritonSampling


def test_triton_kernel_on_random_inputs_matches_reference():
    pytest.importorskip("triton")
    interpreter = {} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"}  # read when Triton is imported
    program = "from tests.ops.test_deformable import check_triton_kernel; check_triton_kernel()"
    result = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, env=os.environ | interpreter, capture_output=True
    )
    assert result.returncode == 0, result.stderr.decode()


def test_cuda_sampler_with_faulty_kernel_falls_back_to_table(monkeypatch, caplog):
    faulty_module = SimpleNamespace(
        TritonSampling=SimpleNamespace(apply=lambda *inputs: 2 * deformable_attention(*inputs))
    )
    monkeypatch.setitem(sys.modules, "align_det.ops.deformable_triton", faulty_module)
    sample, shapes = _select_cuda_sampler.__wrapped__(torch.device("cpu")), [(3, 4)]
    assert_matches_reference(sample, shapes, make_inputs(0, shapes), atol=1e-10)
    assert "cannot use its Triton kernel" in caplog.text


def test_dot_products_on_cpu_and_accelerator_match_reference(cpu_and_accelerator):
    torch.manual_seed(0)
    gradient, table, index = torch.randn(5, 8), torch.randn(30, 8), torch.randint(30, (20,), dtype=torch.int32)
    bags = torch.arange(5, dtype=torch.int32)
    actual = _compute_dot_products(gradient, table, index, 4 * bags, bags.repeat_interleave(4))
    expected = (gradient.repeat_interleave(4, dim=0) * table[index]).sum(1)
    torch.testing.assert_close(actual, expected)
