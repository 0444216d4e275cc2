"""Single- and multi-machine launch on GPUs or CPUs, and graceful handling of SIGINT and SIGTERM."""

import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.queues import SimpleQueue

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from detectron2.utils import comm
from detectron2.utils.serialize import PicklableWrapper

from align_det.engine.precision import resolve_device
from align_det.errors import TrainingInterrupted, UserError
from align_det.utils.memory import keep_freed_memory

MainFn = Callable[[torch.device], None]
OUT_OF_MEMORY_HINT = "Lower train.micro_batch_size to accumulate gradients over the same batch, or lower --image-size."
_TIMEOUT = timedelta(minutes=30)  # as in Detectron2. The other ranks wait while one compiles or evaluates on COCO
_GRACE_SECONDS = 2  # for the other ranks to exit after one has failed


@contextmanager
def handle_stop_signals(handler: Callable[[int], None]) -> Iterator[None]:
    """Call `handler(signum)` on SIGINT and SIGTERM. Outside the main thread, this has no effect."""
    signums = [signal.SIGINT, signal.SIGTERM] if threading.current_thread() is threading.main_thread() else []
    signums = [signum for signum in signums if signal.getsignal(signum) is not None]  # C handlers cannot be restored
    previous = {signum: signal.signal(signum, lambda received, frame: handler(received)) for signum in signums}
    try:
        yield
    finally:
        for signum, previous_handler in previous.items():
            signal.signal(signum, previous_handler)


class StopRequest:
    """Defers stop signals until the trainer polls for them between iterations. A second SIGINT raises immediately."""

    def __init__(self) -> None:
        self._received: list[int] = []
        self._is_immediate = False

    def handle_signal(self, signum: int) -> None:
        self._received.append(signum)
        if self._is_immediate or self._received.count(signal.SIGINT) > 1:
            raise TrainingInterrupted(signum)

    def get_pending_signal(self) -> int:
        """Return the signal that any rank has received, or 0. Every rank must call it; it needs no device sync."""
        return max(comm.all_gather(self._received[0] if self._received else 0))

    @contextmanager
    def interrupt_immediately(self) -> Iterator[None]:
        """Raise on the first signal, for long work directly after a checkpoint, where stopping loses no progress."""
        self._is_immediate = True
        try:
            if self._received:
                raise TrainingInterrupted(self._received[0])
            yield
        finally:
            self._is_immediate = False


@dataclass(frozen=True)
class LaunchConfig:
    ranks_per_machine: int = 1
    num_machines: int = 1
    machine_rank: int = 0
    dist_url: str = "auto"

    def __post_init__(self) -> None:
        if self.ranks_per_machine < 1 or not 0 <= self.machine_rank < self.num_machines:
            raise UserError("--num-gpus must be at least 1, and --machine-rank from 0 to --num-machines minus 1.")
        if self.num_machines > 1 and self.dist_url == "auto":
            raise UserError(
                f"--dist-url=auto requires --num-machines=1, got {self.num_machines}. "
                "Pass --dist-url tcp://RANK0_HOST:PORT on every machine."
            )

    @property
    def world_size(self) -> int:
        return self.ranks_per_machine * self.num_machines


def launch(main: MainFn, device_name: str, config: LaunchConfig) -> None:
    """Call `main(device)` on every rank. Under torchrun, the environment replaces `config` and nothing is spawned."""
    if dist.is_torchelastic_launched():
        local_size, world_size, rank = (int(os.environ[name]) for name in ("LOCAL_WORLD_SIZE", "WORLD_SIZE", "RANK"))
        config = LaunchConfig(local_size, world_size // local_size, rank // local_size, "env://")
        _run_rank(rank % local_size, main, resolve_device(device_name, local_size), config)
        return

    device = resolve_device(device_name, config.ranks_per_machine)
    if config.world_size == 1:
        with torch.cuda.device(device if device.type == "cuda" and device.index is not None else -1):
            main(device)
        return

    if config.dist_url == "auto":
        config = LaunchConfig(config.ranks_per_machine, dist_url=f"tcp://127.0.0.1:{find_free_port()}")
    _spawn_ranks(main, device, config)


def find_free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _spawn_ranks(main: MainFn, device: torch.device, config: LaunchConfig) -> None:
    """Spawn this machine's ranks, forward stop signals to them, and kill all of them if one fails."""
    error_queue = mp.get_context("spawn").SimpleQueue()
    # `main` is pickled by value, since a spawned process cannot import a class that a notebook defines.
    arguments = PicklableWrapper(main), device, config, error_queue
    ranks = mp.spawn(_run_spawned_rank, arguments, nprocs=config.ranks_per_machine, join=False)
    spawn_logger = logging.getLogger("torch.multiprocessing.spawn")  # warns about each rank that it terminates
    was_disabled, spawn_logger.disabled = spawn_logger.disabled, True
    received: list[int] = []

    def forward_signal(signum: int) -> None:
        received.append(signum)
        for process in ranks.processes:
            process.terminate()  # SIGTERM: a terminal has already sent them SIGINT, and a second one aborts

    try:
        with handle_stop_signals(forward_signal):
            while not ranks.join(grace_period=_GRACE_SECONDS):
                pass
    except (mp.ProcessExitedException, mp.ProcessRaisedException) as error:
        rank_errors = list(iter(lambda: None if error_queue.empty() else error_queue.get(), None))
        if user_error := next((x for x in rank_errors if isinstance(x, UserError)), None):
            raise user_error from None
        if received or rank_errors:
            raise (TrainingInterrupted(received[0]) if received else rank_errors[0]) from None
        if name := getattr(error, "signal_name", None):
            hint = f" This often means out of memory. {OUT_OF_MEMORY_HINT}" if name == "SIGKILL" else ""
            raise UserError(f"Local rank {error.error_index} was killed by {name}; all ranks exited.{hint}") from None
        raise
    finally:
        spawn_logger.disabled = was_disabled
        for process in ranks.processes:
            process.kill()


def _run_spawned_rank(rank: int, main: MainFn, device: torch.device, config: LaunchConfig, errors: SimpleQueue) -> None:
    mp._prctl_pr_set_pdeathsig(signal.SIGKILL)  # type: ignore[attr-defined]
    keep_freed_memory()
    torch.set_num_threads(max(1, torch.get_num_threads() // config.ranks_per_machine))
    try:
        _run_rank(rank, main, device, config)
    except (UserError, KeyboardInterrupt) as error:  # the parent raises it once, however many ranks fail
        signum = getattr(error, "signum", signal.SIGINT)
        errors.put(TrainingInterrupted(signum) if isinstance(error, KeyboardInterrupt) else UserError(str(error)))
        sys.exit(1)


def _run_rank(local_rank: int, main: MainFn, device: torch.device, config: LaunchConfig) -> None:
    if device.type == "cuda":
        device = torch.device("cuda", (device.index or 0) + local_rank)
        torch.cuda.set_device(device)
    rank = config.machine_rank * config.ranks_per_machine + local_rank
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, config.dist_url, _TIMEOUT, world_size=config.world_size, rank=rank)
    _create_local_group(config.ranks_per_machine)
    main(device)
    comm.synchronize()
    dist.destroy_process_group()


def _create_local_group(ranks_per_machine: int) -> None:
    if hasattr(comm, "create_local_process_group"):  # Detectron2's main branch
        comm.create_local_process_group(ranks_per_machine)
    else:
        comm._LOCAL_PROCESS_GROUP, _ = dist.new_subgroups(ranks_per_machine)
