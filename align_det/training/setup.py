"""Construction of the initialized model and its `Trainer` from a config."""

from functools import cached_property, partial
from pathlib import Path

import torch
from detectron2.layers import NaiveSyncBatchNorm
from detectron2.utils import comm
from omegaconf import OmegaConf
from torch import nn

from align_det.batch import BUCKET_DIVISIBILITY, IterationBatch, PaddingPolicy
from align_det.checkpoint import Checkpoint, RunDirectory, load_weights, read_checkpoint
from align_det.checkpoint.weight_loading import has_detail_weights
from align_det.config import Settings, build_from_config
from align_det.config.compose import get_detector_key
from align_det.data import LoaderSchedule, Split
from align_det.engine.compile import resolve_compile_mode
from align_det.engine.cuda_graphs import build_graph_backend
from align_det.engine.trainer import Trainer
from align_det.errors import UserError
from align_det.inference.model_loading import TrainedModel
from align_det.inference.tiling import TrainedSizes
from align_det.modeling import DetectionModel, Distillation
from align_det.training.build import build_model, select_precision
from align_det.training.datasets import DataInputs, TrainingData
from align_det.training.teacher_hooks import build_fixed_teacher
from align_det.training.time_budget import measure_max_iter
from align_det.training.user_hooks import UserHookManager
from align_det.training.validator import Validator


class TrainingSetup(DataInputs):
    """Everything that a run builds from its config. It is also the `RuleInputs` that resolve that config.

    Args:
        resumed: the checkpoint to resume from, if any.
        user_hooks: not yet built.
        start_time: when the run started, by `time.perf_counter`.
    """

    def __init__(
        self,
        settings: Settings,
        device: torch.device,
        resumed: Checkpoint | None,
        user_hooks: UserHookManager,
        start_time: float,
    ) -> None:
        self.run = RunDirectory(Path(settings.cfg.train.output_dir))
        super().__init__(settings.cfg, device, self.run.read_holdout() if resumed else None)
        self.overridden, self.resumed_config = settings.overridden, resumed.config if resumed else None
        self.resumed, self._user_hooks, self._start_time = resumed, user_hooks, start_time

    @cached_property
    def initial_weights(self) -> tuple[Checkpoint | None, Checkpoint | None]:
        """The weights of `train.init_checkpoint` and, if needed, `train.init_detail`. A resumed run needs neither."""
        train = self.cfg.train
        if self.resumed or not train.init_checkpoint:
            return None, None
        initial = read_checkpoint(train.init_checkpoint, trust=train.trust_checkpoint)
        has_detail = OmegaConf.select(self.cfg, get_detector_key(self.cfg, "backbone.bottom_up.detail")) is not None
        if has_detail and train.get("init_detail") and not has_detail_weights(initial):
            return initial, read_checkpoint(train.init_detail, trust=train.trust_checkpoint)
        return initial, None

    @cached_property
    def checkpoint(self) -> Checkpoint | None:  # type: ignore[override]
        return self.resumed or self.initial_weights[0]

    @cached_property
    def teacher(self) -> TrainedModel | None:
        train = self.cfg.train
        return TrainedModel.load(train.teacher, trust=train.trust_checkpoint) if train.get("teacher") else None

    @cached_property
    def teacher_threshold(self) -> float | None:  # type: ignore[override]
        return self.teacher.best_threshold if self.teacher else None

    @cached_property
    def val_split(self) -> Split:  # type: ignore[override]
        """The validation split, without the teacher's training images, whose labels a student would reproduce."""
        if self.teacher is None:
            return self.splits[1]
        teacher_data = TrainingData.from_config(self.teacher.stored_config, self.cfg.train.teacher)
        return teacher_data.exclude_training_images(self.splits[1], self.cfg.dataloader.source, "val")

    @cached_property
    def sizes(self) -> TrainedSizes | None:
        return TrainedSizes.from_run(self.cfg, self.train_split)

    @cached_property
    def validator(self) -> Validator:
        precision = select_precision(self.cfg, self.device)
        return Validator.from_config(self.cfg, self.val_split, precision, self.run.path, self.sizes)

    @cached_property
    def user_hooks(self) -> UserHookManager:
        self._user_hooks.build_hooks()
        return self._user_hooks

    def measure_max_iter(self) -> int:
        return measure_max_iter(self.cfg, self.build_model, self.build_trainer, self.validator, self._start_time)

    def build_model(self) -> DetectionModel:
        """Build the model, with its initial weights and its fixed teacher."""
        cfg, classes, precision = self.cfg, list(self.val_split.classes), self.validator.precision
        initial, detail = self.initial_weights
        torch.manual_seed(cfg.train.seed)
        model = build_model(cfg, precision.device)
        if initial:
            load_weights(model, initial, strict=False, classes=classes, detail=detail)
        if self.teacher and isinstance(model, Distillation):
            model.set_teacher(build_fixed_teacher(self.teacher, classes, cfg.dataloader.image_size, precision))
        return model

    def build_trainer(self, model: DetectionModel, schedule: LoaderSchedule) -> Trainer:
        """Build a trainer without hooks. If `schedule.max_iter` is None or already reached, nothing is compiled."""
        cfg, device, short_side = self.cfg, self.validator.precision.device, self.cfg.dataloader.image_size
        if cfg.train.micro_batch_size and self.loader.has_uneven_ranks:
            _check_no_sync_batch_norm(model)
        num_iters = 0 if schedule.max_iter is None else schedule.max_iter - schedule.start_iter
        num_images = num_iters * cfg.dataloader.train.total_batch_size / comm.get_world_size()
        mode = resolve_compile_mode(cfg.train.compile, device, num_images, short_side) if num_iters else None
        graphs = build_graph_backend(device) if cfg.train.replay and model.is_replayable else None
        if graphs is not None and not self.user_hooks.can_replay():
            graphs = None
        padding = PaddingPolicy(model.size_divisibility)
        if graphs or mode:  # mosaics already have one size, which the smallest bucket step preserves
            padding = PaddingPolicy(model.size_divisibility, BUCKET_DIVISIBILITY if self.loader.canvas else short_side)
        collate = partial(IterationBatch.from_samples, padding=padding, micro_batch_size=cfg.train.micro_batch_size)
        return Trainer(
            model=model,
            loader=self.loader.iter_batches(collate, schedule, pin_memory=device.type == "cuda"),
            optimizer=build_from_config(cfg.optimizer, params=build_from_config(cfg.optimizer.params, model=model)),
            lr_multiplier=build_from_config(cfg.lr_multiplier),
            precision=self.validator.precision,
            seed=cfg.train.seed,
            max_gradient_norm=cfg.train.max_gradient_norm,
            ema_decay=cfg.train.ema.decay if cfg.train.ema.enabled else None,
            graphs=graphs,
            compile_mode=mode,
        )


def _check_no_sync_batch_norm(model: nn.Module) -> None:
    """Reject SyncBN, whose collective in each forward pass deadlocks ranks with different micro-batch counts."""
    if any(isinstance(module, nn.SyncBatchNorm | NaiveSyncBatchNorm) for module in model.modules()):
        raise UserError(
            "SyncBN cannot be combined with train.micro_batch_size while the ranks get different numbers of labeled "
            "images. Make --batch-size a multiple of the number of ranks and turn off dataloader.train.random_mix, "
            "or unset train.micro_batch_size, or use another norm."
        )
