"""Fault tolerance of a run, with real processes and signals."""

import random
import resource
import shutil
import signal
import time
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from align_det.cli import main
from align_det.engine.trainer import Trainer
from align_det.evaluation import APEvaluator
from tests.helpers import assert_close
from tests.training.processes import TrainingProcess, assert_all_exited
from tests.training.runs import (
    METHODS,
    assert_same_run,
    build_method_args,
    build_train_args,
    get_train_error,
    load_run_checkpoint,
    read_metrics,
    run_training,
)

LONGER = "train.max_iter=14", "train.log_period=1", "train.eval_period=4", "train.checkpointer.period=3"
ENDLESS = "train.max_iter=100000", "train.log_period=1", "train.eval_period=0", "train.checkpointer.period=0"
WORKERS = "dataloader.train.num_workers=2"
TWO_RANKS = "--num-gpus", "2"
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def run(digits, tmp_path_factory):
    return run_training(digits, tmp_path_factory.mktemp("run"), *LONGER)


def run_to_completion(args, log):
    with TrainingProcess(args, log) as training:
        exit_code, output = training.wait_for_exit()
    assert exit_code == 0, output
    return output


@pytest.mark.parametrize(
    ("method", "extra", "num_kills"),
    [
        slow("consistent_teacher", [WORKERS], 2),
        *(slow(method, [], 4) for method in METHODS),
        slow("tood", ["--precision", "fp16"], 2),
        slow("consistent_teacher", [*TWO_RANKS, WORKERS], 2),
    ],
)
def test_resume_after_sigkill_matches_uninterrupted_run(method, extra, num_kills, digits, tmp_path):
    uninterrupted, killed = (build_method_args(method, digits, tmp_path / x, *LONGER, *extra, "--resume") for x in "ab")
    run_to_completion(uninterrupted, tmp_path / "log")
    rng = random.Random(method)
    # These log lines precede an iteration, a checkpoint, or an evaluation and the best checkpoint.
    for line in ["iter 2/", "Evaluating after 4", "iter 9/", "iter 12/"][-num_kills:]:
        with TrainingProcess(killed, tmp_path / "log") as training:
            assert training.wait_for_output(line), training.log.read_text()
            descendants = training.get_descendants()
            time.sleep(rng.uniform(0, 0.06))
        assert_all_exited(descendants)
    assert "Resuming from" in run_to_completion(killed, tmp_path / "log")
    assert_same_run(tmp_path / "b", tmp_path / "a")


@pytest.mark.parametrize(
    ("signum", "extra"),
    [
        (signal.SIGTERM, [WORKERS]),
        (signal.SIGINT, [WORKERS]),
        slow(signal.SIGINT, [*TWO_RANKS, WORKERS]),
        slow(signal.SIGTERM, TWO_RANKS),
    ],
)
def test_train_stop_signal_saves_checkpoint_and_exits(signum, extra, digits, tmp_path):
    with TrainingProcess(build_train_args(digits, tmp_path / "run", *ENDLESS, *extra), tmp_path / "log") as training:
        assert training.wait_for_output("iter 3/")
        descendants = training.get_descendants()
        if WORKERS in extra:
            training.signal_process_group(signum)
        else:
            training.process.terminate()
        exit_code, output = training.wait_for_exit()
    assert exit_code == 128 + signum, output
    assert "Traceback" not in output, output
    assert_all_exited(descendants)
    num_iters = load_run_checkpoint(tmp_path / "run", (tmp_path / "run/last_checkpoint").read_text())["iteration"]
    assert f"after {num_iters} iterations. Pass --resume" in output
    assert f"iter {num_iters}/" in output
    assert f"iter {num_iters + 1}/" not in output


