"""Evaluation of a model on a split, shared by training, `--eval-only` and `align-det evaluate`."""

import json
import logging
from collections.abc import Iterable
from copy import deepcopy
from itertools import chain
from pathlib import Path
from typing import Any, Self

import torch
from detectron2.evaluation import DatasetEvaluator, DatasetEvaluators
from detectron2.evaluation.testing import flatten_results_dict
from detectron2.utils import comm
from omegaconf import DictConfig
from torch import nn

from align_det.checkpoint import RunDirectory, read_checkpoint
from align_det.checkpoint.zoo import log_published_ap
from align_det.config import Settings, build_from_config
from align_det.config.resolve import EVALUATION_RULES, RuleInputs, resolve_config
from align_det.data import Split
from align_det.data.image_io import read_record
from align_det.engine.precision import Precision
from align_det.errors import UserError
from align_det.evaluation import DetectionVisualizer, ErrorAnalysis, MultiScale
from align_det.evaluation.evaluator import compute_max_detections, get_model_limits
from align_det.inference import Detector
from align_det.inference.batching import BatchPredictor
from align_det.inference.model_loading import TrainedModel
from align_det.inference.tiling import TiledPredictor, TrainedSizes
from align_det.modeling import DetectionModel
from align_det.reports.run_report import write_report
from align_det.training.build import create_output_directory, get_num_workers, select_precision
from align_det.training.datasets import TrainingData, log_problems
from align_det.utils.file_io import write_text
from align_det.utils.logger import create_progress_bar

logger = logging.getLogger(__name__)

_DECIMALS = {"threshold": 2, "correct": 0, "duplicate": 0, "wrong": 0, "max_detections": 0}


class Validator:
    """A test loader and its evaluators, reusable across evaluations.

    Args:
        split: the split that `loader` reads.
        loader: yields lists of samples in Detectron2's format.
        evaluators: `ErrorAnalysis` and `DetectionVisualizer` are appended to these.
        output_directory: receives detections.jpg and the files of `save_results`.
        tiling: selects the images to predict in tiles. None disables tiling.
        replay: whether to replay frequent input shapes from CUDA graphs.
    """

    def __init__(
        self,
        split: Split,
        loader: Iterable[Any],
        evaluators: list[DatasetEvaluator],
        precision: Precision,
        output_directory: Path,
        *,
        tiling: TiledPredictor | None = None,
        replay: bool = True,
    ) -> None:
        self.split, self.loader, self.precision, self.output_directory = split, loader, precision, output_directory
        self.tiling, self.replay = tiling, replay
        self.analysis = ErrorAnalysis(dataset=split)
        visualizer = DetectionVisualizer(output_directory / "detections.jpg", self.analysis)
        builtin = [self.analysis, visualizer] if split.num_boxes else [visualizer]
        self.evaluator = DatasetEvaluators([*evaluators, *builtin])

    @classmethod
    def from_config(
        cls,
        cfg: DictConfig,
        split: Split,
        precision: Precision,
        output_directory: Path,
        sizes: TrainedSizes | None = None,
    ) -> Self:
        """Build the config's test loader and evaluator. `sizes`, as recorded in training, determines the tiling."""
        test_cfg, evaluator_cfg = cfg.dataloader.test, cfg.dataloader.evaluator
        loader = build_from_config(test_cfg, dataset=split, num_workers=get_num_workers(test_cfg, precision.device))
        evaluator_args = {"dataset": split} if "dataset" in evaluator_cfg else {}
        evaluator = build_from_config(evaluator_cfg, **evaluator_args)
        tiling = None
        if sizes is not None:
            augmentations = [build_from_config(node) for node in test_cfg.augmentations]
            tiling = TiledPredictor.from_config(cfg, sizes, augmentations)
        return cls(split, loader, [evaluator], precision, output_directory, tiling=tiling, replay=cfg.train.replay)

    def __call__(self, model: nn.Module) -> dict[str, float]:
        """Evaluate a model stripped for inference. Log and return metrics like "bbox/AP"; only rank 0 gets any."""
        self.evaluator.reset()
        predictor = BatchPredictor(
            model, self.precision, use_batches=not self.split.has_masks, replay=self.replay, with_candidates=True
        )
        samples = chain.from_iterable(create_progress_bar("Evaluating", iterable=self.loader, unit="image"))
        outputs = (
            predictor.predict(samples) if self.tiling is None else self.tiling.predict(predictor, samples, read_record)
        )
        max_detections = _get_max_detections(model)
        for sample, result in outputs:
            if (
                max_detections and len(result.get("instances", ())) > max_detections
            ):  # the model's limit applies per tile
                result["instances"] = result["instances"][:max_detections]
            self.evaluator.process([sample], [result])
        results = self.evaluator.evaluate()
        if results and max_detections:
            results["model"] = {"max_detections": max_detections}
        for task, metrics in results.items():
            _log_metrics(task, metrics)
        return flatten_results_dict(results)

    def evaluate_training_model(self, model: DetectionModel) -> dict[str, float]:
        """Evaluate a copy, as `Detector` would run it. A teacher-student model reports the metrics of both."""
        metrics: dict[str, float] = {}
        for name, copy in model.copies().items():
            if copy is not model.predictor:
                logger.info("Evaluating the %s:", name)
                metrics |= {f"{name}/{key}": value for key, value in self.evaluate_training_model(copy).items()}
                logger.info("Evaluating the inference model:")
        predictor = deepcopy(model.predictor)
        predictor.strip_for_inference(self.precision.device, self.precision.dtype)
        return metrics | self(predictor)

    def save_results(self, metrics: dict[str, float], weights: str) -> None:
        """Write the latest evaluation's metrics.json, and its report.html if the split is labeled."""
        write_text(self.output_directory / "metrics.json", json.dumps(metrics) + "\n")
        if self.analysis.result:
            write_report(self.output_directory / "report.html", "Evaluation", weights, self.analysis.result, metrics)
            logger.info("Report: %s", self.output_directory / "report.html")


