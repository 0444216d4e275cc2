"""`torch.compile` for training, with each module verified against eager mode at every new input shape."""

import logging
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from align_det.engine.cuda_graphs import Snapshot, compute_max_relative_error, flatten_tensors, get_input_signature
from align_det.engine.precision import Precision
from align_det.errors import check_choice, get_first_line
from align_det.ops.distributed import disable_collectives
from align_det.ops.host import use_recorder

logger = logging.getLogger(__name__)

EAGER_WARMUP_ITERS = 20
# GraphReplayer captures the CUDA graphs, so no mode enables the compiler's own.
_MODES = {"default": "default", "reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}
# On an H200, compiling took 1 to 4 minutes (longer for dynamic shapes) and saved 3 to 6 ms per image at short side 800.
_AUTO_COMPILE_MIN_PIXELS = 100_000 * 800**2
# Relative errors of (outputs, gradients). In 16 bits, fused kernels round differently, which flips ReLUs.
_TOLERANCES = {"fp32": (1e-3, 0.02), "bf16": (0.1, 0.3), "fp16": (0.1, 0.3)}


def resolve_compile_mode(setting: str | None, device: torch.device, num_images: float, short_side: int) -> str | None:
    """Map `train.compile` to a `torch.compile` mode or None, for a rank with `num_images` left to train on."""
    check_choice("train.compile", setting, [None, "auto", *_MODES])
    if setting == "auto":
        return "default" if device.type == "cuda" and num_images * short_side**2 >= _AUTO_COMPILE_MIN_PIXELS else None
    return None if setting is None else _MODES[setting]


class CompiledModules:
    """Runs `modules` eagerly until `start`, which compiles each with dynamic shapes only if it has seen several."""

    def __init__(self, modules: list[nn.Module], mode: str | None, precision: Precision) -> None:
        self.mode, self.has_started = mode, False
        self.forwards = [_VerifiedForward(module, precision) for module in modules] if mode else []

    def start(self) -> None:
        if self.forwards:
            logger.info("Compiling the model, which takes minutes. Set train.compile=None to disable compilation.")
            self.has_started = True
        for forward in self.forwards:
            dynamic = len(forward.forward_by_signature) > 1
            forward.compiled = _compile_function(forward.eager, self.mode, dynamic=dynamic)
            forward.forward_by_signature.clear()

    @contextmanager
    def patch_forwards(self) -> Iterator[None]:
        """Replace each module's `forward` temporarily, so that evaluating or copying the model stays eager."""
        for forward in self.forwards:
            vars(forward.module)["forward"] = forward
        try:
            yield
        finally:
            for forward in self.forwards:
                del vars(forward.module)["forward"]


def _compile_function(function: Callable[..., Any], mode: str | None, *, dynamic: bool) -> Callable[..., Any]:
    from torch._inductor import config as inductor  # slow to import

    symbolic_shapes: Any = import_module("torch.fx.experimental._config")
    compiled = torch.compile(function, mode=mode, dynamic=dynamic or None)
    for patch in (
        torch._dynamo.config.patch(specialize_float=True),  # otherwise float attributes become CPU tensors
        symbolic_shapes.patch(use_duck_shape=False),  # otherwise sizes that are equal by chance must stay equal
        inductor.patch(fallback_random=True),  # dropout draws the same random numbers as in eager mode
        inductor.patch(layout_optimization=not dynamic),  # fails with dynamic shapes, where a GPU skips it anyway
    ):
        compiled = patch(compiled)
    return compiled


class _VerifiedForward:
    def __init__(self, module: nn.Module, precision: Precision) -> None:
        self.module, self.precision, self.eager = module, precision, module.forward
        self.compiled: Callable[..., Any] | None = None
        self.forward_by_signature: dict[Hashable, Callable[..., Any]] = {}

    def __call__(self, *inputs: Any) -> Any:
        key = get_input_signature(inputs)
        if key not in self.forward_by_signature:
            if self.compiled is not None and (mismatch := self._find_mismatch(self.compiled, inputs)):
                logger.warning("%s falls back to eager mode: %s", type(self.module).__name__, mismatch)
                self.compiled = None
            self.forward_by_signature[key] = self.compiled or self.eager
        return self.forward_by_signature[key](*inputs)

    def _find_mismatch(self, compiled: Callable[..., Any], inputs: tuple[Any, ...]) -> str | None:
        try:
            outputs, gradient = self._run_trial(compiled, inputs)
            eager_outputs, eager_gradient = self._run_trial(self.eager, inputs)
        except Exception as error:  # for example, a missing C++ compiler
            return get_first_line(error)
        output_tolerance, gradient_tolerance = _TOLERANCES[self.precision.name]
        if compute_max_relative_error(outputs, eager_outputs) > output_tolerance:
            return "its compiled outputs differed from the eager ones"
        if compute_max_relative_error([gradient], [eager_gradient]) > gradient_tolerance:
            return "its compiled gradients differed from the eager ones"
        return None

    def _run_trial(self, forward: Callable[..., Any], inputs: tuple[Any, ...]) -> tuple[list[Tensor], Tensor]:
        """Return the outputs and the flat gradient of their summed norms, without side effects or collectives."""
        detached = {id(x): x.detach().requires_grad_(x.requires_grad) for x in flatten_tensors(inputs)}
        inputs = tree_map_only(Tensor, lambda x: detached[id(x)], inputs)  # preserves aliasing between inputs
        leaves = [tensor for tensor in (*detached.values(), *self.module.parameters()) if tensor.requires_grad]
        snapshot = Snapshot(list(self.module.buffers()), self.precision.generator)
        try:
            with use_recorder(None), disable_collectives():
                outputs = [tensor for tensor in flatten_tensors(forward(*inputs)) if tensor.requires_grad]
                with torch.autocast(self.precision.device.type, enabled=False):
                    total_norm = sum(output.float().norm() for output in outputs)
                    gradients = torch.autograd.grad(total_norm, leaves, materialize_grads=True)
        finally:
            snapshot.restore()
        return [output.detach() for output in outputs], torch.cat([x.flatten().float() for x in gradients])
