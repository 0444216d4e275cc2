"""Short training runs through the command line: each recipe, a kill and resume, and two ranks."""

import math
import os
import signal
import subprocess
import sys
from pathlib import Path

import torch
from detectron2.engine import HookBase
from detectron2.utils import comm

import align_det
from align_det.cli import main
from align_det.engine.launch import find_free_port
from benchmarks.check_gpu.workspace import DEFAULT_NETWORKS, Workspace, require

_CAFFE_STYLE = ["model.input_format=RGB", "model.pixel_std=[57.0, 57.0, 57.0]"]  # as the random weights expect
RECIPES = {
    "Rank-DETR": ["rank_detr_R50_12ep"],
    "Consistent-Teacher": [
        "consistent_teacher_R50_10pct",
        "dataloader.labeled_percent=50",
        "dataloader.train.unlabeled_batch_size=2",
        "model.burn_in=0.5",
        "model.detector.postprocessor.score_threshold=0",  # so that a weak teacher gives pseudo-labels
    ],
    "Default recipe": ["finetune/best"],
    "AugFPN": ["augfpn_retinanet_R50_1x"],
    "TOOD": ["tood_R50_1x"],
    "OTA": ["ota_fcos_R50_1x", *_CAFFE_STYLE],
}
_REPLAYED_FRACTION = "check/replayed_fraction"
_MIN_REPLAYED_FRACTION = 0.5  # each new shape and phase takes two eager passes
_MAX_AP_DIFFERENCE = 0.5
_RESUME_TOLERANCE = 0.01  # relative, for the loss; a GPU's backward pass is not deterministic


class MonitorHook(HookBase):
    """Fail a run that falls back to eager mode or whose ranks' weights diverge, and log the replayed fraction."""

    allows_replay = True

    def after_step(self) -> None:
        trainer = self.trainer
        if trainer.precision.device.type == "cuda":
            require(trainer.replayer.graphs is not None, f"fell back to eager mode at iteration {trainer.iter}")
        if trainer.iter + 1 == trainer.max_iter:
            num_passes = 2 * (trainer.max_iter - trainer.start_iter)  # forward and backward, and the optimizer step
            fraction = trainer.replayer.num_replays / num_passes
            trainer.storage.put_scalar(_REPLAYED_FRACTION, fraction, smoothing_hint=False)
            checksum = sum(parameter.detach().double().sum() for parameter in trainer.model.parameters()).item()
            require(len(set(comm.all_gather(checksum))) == 1, "the ranks' weights differ, or are not finite")


class KillHook(HookBase):
    """Send SIGKILL to a run that was not resumed, before `iteration`."""

    allows_replay = True

    def __init__(self, iteration: int) -> None:
        self.iteration = iteration

    def before_step(self) -> None:
        if self.trainer.start_iter == 0 and self.trainer.iter == self.iteration:
            os.kill(os.getpid(), signal.SIGKILL)


def check_recipe(workspace: Workspace, recipe: str, precision: str | None = None) -> str:
    """Train, evaluate and predict. The default precision is bf16 on a GPU that has it."""
    output_dir = workspace.make_directory()
    precision = precision or ("auto" if workspace.has_gpu else "fp32")
    main(["train", *_get_arguments(workspace, recipe, output_dir), "--precision", precision])
    run = align_det.Run.from_directory(output_dir)
    figures = _check_run(workspace, run)

    options = {"device": workspace.device, "precision": precision}
    trained_ap, evaluated_ap = run.metrics["bbox/AP"], align_det.evaluate(run, **options)["bbox/AP"]
    require(abs(trained_ap - evaluated_ap) <= _MAX_AP_DIFFERENCE, f"AP {evaluated_ap}, but {trained_ap} in training")
    images = workspace.digits / "val"
    predictions = align_det.predict(run, images, output_dir / "predictions", score_threshold=0.0, **options)
    require(not predictions.skipped, f"predict skipped {predictions.skipped}")
    require(predictions.objects or not workspace.has_gpu, "predict detected nothing")
    precision = run.detector(**options).precision.name
    return f"{precision}; {figures}; AP {evaluated_ap:.1f}; {predictions.objects} detections"


