"""`align-det audit`: find suspected label errors with a trained detector, or with K-fold cross-validation."""

import json
import logging
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from hashlib import sha256
from os import PathLike
from pathlib import Path
from typing import Any

from detectron2.structures import Instances
from omegaconf import DictConfig

from align_det.checkpoint import RunDirectory
from align_det.commands.run import Run, load_detector
from align_det.config import get_config, to_primitive_config
from align_det.config.allowlist import find_untrusted_targets
from align_det.config.auto_values import restore_derivable_markers
from align_det.data import Split
from align_det.data.datasets.discovery import DatasetSource, Source, normalize_sources
from align_det.data.datasets.holdout import serialize_holdout
from align_det.data.datasets.split import merge_class_names
from align_det.data.formats.writers import convert_to_coco, convert_to_xywh
from align_det.data.image_io import read_record
from align_det.errors import UserError
from align_det.evaluation.evaluator import compute_max_detections
from align_det.evaluation.label_issues import KINDS, LabeledBox, Suspect, find_suspects
from align_det.evaluation.matching import sort_by_score
from align_det.inference import Detector
from align_det.reports.audit import write_audit_page
from align_det.training.build import create_output_directory
from align_det.training.datasets import TrainingData, log_split, remap_split_to_model
from align_det.training.job import Job, Paths, TrainOptions, expand_user_path, to_path_list
from align_det.utils.env import isolate_global_state
from align_det.utils.file_io import write_text
from align_det.utils.logger import configure_logging, create_progress_bar
from align_det.utils.text import format_truncated_list

logger = logging.getLogger(__name__)

_FOLD_SETTINGS: dict[str, Any] = {
    **{"epochs": None, "minutes": None, "eval_period": 0, "best_metric": "bbox/AP", "best_mode": None},
    **{"hooks": [], "writers": []},
    "teacher": "",  # a teacher would leak the labels that it has memorized
}
_TRUSTED_RECIPES = ("finetune/best", "finetune/consistent_teacher_R18", "tood_R50_1x", "rank_detr_R50_12ep")
_RESOLVER = re.compile(r"\$\{[^}]*[:$][^}]*\}")  # such as ${oc.create:...}, which could generate a target later


@dataclass(frozen=True)
class CrossValidation:
    """K-fold cross-validation, so that no model predicts on an image that it was trained on.

    Args:
        num_folds: K. Every K-th image belongs to the same fold.
        load: builds a detector from a fold's checkpoint.
        trust: whether the config may instantiate components that `_TRUSTED_RECIPES` do not, and so run code.
    """

    num_folds: int
    load: Callable[[Path], Detector]
    trust: bool = False

    def train(self, split: Split, detector: Detector, output: Path) -> Iterator[tuple[Split, Detector]]:
        """Train the detector's config without each fold in turn, and yield the fold with the resulting detector.

        Each run has the epochs of the original, so together they take K - 1 times its iterations. An existing run in
        `output` with the same labels and config is reused or resumed.
        """
        num_folds = self.num_folds
        if not (isinstance(num_folds, int) and 2 <= num_folds <= len(split.records)):
            raise UserError(f"--folds is {num_folds!r}. Give an integer from 2 to the {len(split.records)} images.")
        cfg = _get_fold_config(detector, trust=self.trust)
        max_iter = math.ceil(cfg.train.max_iter * (num_folds - 1) / num_folds)
        files = [record["file_name"] for record in split.records]
        cache_key = json.dumps([split.compute_fingerprint(), files, to_primitive_config(cfg)])
        digest = sha256(cache_key.encode()).hexdigest()[:8]

        for fold in range(num_folds):
            logger.info("== Fold %d of %d ==", fold + 1, num_folds)
            directory = output / f"{digest}-{fold + 1}of{num_folds}"
            holdout = replace(split, records=split.records[fold::num_folds])
            training = replace(split, records=[x for index, x in enumerate(split.records) if index % num_folds != fold])
            _write_labels(directory / "data/train.json", training)
            _write_labels(directory / "data/val.json", holdout)

            run = RunDirectory(directory / "run")
            options = TrainOptions(data=directory / "data", output_dir=run.path, device=detector.precision.device.type)
            overrides = [f"train.max_iter={max_iter}", f"train.trust_checkpoint={self.trust}"]
            if not run.final_checkpoint.is_file():
                Job(cfg, options.to_overrides(overrides), resume=True).run()
            yield holdout, self.load(run.final_checkpoint)


def _get_fold_config(detector: Detector, *, trust: bool) -> DictConfig:
    """Return the detector's config for a supervised run without user hooks or writers."""
    cfg, origin = detector.trained.cfg.copy(), detector.trained.origin
    restore_derivable_markers(cfg)
    if cfg.dataloader.masks:
        raise UserError(f"{origin}: predicts masks, but --folds trains only on boxes. Omit --folds.")
    cfg.train.update({name: value for name, value in _FOLD_SETTINGS.items() if name in cfg.train})
    cfg.dataloader.background = []
    cfg.dataloader.train.dataset.name, cfg.dataloader.test.dataset.name = "train", "val"
    untrusted = set() if trust else _find_untrusted_training_targets(cfg)
    if untrusted:
        raise UserError(
            f"{origin}: is trained with {format_truncated_list(sorted(untrusted))}, which could run any code. "
            "If you trust whoever made it, pass --trust, or trust=True in Python."
        )
    return cfg


def _find_untrusted_training_targets(cfg: DictConfig) -> set[str]:
    """Find targets outside the allowlist, except the optimizers, schedules and loaders of `_TRUSTED_RECIPES`."""
    primitive = to_primitive_config(cfg)
    untrusted = {*find_untrusted_targets(primitive), *_RESOLVER.findall(json.dumps(primitive))}
    for name in _TRUSTED_RECIPES:
        if untrusted:
            untrusted -= set(find_untrusted_targets(to_primitive_config(get_config(name))))
    return untrusted


