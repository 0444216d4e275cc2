"""The training entry point. All inputs are validated before the run directory is modified.

The hook order keeps a run resumable after an interruption at any point. An iteration is followed by its checkpoint,
its evaluation, the user hooks and its row in metrics.json. A failed evaluation therefore loses no training, and a
checkpoint without a row tells a resume that its iteration is incomplete.
"""

import json
import logging
import time
from contextlib import ExitStack
from datetime import timedelta
from hashlib import sha256
from pathlib import Path

import torch
from detectron2.utils import comm
from omegaconf import DictConfig, OmegaConf

from align_det.checkpoint import Checkpoint, RunDirectory
from align_det.config import Settings, to_primitive_config
from align_det.config.loading import serialize_config
from align_det.config.resolve import TRAINING_RULES, resolve_config
from align_det.data import LoaderSchedule, Split, TrainLoader
from align_det.data.datasets.holdout import serialize_holdout
from align_det.engine.hooks import MetricsHook, PeriodicCallback, PhaseHook
from align_det.engine.launch import StopRequest, handle_stop_signals
from align_det.engine.trainer import Trainer
from align_det.evaluation.coco_evaluation import merge_category_ids
from align_det.evaluation.evaluator import MetricMonitor
from align_det.reports.run_report import RunReport
from align_det.training.build import create_output_directory
from align_det.training.hooks import (
    CheckpointHook,
    EvalHook,
    FirstBatchVisualizationHook,
    ReportHook,
    ResumeHook,
    SignalPollHook,
    StopOnSignalHook,
    StopRequestHook,
    WriterHook,
)
from align_det.training.resume import (
    check_resumable,
    check_resume_state_matches,
    compute_data_ids,
    find_resume_checkpoint,
    log_already_finished,
    propagate_errors_to_ranks,
)
from align_det.training.setup import TrainingSetup
from align_det.training.teacher_hooks import build_semi_supervised_hooks, count_burn_in_iters
from align_det.training.user_hooks import UserHookManager
from align_det.utils.logger import BufferedFileHandler, ProgressHook

logger = logging.getLogger(__name__)


def train(
    settings: Settings, device: torch.device, log: BufferedFileHandler, user_hooks: UserHookManager, *, resume: bool
) -> None:
    start_time, cfg = time.perf_counter(), settings.cfg
    run, stop = RunDirectory(Path(cfg.train.output_dir)), StopRequest()
    with ExitStack() as stack:
        with propagate_errors_to_ranks():
            if is_locked := comm.is_main_process() and run.has_run_config():
                stack.enter_context(run.acquire_lock())
            resumed = find_resume_checkpoint(run, resume=resume)
        check_resume_state_matches(run, resumed)

        setup = TrainingSetup(settings, device, resumed, user_hooks, start_time)
        resolve_config(cfg, setup, TRAINING_RULES)
        loader, val_split = setup.loader, setup.val_split
        data_ids = compute_data_ids(setup.train_split, val_split, setup.unlabeled_split)
        if resumed:
            check_resumable(resumed, cfg, list(val_split.classes), data_ids)

        model = setup.build_model()
        start_iter, max_iter = resumed.iteration if resumed else 0, cfg.train.max_iter
        trainer = setup.build_trainer(model, LoaderSchedule(start_iter, max_iter, count_burn_in_iters(model, max_iter)))
        eval_hook = _register_hooks(trainer, setup, data_ids, stop)
        del setup  # frees the initial weights, and the training records, of which the loader has a compact copy
        has_iters_left = start_iter < max_iter

        comm.synchronize()
        with propagate_errors_to_ranks():
            if comm.is_main_process():
                if not is_locked:
                    create_output_directory(run.path)
                    stack.enter_context(run.acquire_lock())
                    find_resume_checkpoint(run, resume=resumed is not None)  # another run may have written here
                run.write_config(OmegaConf.to_yaml(serialize_config(cfg)))
                log.set_file(run.path / "log.txt")
                run.write_holdout(serialize_holdout(val_split))
        if has_iters_left:
            _log_schedule(cfg, trainer, loader)
        with handle_stop_signals(stop.handle_signal):
            trainer.train(start_iter, max_iter)
        if comm.is_main_process():
            eval_hook.report.write()

    if has_iters_left:
        logger.info("Finished in %s.", timedelta(seconds=round(time.perf_counter() - start_time)))
    else:
        log_already_finished(run, cfg)
    if (best := eval_hook.best_metrics.get(cfg.train.best_metric)) is not None:
        logger.info("Best checkpoint: %s (%s %.1f)", run.best_checkpoint, cfg.train.best_metric, best)
    logger.info("Visualizations: %s and %s", run.path / "detections.jpg", run.path / "first_batch.jpg")
    logger.info("Report: %s", run.report_file)


