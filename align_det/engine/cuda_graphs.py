"""CUDA graph capture and replay, with one graph per input shape and phase, each verified against eager mode."""

import logging
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from align_det.batch import to_device
from align_det.errors import get_first_line
from align_det.ops.host import use_recorder
from align_det.utils.memory import disable_gc

logger = logging.getLogger(__name__)

Program = Callable[..., Any]
Inputs = tuple[Any, ...]

_MAX_GRAPHS = 128  # further shapes run eagerly
_VERIFY_PERIOD = 2000  # replays between parity checks, which detect a captured Python value that has since changed
_OUTPUT_TOLERANCE = 1e-3  # the forward pass is almost deterministic
_STATE_TOLERANCE = 0.05  # the backward pass sums in nondeterministic order, and 16-bit rounding amplifies that


class GraphBackend(Protocol):
    """Records the kernels between `capture_begin` and `capture_end`, with their addresses, without running them."""

    generator: torch.Generator  # the device's RNG

    def use_side_stream(self) -> AbstractContextManager:
        """Wrap a capture and the eager warm-up before it, which allocates the libraries' workspaces."""

    def capture_context(self) -> AbstractContextManager:
        """Wrap the capture of all segments of one program. Inside it, a host-device sync raises."""

    def capture_begin(self) -> None: ...

    def capture_end(self) -> Callable[[], None]:
        """Return the function that replays the segment."""


class CudaGraphBackend:
    """Captures all graphs in one memory pool, which is safe because outputs are cloned before the next replay."""

    def __init__(self, device: torch.device) -> None:
        self.stream, self.pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        self.generator = torch.cuda.default_generators[self.stream.device.index]
        self._current_graph: torch.cuda.CUDAGraph | None = None

    @contextmanager
    def use_side_stream(self) -> Iterator[None]:
        main_stream = torch.cuda.current_stream()
        self.stream.wait_stream(main_stream)
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            main_stream.wait_stream(self.stream)

    @contextmanager
    def capture_context(self) -> Iterator[None]:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # the graph pool cannot reuse blocks that the eager warm-up left cached
        sync_mode, random_state = torch.cuda.get_sync_debug_mode(), self.generator.clone_state()
        # Garbage collection could free another graph, which is illegal during capture. Empty segments cause warnings.
        with disable_gc(), warnings.catch_warnings(action="ignore"):
            # PyTorch then raises on a sync before CUDA sees it. CUDA's own error would corrupt the capture state.
            torch.cuda.set_sync_debug_mode("error")
            try:
                yield
            except Exception:
                self._abort_capture(random_state)
                raise
            finally:
                torch.cuda.set_sync_debug_mode(sync_mode)

    def capture_begin(self) -> None:
        self._current_graph = torch.cuda.CUDAGraph()
        # Other threads call CUDA concurrently: the DataLoader's pins memory, and NCCL's polls events.
        self._current_graph.capture_begin(self.pool, capture_error_mode="thread_local")

    def capture_end(self) -> Callable[[], None]:
        graph, self._current_graph = self._current_graph, None
        assert graph is not None
        graph.capture_end()
        return graph.replay

    def _abort_capture(self, random_state: torch.Generator) -> None:
        if self._current_graph is not None:
            with suppress(RuntimeError):
                self.capture_end()
        self.generator.graphsafe_set_state(random_state)  # a failed capture leaves the generator in capture mode


def build_graph_backend(device: torch.device) -> GraphBackend | None:
    return CudaGraphBackend(device) if device.type == "cuda" else None


def flatten_tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def clone_tensors(tree: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), tree)


def get_input_signature(tree: Any) -> Hashable:
    """Return a cache key with every property of the inputs that a captured or compiled program specializes on."""

    def describe_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.shape, leaf.dtype, leaf.requires_grad
        return leaf if isinstance(leaf, int | float | str) else type(leaf)

    leaves, spec = tree_flatten(tree)
    return repr(spec), *map(describe_leaf, leaves)


@torch.no_grad()
def compute_max_relative_error(actual: Iterable[Tensor], expected: Iterable[Tensor]) -> float:
    """Return the maximum over pairs of |actual - expected| / |expected|. Non-finite elements count as 0."""
    errors = []
    for pair in zip(actual, expected, strict=True):
        value, reference = (tensor.double().nan_to_num(0, 0, 0) for tensor in pair)
        errors.append((value - reference).norm() / reference.norm().clamp(min=1e-30))
    return torch.stack(errors).max().item() if errors else 0.0