def _write_labels(file: Path, split: Split) -> None:
    records = [record | {"file_name": str(Path(record["file_name"]).absolute())} for record in split.records]
    create_output_directory(file.parent, "--output")
    write_text(file, json.dumps(convert_to_coco(records, split.classes)))


@dataclass(frozen=True)
class Audit:
    file: Path  # suspects.json
    page: Path
    suspects: list[dict[str, Any]] = field(repr=False)  # the file's entries, by descending score


def audit(
    source: str | PathLike,
    data: Paths | None = None,
    *,
    output: str | PathLike,
    split: str | None = None,
    background: Paths | None = None,
    folds: int | None = None,
    **options: Any,
) -> Audit:
    """Rank suspected label errors, and write suspects.json and suspects.html.

    Args:
        source: a run directory or a checkpoint.
        data: one or more datasets. Defaults to the training dataset.
        output: the output directory.
        split: the split name. Defaults to the training split, including any validation holdout.
        background: dataset directories whose images contain no objects.
        folds: the number of cross-validation folds, so that no model audits a label that it has memorized.
        options: keyword arguments of `Detector.load`.
    """
    sources, background_directories = to_path_list(data, "data"), to_path_list(background or None, "background")
    with isolate_global_state(), configure_logging():
        detector, output = load_detector(source, options), expand_user_path(output)
        dataset = _load_audited_split(detector, sources or None, split, background_directories)
        dataset = remap_split_to_model(dataset, detector)
        if not dataset.num_boxes:
            raise UserError(f"{dataset.origin}: has no labels to audit. Create some with `align-det predict --labels`.")
        log_split("Auditing", dataset)
        create_output_directory(output, "--output")

        shards: Iterable[tuple[Split, Detector]] = [(dataset, detector)]
        weights = detector.trained.origin
        if folds is not None:
            shards = _build_cross_validation(folds, source, options).train(dataset, detector, output / "folds")
            weights += f", retrained in {folds} folds,"
        detections: dict[str, Instances] = {}
        for shard, shard_detector in shards:
            files = (record["file_name"] for record in shard.records)
            detections.update(zip(files, _predict_split(shard, shard_detector), strict=True))
        suspects = find_suspects(dataset, [detections[record["file_name"]] for record in dataset.records])
        return _write_results(suspects, dataset, weights, output)


def _build_cross_validation(num_folds: int, source: str | PathLike, options: dict[str, Any]) -> CrossValidation:
    """Build the cross-validation. An explicit config is trusted, like a `Run` that the caller has trained."""
    trust = options.get("trust", isinstance(source, Run)) or options.get("config") is not None
    options = options | {"config": None, "trust": trust}
    return CrossValidation(num_folds, partial(Detector.load, **options), trust)


def _write_results(suspects: Sequence[Suspect], split: Split, weights: str, output: Path) -> Audit:
    """Write suspects.json and suspects.html to `output`. `weights` names the model on the page."""
    entries = [format_suspect(suspect, split) for suspect in suspects]
    result = Audit(output / "suspects.json", output / "suspects.html", entries)
    write_text(result.file, "[" + ",".join(f"\n{json.dumps(entry)}" for entry in entries) + "\n]\n")
    write_audit_page(result.page, suspects, split, weights)

    counts = Counter(suspect.kind for suspect in suspects)
    logger.info("Suspects: %s.", ", ".join(f"{counts[kind]} {kind}" for kind in KINDS))
    logger.info("Wrote %s (by descending score) and the report %s.", result.file, result.page)
    return result


def format_suspect(suspect: Suspect, split: Split) -> dict[str, Any]:
    def format_box(labeled: LabeledBox) -> dict[str, Any]:
        return {"category_name": split.classes[labeled.class_id], "bbox": convert_to_xywh(labeled.box)}

    return {
        "file_name": split.records[suspect.image_index]["file_name"],
        "kind": suspect.kind,
        "score": round(suspect.score, 4),
        **format_box(suspect.subject),
        "suggestion": suspect.suggestion and format_box(suspect.suggestion),
    }


def _load_audited_split(detector: Detector, data: Source, split_name: str | None, background: Sequence[str]) -> Split:
    training = TrainingData.from_config(detector.trained.stored_config, detector.trained.origin)
    source = detector.trained.cfg.dataloader.source if data is None else data
    if split_name is not None:
        return training.read_split(source, split_name, background=background)
    if training.has_source(source) and training.train_name != "train":
        return training.read_split(source, training.train_name, background=background)

    datasets = [DatasetSource.find(given) for given in normalize_sources(source)]
    if len(datasets) == 1 and len(datasets[0].readers) == 1 and datasets[0].unsplit_name is None:  # only val or test
        return training.read_split(source, next(iter(datasets[0].readers)), background=background)
    train = training.read_split(source, "train", background=background)
    if not any(dataset.unsplit_name for dataset in datasets):
        return train
    val = training.read_split(source, "val", background=background)
    classes, holdout = merge_class_names([train, val]), set(serialize_holdout(val))
    records = [record for record in val.with_classes(classes).records if record["file_name"] in holdout]
    train = train.with_classes(classes)
    return replace(train, records=[*train.records, *records])


def _predict_split(split: Split, detector: Detector) -> list[Instances]:
    """Return each image's detections by descending score, including the low-confidence ones."""
    detector.prepare_for_scoring(compute_max_detections(split))
    records = create_progress_bar("Auditing", iterable=split.records, unit="image")
    return list(map(sort_by_score, detector.stream(map(read_record, records))))