def _get_max_detections(model: Any) -> int | None:
    if isinstance(model, MultiScale):
        return model.max_detections
    limits = get_model_limits(model)
    return None if limits is None else limits.max_detections


def _log_metrics(task: str, metrics: dict[str, float]) -> None:
    """Log one line of overall metrics, and one for each per-class metric, whose keys are like "AP-cat"."""
    lines: dict[str, list[str]] = {task: []}
    for name, value in metrics.items():
        metric, _, class_name = name.partition("-")
        is_per_class = metric in ("AP", "threshold") and bool(class_name)
        title, label = (f"{task} {metric} per class", class_name) if is_per_class else (task, name)
        lines.setdefault(title, []).append(f"{label} {value:.{_DECIMALS.get(metric, 1)}f}")
    for title, texts in lines.items():
        if texts:
            logger.info("%s:  %s", title, "  |  ".join(texts))


def run_eval_only(settings: Settings, device: torch.device) -> None:
    """Evaluate `train.init_checkpoint` if it is overridden, and otherwise the run in `train.output_dir`."""
    cfg = settings.cfg
    run = RunDirectory(Path(cfg.train.output_dir))
    source = cfg.train.init_checkpoint
    if not source or "train.init_checkpoint" not in settings.overridden:
        source = run.inference_checkpoint or source
    if not source:
        raise UserError(f"{run.path}: contains no checkpoint to evaluate. Pass train.init_checkpoint=FILE.")

    checkpoint = read_checkpoint(source, trust=cfg.train.trust_checkpoint)
    training_data, node = TrainingData.from_config(checkpoint.config, checkpoint.origin), cfg.dataloader.test.dataset
    has_holdout = training_data.held_out is not None and training_data.has_source(cfg.dataloader.source)
    split = build_from_config(node, held_out=training_data.held_out) if has_holdout else build_from_config(node)
    split = training_data.exclude_training_images(split, cfg.dataloader.source, node.get("name", "val"))
    split = split.with_classes(checkpoint.classes or split.classes)
    resolve_config(cfg, RuleInputs(checkpoint=checkpoint, val_split=split), EVALUATION_RULES)
    image_size = cfg.dataloader.image_size if settings.is_explicit("dataloader.image_size") else None
    trained = TrainedModel.load(checkpoint, cfg, image_size=image_size)
    detector = Detector(trained, select_precision(cfg, device), score_threshold=0.0)

    cfg, output_directory = detector.trained.cfg, run.path / "evaluation"
    split = split.with_image_reader(detector.image_reader)
    detector.prepare_for_scoring(compute_max_detections(split))
    validator = Validator.from_config(cfg, split, detector.precision, output_directory, trained.sizes)
    create_output_directory(output_directory)
    conditions = f"at a short side of {cfg.dataloader.image_size}, in {detector.precision.name}"
    logger.info("Evaluating on %d images of %s, %s.", len(split.records), split.origin, conditions)
    log_problems(split.problems)
    metrics = validator(detector.model)
    if comm.is_main_process():
        validator.save_results(metrics, checkpoint.origin)
        log_published_ap(checkpoint.origin, metrics, len(split.records))
        logger.info("Saved the metrics and detections.jpg to %s.", output_directory)
