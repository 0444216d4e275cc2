"""Training subprocesses that start quickly, by forking from a server that has preloaded the imports."""

import multiprocessing
import os
import sys
import time
from pathlib import Path

import psutil

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["align_det.training.job", "torch.utils.tensorboard", "torch._dynamo"])


def _run_train_command(args, log, prepare):
    from align_det.cli import main

    os.setsid()
    multiprocessing.current_process()._config["daemon"] = False
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream.fileno())
    if prepare:
        prepare()
    main(["train", *args])


class TrainingProcess:
    """A training command that leads its own process group, like a shell job."""

    def __init__(self, args, log, prepare=None):
        self.log = Path(log)
        self.log.write_text("")
        self.process = _CONTEXT.Process(target=_run_train_command, args=(args, str(log), prepare), daemon=True)
        self.process.start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.join()

    def wait_for_output(self, text):
        """Wait until the log contains `text`. Return False if the process exits first."""
        deadline = time.monotonic() + 200
        while self.process.is_alive() and text not in self.log.read_text():
            assert time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.002)
        return text in self.log.read_text()

    def get_descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def signal_process_group(self, signum):
        os.killpg(self.process.pid, signum)

    def wait_for_exit(self):
        self.process.join(200)
        return self.process.exitcode, self.log.read_text()


def assert_all_exited(processes):
    def is_running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 20
    while any(map(is_running, processes)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