def _build_checkpoint_template(setup: TrainingSetup) -> Checkpoint:
    """Return a checkpoint without weights, holding the fields that all of the run's checkpoints have in common."""
    return Checkpoint(
        model={},
        config=to_primitive_config(setup.cfg),
        classes=list(setup.val_split.classes),
        category_ids=merge_category_ids(setup.train_split, setup.val_split),
        validation_id=_compute_validation_id(setup.cfg, setup.val_split),
        sizes=setup.sizes.to_stored() if setup.sizes else None,
    )


def _compute_validation_id(cfg: DictConfig, split: Split) -> str:
    settings = [to_primitive_config(node, resolve=True) for node in (cfg.model, cfg.dataloader.test.augmentations)]
    return sha256(json.dumps([split.compute_fingerprint(), settings], sort_keys=True, default=str).encode()).hexdigest()


def _log_schedule(cfg: DictConfig, trainer: Trainer, loader: TrainLoader) -> None:
    max_iter, batch_size, precision = cfg.train.max_iter, cfg.dataloader.train.total_batch_size, trainer.precision
    world_size = comm.get_world_size()
    logger.info(
        f"Training for {max_iter} iterations of {batch_size} images ({max_iter / loader.iters_per_epoch:.1f} epochs) "
        f"at a short side of {cfg.dataloader.image_size}, on {world_size} {precision.device.type} "
        f"process{'es' * (world_size > 1)}, in {precision.name}."
    )
    if mosaic_size := loader.canvas_size:
        logger.info("Mosaic size: %d x %d.", *mosaic_size)
    if trainer.replayer.graphs is not None:
        logger.info("Iterations replay from CUDA graphs, each verified against an eager iteration.")
    schedule = [f"Learning rate {cfg.optimizer.lr:g}"]
    if warmup := cfg.lr_multiplier.get("warmup_length"):
        schedule.append(f"warmed up over {round(warmup * max_iter)} iterations")
    if milestones := OmegaConf.select(cfg, "lr_multiplier.scheduler.milestones"):
        end = cfg.lr_multiplier.scheduler.get("num_updates") or milestones[-1]
        schedule.append("decayed at " + " and ".join(str(round(m / end * max_iter)) for m in milestones if m < end))
    logger.info("%s.", ", ".join(schedule))


def _register_hooks(trainer: Trainer, setup: TrainingSetup, data_ids: dict[str, str], stop: StopRequest) -> EvalHook:
    """Restore a resumed run's state and register all hooks. Return the hook that has the best metrics and report."""
    cfg, run, resumed, validator = setup.cfg, setup.run, setup.resumed, setup.validator
    template, user_hooks = _build_checkpoint_template(setup), setup.user_hooks
    train_cfg, classes = cfg.train, template.classes or []
    evaluated_model = trainer.ema_model or trainer.model
    state = (resumed and resumed.training) or {}
    trainer.cfg = cfg
    if resumed:
        evaluated_model.load_state_dict(resumed.model)
        trainer.model.load_state_dict(state.get("model", resumed.model))
        trainer.load_state_dict(state)
        logger.info("Resuming from %s, after %d iterations.", resumed.origin, resumed.iteration)

    phases, metrics = PhaseHook(trainer.model), MetricsHook(train_cfg.log_period)
    teacher_hooks = build_semi_supervised_hooks(trainer.model, setup.loader, classes, run.path)
    phase_changes = [(switch.get_switch_iter(train_cfg.max_iter), switch.description) for switch in phases.switches]
    report = RunReport(run, validator.analysis, phase_changes)
    writer_hook, signals = WriterHook(run, user_hooks), SignalPollHook(stop)
    checkpointer = CheckpointHook(
        run=run,
        period=train_cfg.checkpointer.period,
        max_to_keep=train_cfg.checkpointer.max_to_keep,
        template=template,
        evaluated_model=evaluated_model,
        data_ids=data_ids,
        user_hooks=user_hooks,
    )
    eval_hook = EvalHook(
        period=train_cfg.eval_period,
        monitor=MetricMonitor.from_config(train_cfg.best_metric, train_cfg.get("best_mode")),
        validator=validator,
        checkpointer=checkpointer,
        report=report,
        signals=signals,
    )
    user_hooks.resumed_states = state.get("hooks", {})
    trainer.register_hooks(
        [
            phases,
            metrics,
            *teacher_hooks,
            ProgressHook(),
            writer_hook,
            FirstBatchVisualizationHook(run.path / "first_batch.jpg", classes),
            signals,
            eval_hook,
            user_hooks,
            ResumeHook(checkpointer, eval_hook, writer_hook, state.get("metrics", {})),
            StopRequestHook(checkpointer, eval_hook, metrics, writer_hook, signals),
            checkpointer,
            StopOnSignalHook(signals, checkpointer),
            PeriodicCallback(1, writer_hook.write),
            ReportHook(report, eval_hook),
        ]
    )
    return eval_hook
