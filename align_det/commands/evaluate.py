"""`align-det evaluate`: compute the metrics of a trained model on a dataset split."""

import logging
import os
from hashlib import sha256
from os import PathLike
from pathlib import Path
from typing import Any

from align_det.batch import Sample
from align_det.checkpoint.zoo import log_published_ap
from align_det.commands.run import load_detector
from align_det.data import ValidationLoader
from align_det.data.datasets.discovery import DatasetSource, Source, are_same_sources, normalize_sources
from align_det.data.datasets.split import infer_roles
from align_det.data.loaders import get_default_num_workers
from align_det.errors import UserError
from align_det.evaluation import ResultsFile, build_evaluators
from align_det.evaluation.coco_evaluation import assign_category_ids
from align_det.evaluation.evaluator import compute_max_detections
from align_det.inference import Detector
from align_det.inference.model_loading import count_multiply_adds, count_parameters, is_exported
from align_det.training.build import create_output_directory
from align_det.training.datasets import TrainingData, log_split, remap_split_to_model
from align_det.training.job import Paths, expand_user_path, to_path_list
from align_det.training.validator import Validator
from align_det.utils.env import isolate_global_state
from align_det.utils.logger import configure_logging

logger = logging.getLogger(__name__)


@isolate_global_state()
@configure_logging()
def evaluate(
    source: str | PathLike,
    data: Paths | None = None,
    *,
    split: str | None = None,
    background: Paths | None = None,
    output: str | PathLike | None = None,
    **options: Any,
) -> dict[str, float]:
    """Evaluate a trained model, and return its metrics, which have names such as "bbox/AP".

    Args:
        source: a run directory, a checkpoint or an exported file.
        data: one or more datasets. Defaults to the training dataset.
        split: the split name, such as "test". Defaults to the validation split.
        background: dataset directories whose images have no labels because they contain no objects.
        output: the directory for the metrics, the report and the results. Defaults to one in the run directory.
    """
    data, background = to_path_list(data, "data"), to_path_list(background or None, "background")
    if is_exported(source) and not data:
        raise UserError(f"{source}: an exported file does not name its dataset. Give one with --data.")
    output = _get_default_output(source) if output is None else expand_user_path(output)
    detector = load_detector(source, options)
    trained, dataloader = detector.trained, detector.trained.cfg.dataloader
    is_own_data = not data or are_same_sources(data, dataloader.source)
    data = data or dataloader.source
    name = split or (dataloader.test.dataset.name if is_own_data else _choose_split(data))
    training = TrainingData.from_config(trained.stored_config, trained.origin)
    raw_split = training.read_split(data, name, masks=dataloader.masks, background=background)
    dataset = training.exclude_training_images(remap_split_to_model(raw_split, detector), data, name)
    log_split("Evaluating", dataset)

    directory = output / Path(name if is_own_data else f"{_get_dataset_name(data)}_{name}").name
    create_output_directory(directory, "--output")
    model_ids = dict(zip(dataset.classes, trained.category_ids, strict=True))
    reserved_ids = raw_split.category_ids.values()
    ids = assign_category_ids(dataset.classes, dataset.category_ids, model_ids, reserved=reserved_ids)
    loader = ValidationLoader(
        dataset=dataset,
        augmentations=trained.augmentations,
        image_format=trained.model.input_format,
        num_workers=get_default_num_workers(detector.precision.device.type),
    )
    detector.prepare_for_scoring(compute_max_detections(dataset))
    metric_evaluators = []
    if dataset.num_boxes:
        metric_evaluators.append(build_evaluators(dataset=dataset, max_detections=detector.max_detections))
    evaluators = [*metric_evaluators, ResultsFile(directory / "coco_results.json", ids)]
    validator = Validator(
        dataset, loader, evaluators, detector.precision, directory, tiling=detector.tiling, replay=detector.replay
    )
    metrics = validator(detector.model)

    sample = loader.samples[0, 0]
    assert isinstance(sample, dict)
    validator.save_results(metrics | _measure_cost(detector, sample), trained.origin)
    log_published_ap(trained.origin, metrics, len(dataset.records))
    note = "" if metric_evaluators else "The split has no labels, so there is no AP. "
    logger.info("%sThe COCO results file, the metrics and a visualization are in %s.", note, directory)
    return metrics


def _get_default_output(source: str | PathLike) -> Path:
    path = expand_user_path(source)
    fallback = Path("output", path.name) if str(source).startswith("zoo://") else Path("output")
    directory = next((x for x in (path, path.parent) if (x / "last_checkpoint").is_file()), fallback) / "evaluation"
    return directory / path.name if is_exported(source) else directory  # separate from the run's own metrics


def _measure_cost(detector: Detector, sample: Sample) -> dict[str, float]:
    """Log and return the parameter and FLOP counts. Return {} for an exported model, which has no parameters."""
    model = detector.trained.model
    if not list(model.parameters()):
        return {}
    parameters, flops = count_parameters(model), count_multiply_adds(model, sample)
    logger.info(
        f"{parameters / 1e6:.2f} M parameters; {flops / 1e9:.2f} GFLOPs (multiply-adds) on the first image, at "
        f"{sample['image'].shape[2]}x{sample['image'].shape[1]}; in {detector.precision.name}."
    )
    return {"parameters": parameters, "flops": flops}


def _get_dataset_name(source: Source) -> str:
    """Return a name that includes a hash of the full paths, since many datasets are named data or data.yaml."""
    paths = [Path(given).expanduser().resolve() for given in normalize_sources(source)]
    names, digest = "+".join(path.stem for path in paths), sha256(b"\0".join(map(os.fsencode, paths)))
    return f"{names[:40]}-{digest.hexdigest()[:6]}"


def _choose_split(source: Source) -> str:
    """Return the name of a dataset's only split, unless it is a training split; otherwise "val"."""
    first, *others = (name for given in normalize_sources(source) for name in DatasetSource.find(given).readers)
    return "val" if others or "train" in infer_roles(first) else first