def test_resume_after_failed_evaluation_matches_uninterrupted_run(run, digits, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(APEvaluator, "evaluate", lambda self: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run_training(digits, tmp_path, *LONGER, "train.checkpointer.period=0")
    assert (tmp_path / "last_checkpoint").read_text() == "model_0000003.pth"
    with (tmp_path / "metrics.json").open("a") as stream:
        stream.write('{"iteration": 3, "total_')
    assert_same_run(run_training(digits, tmp_path, *LONGER, "--resume"), run)


@pytest.mark.parametrize("corruption", ["truncated", "bit_flip", "missing"])
def test_resume_corrupt_checkpoint_falls_back_to_previous(run, digits, tmp_path, corruption):
    directory = shutil.copytree(run, tmp_path / "run")
    content = bytearray((directory / "model_final.pth").read_bytes())
    weights = load_run_checkpoint(run)["training"]["model"]["head.class_output.bias"].numpy().tobytes()
    content[content.index(weights)] ^= 1
    (directory / "model_final.pth").write_bytes(content[:-100] if corruption == "truncated" else content)
    if corruption == "missing":
        (directory / "model_final.pth").unlink()
    log = (run_training(digits, directory, *LONGER, "--resume") / "log.txt").read_text()
    assert "model_0000011.pth, after 12 iterations" in log
    assert ("model_final.pth is corrupt, so the run falls back" in log) == (corruption != "missing")
    assert_same_run(directory, run)

    for file in directory.glob("model_[0f]*.pth"):
        file.write_bytes(b"")
    assert "No other checkpoint can be resumed" in get_train_error(
        *build_train_args(digits, directory, *LONGER, "--resume")
    )


def test_checkpoint_pruning_keeps_best_and_newest(run):
    names = {file.name for file in run.glob("*.pth")}
    assert names == {"model_0000008.pth", "model_0000011.pth", "model_final.pth", "model_best.pth"}


def limit_file_size():
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))


def test_checkpoint_write_fails_keeps_previous_files(run, digits, tmp_path):
    directory = shutil.copytree(run, tmp_path / "run")
    before = {file.name: file.read_bytes() for file in directory.glob("*[lt]*") if file.suffix in (".pth", "")}
    longer = build_train_args(digits, directory, *LONGER, "--resume", "train.max_iter=15")
    with TrainingProcess(longer, tmp_path / "log", prepare=limit_file_size) as training:
        exit_code, output = training.wait_for_exit()
    assert exit_code == 1, output
    assert "Traceback" not in output, output
    assert "model_final.pth: cannot be written (File too large). What was saved before is intact." in output
    assert all((directory / name).read_bytes() == content for name, content in before.items())
    assert not list(directory.glob("*.partial"))


def test_train_locked_run_directory_raises_user_error(digits, tmp_path):
    with TrainingProcess(build_train_args(digits, tmp_path / "run", *ENDLESS), tmp_path / "log") as training:
        assert training.wait_for_output("iter 1/")
        assert "another run is using this directory" in get_train_error(
            *build_train_args(digits, tmp_path / "run", "--resume")
        )


def test_resume_immutable_key_changed_raises_user_error(run, digits, tmp_path):
    directory = shutil.copytree(run, tmp_path / "run")
    resume = *LONGER, "--resume", "train.max_iter=16"
    message = get_train_error(*build_train_args(digits, directory, *resume, f"train.init_checkpoint={run}"))
    assert "train.init_checkpoint was  and is now" in message
    assert "total_batch_size was 4 and is now 2" in get_train_error(
        *build_train_args(digits, directory, *resume, "--batch-size", "2")
    )


def test_resume_mutable_key_changed_is_applied_and_logged(run, digits, tmp_path):
    directory = shutil.copytree(run, tmp_path / "run")
    resume = *LONGER, "--resume", "train.max_iter=16"
    log = (run_training(digits, directory, *resume, "optimizer.lr=0", "--image-size", "32") / "log.txt").read_text()
    assert "Changed since the checkpoint: optimizer.lr was 0.002 and is now 0." in log
    assert "have changed, so" in log  # the best metrics were for another image size
    weights = [load_run_checkpoint(x)["training"]["model"]["head.box_output.weight"] for x in (directory, run)]
    assert load_run_checkpoint(directory)["iteration"] == 16
    assert torch.equal(*weights)


