"""A fake accelerator: its tensors hold CPU values, report a "meta" device, and raise when mixed with CPU tensors."""

from contextlib import contextmanager

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

from align_det.engine.cuda_graphs import flatten_tensors

DEVICE = torch.device("meta", 1)  # a distinct index, so that caches distinguish it from the real meta device
CPU = torch.device("cpu")
aten = torch.ops.aten
_CROSS_DEVICE_OPS = (aten._to_copy, aten.to, aten.copy_)
_INDEXING_OPS = (aten.index, aten.index_put, aten.index_put_)  # CUDA accepts indices on either device


class FakeDeviceTensor(Tensor):
    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = Tensor._make_wrapper_subclass(cls, values.shape, device=DEVICE, **layout)
        tensor.cpu_tensor = values
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _run_on_cpu(operation, args, kwargs or {})

    def tolist(self):
        return self.cpu_tensor.tolist()

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy


def _run_on_cpu(operation, args, kwargs):
    operands = flatten_tensors([args, kwargs])
    has_device_operand = any(isinstance(x, FakeDeviceTensor) for x in operands)
    if has_device_operand and operation.overloadpacket not in _CROSS_DEVICE_OPS:
        checked = flatten_tensors([args[0], args[2:]]) if operation.overloadpacket in _INDEXING_OPS else operands
        assert all(isinstance(x, FakeDeviceTensor) or not x.dim() for x in checked), f"{operation} mixes devices"

    cpu_args, cpu_kwargs = tree_map_only(FakeDeviceTensor, lambda x: x.cpu_tensor, (args, kwargs))
    target_device = kwargs.get("device")
    result = operation(*cpu_args, **cpu_kwargs | ({} if target_device is None else {"device": CPU}))
    if operation.overloadpacket is aten.copy_:
        return args[0]
    if not (has_device_operand if target_device is None else target_device == DEVICE):
        return result
    result = tree_map_only(Tensor, FakeDeviceTensor, result)
    return return_and_correct_aliasing(operation, args, kwargs, result) if has_device_operand else result


class _FakeDeviceMode(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _run_on_cpu(operation, args, kwargs or {})


class _TensorLiteralMode(TorchFunctionMode):
    """Creates tensors from Python data on the CPU first, since PyTorch drops the values on a meta device."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is Tensor.new_tensor:
            return torch.tensor(args[1], dtype=args[0].dtype).to(args[0].device)
        is_literal = function in (torch.tensor, torch.as_tensor) and not isinstance(args[0], Tensor)
        if is_literal and kwargs.get("device") == DEVICE:
            return function(*args, **kwargs | {"device": CPU}).to(DEVICE)
        return function(*args, **kwargs)


@contextmanager
def use_fake_device():
    with _TensorLiteralMode(), _FakeDeviceMode():
        yield DEVICE