def check_resume(workspace: Workspace) -> str:
    """Kill a run two iterations after a checkpoint. The resumed run must repeat those iterations' losses."""
    output_dir, period = workspace.make_directory(), 40 if workspace.has_gpu else 3
    arguments = [
        *_get_arguments(workspace, "TOOD", output_dir, f"{{_target_: {__name__}.KillHook, iteration: {period + 2}}}"),
        *(f"train.checkpointer.period={period}", f"train.max_iter={2 * period}", "train.log_period=1"),
    ]
    exit_code = _start_training(arguments).wait()
    require(exit_code == -signal.SIGKILL, f"the run ended with exit code {exit_code} before it was killed")
    expected = _get_losses(align_det.Run.from_directory(output_dir))[period:]
    require(len(expected) == 2, f"the killed run logged {len(expected)} iterations after its checkpoint")
    main(["train", *arguments, "--resume"])
    losses = _get_losses(align_det.Run.from_directory(output_dir))
    require(len(losses) == 2 * period, f"the resumed run logged {len(losses)} of {2 * period} iterations")
    error = max(abs(actual / loss - 1) for actual, loss in zip(losses[period:], expected, strict=False))
    figures = f"resumed at iteration {period}; the repeated losses differ by {error:.2%}"
    require(error <= _RESUME_TOLERANCE, figures)
    return figures


def check_two_ranks(workspace: Workspace) -> str:
    """Train OTA on two GPUs, or else as two machines on loopback that share the device."""
    output_dir = workspace.make_directory()
    arguments = _get_arguments(workspace, "OTA", output_dir)
    if torch.cuda.device_count() > 1:
        topology, processes = "two GPUs", [_start_training([*arguments, "--num-gpus", "2"])]
    else:
        arguments += ["--num-machines", "2", "--dist-url", f"tcp://127.0.0.1:{find_free_port()}", "--machine-rank"]
        # NCCL refuses two ranks on one GPU, unless they claim to be on different hosts.
        loopback = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
        topology = "two machines on loopback"
        processes = [_start_training([*arguments, rank], NCCL_HOSTID=f"host{rank}", **loopback) for rank in "01"]
    exit_codes = [process.wait() for process in processes]
    require(not any(exit_codes), f"exit codes {exit_codes}")
    figures = _check_run(workspace, align_det.Run.from_directory(output_dir))
    return f"{'NCCL' if workspace.has_gpu else 'Gloo'}, {topology}; equal weights; {figures}"


def _get_arguments(workspace: Workspace, recipe: str, output_dir: Path, *hooks: str) -> list[str]:
    config, *overrides = RECIPES[recipe]
    if recipe == "Default recipe":
        overrides += [f"train.{setting}={workspace.directory / setting}.pth" for setting in DEFAULT_NETWORKS]
    else:
        overrides += [f"train.init_checkpoint={workspace.resnet_weights}", "lr_multiplier.warmup_length=0.3"]
    max_iter, log_period, image_size, batch_size = (200, 20, 256, 4) if workspace.has_gpu else (2, 1, 64, 2)
    return [
        *("--config-file", config, "--data", str(workspace.digits), f"train.output_dir={output_dir}"),
        *("--image-size", str(image_size), "--batch-size", str(batch_size), f"train.device={workspace.device}"),
        *(f"train.max_iter={max_iter}", f"train.log_period={log_period}", "train.eval_period=0"),
        *("train.checkpointer.period=0", f"dataloader.train.num_workers={2 * workspace.has_gpu}"),
        f"train.hooks=[{', '.join([f'{{_target_: {__name__}.MonitorHook}}', *hooks])}]",
        *overrides,
    ]


def _start_training(arguments: list[str], **environment: str) -> subprocess.Popen:
    return subprocess.Popen([sys.executable, "train_net.py", *arguments], env=os.environ | environment)


def _get_losses(run: align_det.Run) -> list[float]:
    """Return the logged losses on labeled images."""
    lines = [line for line in run.history if "total_loss" in line]
    return [line["total_loss"] - sum(line[name] for name in line if name.startswith("unsup_loss")) for line in lines]


def _check_run(workspace: Workspace, run: align_det.Run) -> str:
    losses, fraction = _get_losses(run), run.history[-1][_REPLAYED_FRACTION]
    figures = f"{fraction:.0%} of passes replayed; loss {losses[0]:.2f} to {losses[-1]:.2f}"
    require(all(map(math.isfinite, losses)), figures)
    if workspace.has_gpu:  # the rehearsal is too short to learn
        require(fraction >= _MIN_REPLAYED_FRACTION and losses[-1] < losses[0], figures)
    return figures
