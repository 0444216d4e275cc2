"""Two machines on loopback, each with its own run directory."""

import shutil

import pytest
import torch
from detectron2.layers import NaiveSyncBatchNorm

from align_det.engine.launch import find_free_port
from align_det.modeling import build_resnet
from tests.training.processes import TrainingProcess
from tests.training.runs import build_method_args, build_train_args, load_run_checkpoint, run_training

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def finished_run(digits, tmp_path_factory):
    return run_training(digits, tmp_path_factory.mktemp("run"), "train.max_iter=2")


@pytest.fixture
def directories(finished_run, tmp_path):
    return [shutil.copytree(finished_run, tmp_path / f"machine_{rank}") for rank in range(2)]


def resume_on_machines(data, directories):
    """Return each machine's exit code and output."""
    launch_args = "--num-machines", "2", "--dist-url", f"tcp://127.0.0.1:{find_free_port()}"

    def start_machine(rank):
        options = "--resume", "--machine-rank", str(rank), *launch_args, "train.max_iter=3"
        return TrainingProcess(
            build_train_args(data, directories[rank], *options), directories[rank].with_suffix(".log")
        )

    with start_machine(0) as first, start_machine(1) as second:
        return first.wait_for_exit(), second.wait_for_exit()


def test_resume_machine_without_checkpoint_stops_both(digits, directories):
    shutil.rmtree(directories[1])
    for exit_code, output in resume_on_machines(digits, directories):
        assert exit_code == 1
        assert "different states (iteration: 2 on rank 0, 0 on rank 1)" in output


def test_resume_different_weights_at_same_iteration_stops_both(digits, directories):
    content = load_run_checkpoint(directories[1])
    next(iter(content["model"].values())).add_(1)
    torch.save(content, directories[1] / "model_final.pth")
    for exit_code, output in resume_on_machines(digits, directories):
        assert exit_code == 1
        assert "different states (weight checksum" in output


def test_resume_corrupt_checkpoint_on_one_machine_stops_both(digits, directories):
    (directories[1] / "model_final.pth").write_bytes(b"x")
    for exit_code, output in resume_on_machines(digits, directories):
        assert exit_code == 1
        assert "machine_1/model_final.pth: cannot be read" in output


def test_resume_identical_copies_continues_training(digits, directories):
    assert [exit_code for exit_code, _ in resume_on_machines(digits, directories)] == [0, 0]
    assert load_run_checkpoint(directories[0])["iteration"] == 3


def build_sync_resnet(**options):
    """PyTorch's SyncBatchNorm needs a GPU, so this uses Detectron2's."""
    resnet = build_resnet(**options)
    for module in resnet.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.__class__ = NaiveSyncBatchNorm
            module._stats_mode = ""
    return resnet


def train_teacher_with_sync_batch_norm(data, tmp_path, *overrides):
    """Return the exit code and the output of a run on two ranks, with six images per iteration."""
    options = (
        "--num-gpus",
        "2",
        f"model.detector.backbone.bottom_up._target_={__name__}.build_sync_resnet",
        "train.max_iter=4",
    )
    args = build_method_args("consistent_teacher", data, tmp_path / "run", *options, *overrides)
    with TrainingProcess(args, tmp_path / "log.txt") as training:
        return training.wait_for_exit()


UNEVEN = "--batch-size", "3", "dataloader.train.unlabeled_batch_size=3"
EVEN = "--batch-size", "4", "dataloader.train.unlabeled_batch_size=2"


def test_sync_batch_norm_with_micro_batches_on_uneven_ranks_is_refused(digits, tmp_path):
    exit_code, output = train_teacher_with_sync_batch_norm(digits, tmp_path, *UNEVEN, "train.micro_batch_size=1")
    assert exit_code == 1
    assert "SyncBN cannot be combined with train.micro_batch_size" in output
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("overrides", [UNEVEN, (*EVEN, "train.micro_batch_size=2")], ids=["uneven", "micro_batches"])
def test_sync_batch_norm_with_equal_forward_passes_trains(overrides, digits, tmp_path):
    exit_code, output = train_teacher_with_sync_batch_norm(digits, tmp_path, *overrides)
    assert exit_code == 0, output
