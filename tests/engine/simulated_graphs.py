"""CUDA graphs simulated on a CPU: a capture records operators with their tensors, and freezes every Python value."""

from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from align_det.engine.cuda_graphs import flatten_tensors

aten = torch.ops.aten


def causes_sync(operation, args):
    if operation.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags))


def alias_tensors(tree):
    return tree_map_only(Tensor, Tensor.detach, tree)


def find_mutated_tensors(operation, args, kwargs):
    if "batch_norm" in operation.name():  # its schema does not mark the running statistics as mutated
        return flatten_tensors(args)
    named = dict(zip((x.name for x in operation._schema.arguments), args, strict=False)) | kwargs
    return flatten_tensors(
        [named.get(x.name) for x in operation._schema.arguments if x.alias_info and x.alias_info.is_write]
    )


class SimulatedGraphBackend(TorchDispatchMode):
    """Runs the operators during capture to infer shapes, and restores the mutated tensors afterwards."""

    generator = torch.default_generator

    def __init__(self):
        super().__init__()
        self.num_captures, self.recorded_ops = 0, None

    def use_side_stream(self):
        return nullcontext()

    @contextmanager
    def capture_context(self):
        self.num_captures += 1
        self.overwritten, random_state = [], self.generator.get_state()
        try:
            with self:
                yield
        finally:
            for tensor, values in reversed(self.overwritten):
                tensor.copy_(values)
            self.generator.set_state(random_state)
            self.recorded_ops = self.overwritten = None

    def capture_begin(self):
        self.recorded_ops = []

    def capture_end(self):
        recorded_ops, self.recorded_ops = self.recorded_ops, None
        return partial(self.replay, recorded_ops)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if self.recorded_ops is None or operation.namespace == "profiler":
            return operation(*args, **kwargs)
        if causes_sync(operation, args) or operation is aten.lift_fresh.default or "c10d" in operation.name():
            raise RuntimeError(f"{operation} is not permitted during a capture")
        if torch.Tag.inplace_view in operation.tags:
            return operation(*args, **kwargs)
        self.overwritten += [(x.detach(), x.detach().clone()) for x in find_mutated_tensors(operation, args, kwargs)]
        result = operation(*args, **kwargs)
        if not (operation.is_view and all(torch._C._is_alias_of(x, args[0]) for x in flatten_tensors(result))):
            self.recorded_ops.append((operation, *alias_tensors((args, kwargs, flatten_tensors(result)))))
        return result

    @staticmethod
    @torch.no_grad()
    def replay(recorded_ops):
        for operation, args, kwargs, outputs in recorded_ops:
            for output, values in zip(outputs, flatten_tensors(operation(*args, **kwargs)), strict=True):
                if output.data_ptr() != values.data_ptr():
                    output.copy_(values)
