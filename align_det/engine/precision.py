"""Selection of the device and the floating-point precision."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from align_det.errors import UserError, check_choice

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_MATMUL_OPS = {
    getattr(torch.ops.aten, name) for name in ("convolution", "convolution_backward", "mm", "bmm", "addmm", "baddbmm")
}


def resolve_device(name: str, num_ranks: int = 1) -> torch.device:
    """Parse `train.device`, and check that this machine has `num_ranks` GPUs from that device's index on."""
    if name == "auto":
        # Distributed training uses GPUs unless the CPU is requested explicitly.
        name = "cuda" if torch.cuda.is_available() or num_ranks > 1 else "cpu"
    check_choice("The device", str(name).partition(":")[0], ["auto", "cpu", "cuda"])
    try:
        device = torch.device(name)
    except RuntimeError:
        raise UserError(f"The device is {name!r}. Give one index, as in cuda:2; --num-gpus counts from it.") from None
    first_index, num_gpus = device.index or 0, torch.cuda.device_count()
    num_required = first_index + num_ranks
    if device.type == "cuda" and num_required > num_gpus:
        build = "" if torch.version.cuda else " (this PyTorch is a CPU build)"
        remedy = f"Pass --num-gpus {num_gpus}" if num_gpus else "Use a machine with GPUs"
        if first_index and num_gpus:
            remedy = f"The run starts at {device}: lower that index or --num-gpus"
        raise UserError(
            f"The run needs {num_required} GPU{'s' * (num_required > 1)}, but PyTorch sees {num_gpus}{build}. "
            f"{remedy}, or use the CPU with train.device=cpu or --device cpu."
        )
    return device


@dataclass(frozen=True)
class Precision:
    device: torch.device
    name: str

    @classmethod
    def resolve(cls, device: torch.device, name: str) -> Self:
        """Resolve "auto" to the narrowest format that `device` supports natively, since emulation is slower."""
        check_choice("The precision", name, ["auto", *_DTYPES])
        if name != "auto":
            return cls(device, name)
        if device.type == "cuda":
            major_version = torch.cuda.get_device_capability(device)[0]
            return cls(device, "bf16" if major_version >= 8 else "fp16" if major_version == 7 else "fp32")
        has_bf16 = torch.cpu._is_avx512_bf16_supported() and torch.backends.mkldnn.is_available()
        return cls(device, "bf16" if has_bf16 else "fp32")

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.name]

    @property
    def generator(self) -> torch.Generator:
        if self.device.type == "cuda":
            return torch.cuda.default_generators[torch.cuda.current_device()]
        return torch.default_generator

    def autocast(self) -> torch.autocast:
        if self.name == "fp32":
            return torch.autocast(self.device.type, enabled=False)
        return torch.autocast(self.device.type, self.dtype)

    def kernel_context(self) -> AbstractContextManager:
        """Return a context for the forward and backward passes that selects this precision's kernels."""
        if self.device.type != "cpu":
            return _disable_tf32() if self.name == "fp32" else nullcontext()
        if self.name == "fp32":
            return nullcontext()
        has_kernels = getattr(torch.ops.mkldnn, f"_is_mkldnn_{self.name}_supported")()
        return nullcontext() if has_kernels else _Float32MatmulMode(self.dtype)


@contextmanager
def _disable_tf32() -> Iterator[None]:
    """Disable TF32, which rounds a float32 convolution's inputs to 10 bits and loses the official detections.

    The kernels read `fp32_precision`. The compiler still reads the older flags, whose getters raise if the two
    interfaces disagree, so those follow unless the host program has already made them disagree.
    """
    cudnn: Any = torch.backends.cudnn
    matmul = torch.backends.cuda.matmul
    previous = {backend: backend.fp32_precision for backend in (cudnn.conv, cudnn.rnn, matmul)}
    if previous[matmul] == torch.backends.fp32_precision:  # type: ignore[attr-defined]
        previous[matmul] = "none"  # inherited from the global setting
    with ExitStack() as restore:
        for backend, value in previous.items():
            restore.callback(setattr, backend, "fp32_precision", value)
        with suppress(RuntimeError):
            restore.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = False
        with suppress(RuntimeError):
            if (level := torch.get_float32_matmul_precision()) != "highest":
                restore.callback(torch.set_float32_matmul_precision, level)
                torch.set_float32_matmul_precision("highest")
        for backend in previous:
            backend.fp32_precision = "ieee"
        yield


class _Float32MatmulMode(TorchDispatchMode):
    """Runs 16-bit matmuls and convolutions in float32 and rounds the result, as native 16-bit hardware does.

    On a CPU without 16-bit kernels, PyTorch's own fallback makes an iteration 25 times slower.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation.overloadpacket not in _MATMUL_OPS or args[0].dtype != self.dtype:
            return operation(*args, **kwargs or {})
        result = operation(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **kwargs or {})
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(self.dtype), result)