class Snapshot:
    """A restorable copy of the values of `tensors` and the state of `generator`."""

    def __init__(self, tensors: Sequence[Tensor], generator: torch.Generator) -> None:
        self.tensors, self.values = tensors, clone_tensors(list(tensors))
        self.generator, self.random_state = generator, generator.get_state()

    def restore(self) -> None:
        for tensor, value in zip(self.tensors, self.values, strict=True):
            tensor.data.copy_(value)  # bypasses the version counter: a pending backward pass may have saved `tensor`
        self.generator.set_state(self.random_state)

    def compute_deltas(self, new_values: Iterable[Tensor]) -> Iterator[Tensor]:
        return (new.detach() - old for new, old in zip(new_values, self.values, strict=True))


@dataclass(frozen=True)
class HostCall:
    function: Callable[..., Any]
    arguments: Inputs
    result: Any
    random_state: Any = None  # in a HostCallLog: the RNG state after the call


class HostCallLog:
    """Runs and logs the `on_host` calls of an eager run, starting with the results of `cached_calls`.

    Capture and verification reuse the logged results, so every rank runs each collective exactly once per iteration.
    """

    def __init__(self, generator: torch.Generator, cached_calls: Iterable[HostCall] = ()) -> None:
        self.generator, self._cached_calls = generator, iter(cached_calls)
        self.calls: list[HostCall] = []

    def call_host_function(self, function: Callable[..., Any], arguments: Inputs) -> Any:
        call = next(self._cached_calls, None)
        if call is None:
            with use_recorder(None):
                result = function(*arguments)
            call = HostCall(function, clone_tensors(arguments), result, self.generator.get_state())
        self.calls.append(call)
        return clone_tensors(call.result)

    def retain_constant(self, constant: Any) -> None:
        pass


class CapturedGraph:
    """A program as graph segments separated by host calls, with static buffers for its inputs, calls and outputs.

    The capture changes no device state. It requires `log`, from an eager run of `program` on the same `inputs`.
    """

    def __init__(self, graphs: GraphBackend, program: Program, inputs: Inputs, log: HostCallLog) -> None:
        self._graphs, self._logged_calls = graphs, iter(log.calls)
        self.inputs = clone_tensors(inputs)
        self.segments: list[Callable[[], None]] = []
        self.calls: list[HostCall] = []  # one after each segment except the last
        self._constants: list[Any] = []
        with graphs.capture_context(), use_recorder(self):
            graphs.capture_begin()
            self.outputs = program(*self.inputs)
            self.segments.append(graphs.capture_end())
        del self._logged_calls

    def call_host_function(self, function: Callable[..., Any], arguments: Inputs) -> Any:
        self.segments.append(self._graphs.capture_end())
        result = clone_tensors(next(self._logged_calls).result)
        self.calls.append(HostCall(function, tree_map_only(Tensor, Tensor.detach, arguments), result))
        self._graphs.capture_begin()
        return tree_map_only(Tensor, Tensor.detach, result)  # aliases, so that autograd leaves the buffers unchanged

    def retain_constant(self, constant: Any) -> None:
        self._constants.append(constant)

    def replay(self, inputs: Inputs) -> Any:
        """Replay on `inputs`, which may be on the host, and return a copy of the outputs."""
        for call in self._replay_segments(inputs):
            _copy_into(call.result, call.function(*call.arguments))
        return clone_tensors(self.outputs)

    def replay_from_log(self, log: HostCallLog, inputs: Inputs) -> tuple[Any, list[Any]]:
        """Replay with the host call results in `log`, and return the outputs and each host call's arguments."""
        arguments = []
        for call, logged_call in zip(self._replay_segments(inputs), log.calls, strict=True):
            arguments.append(clone_tensors(call.arguments))
            _copy_into(call.result, logged_call.result)
            log.generator.set_state(logged_call.random_state)
        return clone_tensors(self.outputs), arguments

    def _replay_segments(self, inputs: Inputs) -> Iterator[HostCall]:
        _copy_into(self.inputs, inputs)
        for replay_segment, call in zip(self.segments, self.calls, strict=False):
            replay_segment()
            yield call
        self.segments[-1]()


def _copy_into(buffers: Any, values: Any) -> None:
    for buffer, value in zip(flatten_tensors(buffers), flatten_tensors(values), strict=True):
        if buffer.shape != value.shape:
            raise ValueError(f"an on_host function returned shape {list(value.shape)}, expected {list(buffer.shape)}")
        buffer.copy_(value, non_blocking=True)


@dataclass
class _CacheEntry:
    graph: CapturedGraph
    is_recaptured: bool
    replays_left: int = 0  # until the next parity check