def inject_nan_images(monkeypatch, iterations):
    """Replace the images of the given iterations with NaNs, which propagate through the forward pass."""
    compute = Trainer._compute_gradients

    def compute_with_nan(self):
        loaded = self.batch
        if self.iter in iterations:
            nan_batches = tree_map_only(
                Tensor, lambda x: x * torch.nan if x.dtype == torch.uint8 else x, loaded.micro_batches
            )
            self.batch = replace(loaded, micro_batches=nan_batches)
        metrics, self.batch = compute(self), loaded
        return metrics

    monkeypatch.setattr(Trainer, "_compute_gradients", compute_with_nan)


@pytest.mark.parametrize("method", METHODS)
def test_train_one_non_finite_iteration_is_skipped_and_counted(method, digits, tmp_path, monkeypatch):
    inject_nan_images(monkeypatch, [4])
    save_every_iter = "train.checkpointer.period=1", "train.checkpointer.max_to_keep=9", "train.eval_period=0"
    main(["train", *build_method_args(method, digits, tmp_path, *save_every_iter)])
    before, after = (load_run_checkpoint(tmp_path, f"model_000000{iteration}.pth") for iteration in (3, 4))
    for key, tensor in before["training"].get("model", before["model"]).items():
        if tensor.is_floating_point() and not key.startswith("teacher."):
            assert torch.equal(after["training"].get("model", after["model"])[key], tensor), key
    assert_close(after["training"]["optimizer"], before["training"]["optimizer"])
    assert all(tensor.isfinite().all() for tensor in load_run_checkpoint(tmp_path)["model"].values())
    assert read_metrics(tmp_path)[-1]["skipped_steps"] == 1
    assert "Skipped 1 of the last 2 iterations. At iteration 5," in (tmp_path / "log.txt").read_text()


@pytest.mark.parametrize(
    ("method", "loss_name"), [("ota", "loss_cls"), ("rank_detr", "loss_class"), ("augfpn_rcnn", "loss_cls")]
)
def test_train_diverged_error_names_iteration_loss_and_images(method, loss_name, digits, tmp_path, monkeypatch):
    inject_nan_images(monkeypatch, range(2, 99))
    message = get_train_error(*build_method_args(method, digits, tmp_path, "train.max_iter=30", "train.eval_period=0"))
    assert "Training diverged: every iteration since iteration 3 was skipped" in message
    assert all(fragment in message for fragment in (loss_name, f"{digits}/train/", "Lower optimizer.lr"))


def test_train_out_of_memory_suggests_micro_batch_size(digits, tmp_path, monkeypatch):
    monkeypatch.setattr(Trainer, "_compute_gradients", lambda self: torch.empty(2**60, dtype=torch.uint8))
    assert "Out of memory. Lower train.micro_batch_size" in get_train_error(*build_train_args(digits, tmp_path))


def test_micro_batches_fixed_normalizer_match_full_batch_gradients(digits, tmp_path):
    per_image = "model.assigner._target_=align_det.assignment.ATSSAssigner", "model.backbone.bottom_up.norm=FrozenBN"
    fixed = "model.criterion.normalizer={_target_: align_det.losses.Normalizer, momentum: 1.0}"
    overrides = *per_image, fixed, "model.criterion.balance_objects=False", "train.max_iter=1"
    runs = [run_training(digits, tmp_path / str(n), *overrides, f"train.micro_batch_size={n}") for n in (4, 1)]
    expected, accumulated = (
        [x["exp_avg"] for x in load_run_checkpoint(directory)["training"]["optimizer"].values()] for directory in runs
    )
    assert_close(accumulated, expected, atol=1e-6)


@pytest.mark.slow
def test_train_rank_killed_terminates_all_ranks(digits, tmp_path):
    with TrainingProcess(
        build_train_args(digits, tmp_path / "run", *ENDLESS, *TWO_RANKS, WORKERS), tmp_path / "log"
    ) as training:
        assert training.wait_for_output("iter 3/")
        descendants = training.get_descendants()
        ranks = [x for x in descendants if x.ppid() == training.process.pid and x.children()]
        assert len(ranks) == 2
        ranks[1].kill()
        exit_code, output = training.wait_for_exit()
    assert exit_code == 1
    assert "was killed by SIGKILL; all ranks exited" in output
    assert_all_exited(descendants)