class GraphReplayer:
    """Runs programs from captured graphs, or eagerly if `graphs` is None.

    The first call with a new input shape and phase runs eagerly and is then captured. The second runs both eagerly and
    from the graph, and the results must match. Later calls only replay. Any failure disables replay, with a warning.
    """

    def __init__(self, graphs: GraphBackend | None, device: torch.device, subject: str = "Training") -> None:
        self.graphs, self.device, self.subject = graphs, device, subject
        self.num_replays = 0
        self._entries: dict[Hashable, _CacheEntry] = {}

    def run(self, program: Program, inputs: Inputs, state: Callable[[], list[Tensor]], phase: Hashable = ()) -> Any:
        """Run `program(*inputs)` on the device. It must detach its outputs, and modify only `state()`, in place."""
        if self.graphs is None:
            return program(*to_device(inputs, self.device))
        key = program, phase, get_input_signature(inputs)
        entry = self._entries.get(key)
        if entry is not None and entry.replays_left:
            entry.replays_left -= 1
            self.num_replays += 1
            return entry.graph.replay(inputs)
        del entry  # so that `fall_back_to_eager` can free its memory

        inputs = to_device(inputs, self.device)
        with self.graphs.use_side_stream():
            before = Snapshot(state(), self.graphs.generator)
            outputs, log = self._run_eagerly(program, inputs, before)
            if self.graphs is not None:
                try:
                    self._verify_or_capture(self.graphs, key, program, inputs, outputs, log, before)
                except Exception as error:  # a custom module can raise anything
                    self.fall_back_to_eager(get_first_line(error))
            return outputs

    def fall_back_to_eager(self, reason: str) -> None:
        if self.graphs is not None:
            message = "%s will not replay from CUDA graphs, and may be slower: %s. See docs/training.md."
            logger.warning(message, self.subject, reason.rstrip("."))
        self.graphs = None
        self._entries.clear()

    def _run_eagerly(self, program: Program, inputs: Inputs, before: Snapshot) -> tuple[Any, HostCallLog]:
        log = HostCallLog(before.generator)
        try:
            with use_recorder(log):
                return program(*inputs), log
        except torch.OutOfMemoryError:
            if not self._entries:
                raise
        self.fall_back_to_eager("the device has too little memory for both the graphs and an eager iteration")
        before.restore()
        with use_recorder(HostCallLog(before.generator, cached_calls=log.calls)):
            return program(*inputs), log

    def _verify_or_capture(
        self,
        graphs: GraphBackend,
        key: Hashable,
        program: Program,
        inputs: Inputs,
        outputs: Any,
        log: HostCallLog,
        before: Snapshot,
    ) -> None:
        entry = self._entries.get(key)
        if entry is None:
            if len(self._entries) < _MAX_GRAPHS:
                self._entries[key] = _CacheEntry(CapturedGraph(graphs, program, inputs, log), is_recaptured=False)
        elif not _are_finite([*before.values, *before.tensors]):
            return  # a skipped iteration cannot verify the graph
        elif _replay_matches_eager(entry.graph, inputs, outputs, log, before):
            entry.replays_left, entry.is_recaptured = _VERIFY_PERIOD, False
        elif entry.is_recaptured:
            raise ValueError("the replayed results differed from the eager ones, so a module depends on a Python value")
        else:  # a captured value may have changed only once, for example after a recompilation with dynamic shapes
            self._entries[key] = _CacheEntry(CapturedGraph(graphs, program, inputs, log), is_recaptured=True)


def _replay_matches_eager(
    graph: CapturedGraph, inputs: Inputs, outputs: Any, log: HostCallLog, before: Snapshot
) -> bool:
    """Replay from the state `before`, compare with the eager run that followed it, and restore that run's state."""
    after = Snapshot(before.tensors, before.generator)
    before.restore()
    try:
        replayed = graph.replay_from_log(log, inputs)
        replayed_deltas, eager_deltas = before.compute_deltas(before.tensors), before.compute_deltas(after.values)
        state_error = compute_max_relative_error(replayed_deltas, eager_deltas)
    finally:
        after.restore()
    expected = [outputs, [call.arguments for call in log.calls]]
    output_error = compute_max_relative_error(flatten_tensors(replayed), flatten_tensors(expected))
    return output_error <= _OUTPUT_TOLERANCE and state_error <= _STATE_TOLERANCE


def _are_finite(tensors: list[Tensor]) -> bool:
    return not tensors or bool(torch.stack([tensor.isfinite().all() for tensor in tensors]).all())
