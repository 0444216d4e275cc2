"""The steps of `align-det export`: parity check, fp16 or int8 conversion, and AP check."""

import logging
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np
import onnx
import torch

from align_det.batch import Sample
from align_det.data import Split
from align_det.data.datasets.discovery import Source
from align_det.data.image_io import WhiteLevel, read_record
from align_det.engine.precision import Precision
from align_det.errors import UserError
from align_det.evaluation import APEvaluator
from align_det.evaluation.evaluator import compute_max_detections
from align_det.exporting.exporter import StaticShape, convert_precision, export_graph
from align_det.exporting.onnx_utils import ParityResult, make_probe_image
from align_det.inference import Detector
from align_det.inference.onnx_model import (
    ExportedModel,
    Feed,
    Runtime,
    Session,
    build_trained_model,
    create_ort_session,
)
from align_det.training.build import create_output_directory
from align_det.training.datasets import TrainingData, remap_split_to_model
from align_det.utils.file_io import atomic_write
from align_det.utils.logger import create_progress_bar

logger = logging.getLogger(__name__)

NUM_CALIBRATION_IMAGES = 64
_FEEDS_PER_IMAGE = 4  # a large image may have hundreds of tiles
_NUM_SYNTHETIC_IMAGES = 8
NUM_SCORED_IMAGES = 500


@dataclass(frozen=True)
class Score:
    ap: float
    milliseconds: float  # the median CPU latency per image, from resized pixels to detections


@dataclass(frozen=True)
class Export:
    """An exported file. It is also path-like.

    Args:
        score_threshold: the minimum of the per-class thresholds.
        white_level: the pixel value of white in the model's images, if it is a number.
        agreement: the parity of the float32 graph in ONNX Runtime with PyTorch.
        scores: for fp16 and int8, the validation results of "PyTorch", "fp32" and the file's precision.
    """

    file: Path
    score_threshold: float
    white_level: WhiteLevel
    agreement: ParityResult
    scores: dict[str, Score]

    def __fspath__(self) -> str:
        return str(self.file)


def export_detector(
    detector: Detector, file: Path, shape: StaticShape | None, precision: str, data: Source, max_ap_loss: float | None
) -> Export:
    """Export, verify, convert and evaluate the graph. Write `file` only if every step succeeds.

    Args:
        detector: in float32, on the CPU, with tiling off.
        shape: the static input shape, or None for a dynamic-shape export.
        precision: "fp32", "fp16" or "int8".
        data: the calibration and evaluation dataset, or None for the training dataset.
        max_ap_loss: the largest AP loss allowed against `detector`. None skips the evaluation.
    """
    # Read the data first, so that its errors surface before the slow export.
    calibration = _load_split(detector, data, "train") if precision == "int8" else None
    validation = _load_split(detector, data, "val") if precision != "fp32" and max_ap_loss is not None else None
    if precision == "fp16":
        calibration = _find_fp16_calibration_split(detector, data)
    create_output_directory(file.parent, "--output")

    graph, agreement = export_graph(detector, shape)
    result = Export(file, detector.score_threshold, detector.trained.white_level, agreement, scores={})
    graphs = {"fp32": graph}
    if calibration is not None:
        calibration = _subsample_split(calibration, NUM_CALIBRATION_IMAGES)
        logger.info("Calibrating on %d images of %s.", len(calibration.records), calibration.origin)
        graphs[precision] = convert_precision(graph, precision, _collect_feeds(graph, calibration))
    elif precision == "fp16":
        logger.warning(
            "The run's dataset is not available, so the fp16 activation ranges are measured on synthetic images. "
            "Pass --data to measure them on real images."
        )
        graphs[precision] = convert_precision(graph, precision, _generate_synthetic_feeds(graph))
    if validation is not None and max_ap_loss is not None:
        result = replace(result, scores=_score_graphs(detector, graphs, validation))
        _check_ap_loss(result, precision, max_ap_loss)
    with atomic_write(file) as stream:
        stream.write(graphs[precision].SerializeToString())
    return result


def _locate_split(detector: Detector, data: Source, role: str) -> tuple[TrainingData, Source, str]:
    """Return the run's training data, and the source and the name of the split that has the `role`."""
    training = TrainingData.from_config(detector.trained.stored_config, detector.trained.origin)
    source = training.source if data is None else data
    name = {"train": training.train_name, "val": training.val_name}[role] if training.has_source(source) else role
    return training, source, name


def _load_split(detector: Detector, data: Source, role: str) -> Split:
    """Load the "train" or "val" split of `data`, or of the training dataset if `data` is None."""
    training, source, name = _locate_split(detector, data, role)
    remedy = "Name a dataset with --data" + (", or pass --no-score." if role == "val" else ".")
    purpose = "score the file" if role == "val" else "calibrate int8"
    try:
        split = remap_split_to_model(training.read_split(source, name), detector)
    except UserError as error:
        raise UserError(f"{error}\nExport needs the {name} split to {purpose}. {remedy}") from None
    if not (split.num_boxes if role == "val" else split.records):
        raise UserError(f"{split.origin}: has nothing to {purpose} on. {remedy}")
    return training.exclude_training_images(split, source, name) if role == "val" else split


def _find_fp16_calibration_split(detector: Detector, data: Source) -> Split | None:
    """Return the training split, else the validation split, else None. An explicit `data` must have one of them."""
    for role in ("train", "val"):
        training, source, name = _locate_split(detector, data, role)
        try:
            split = remap_split_to_model(training.read_split(source, name), detector)
        except UserError:
            if role == "val" and data is not None:
                raise
        else:
            if split.records:
                return split
    return None


def _subsample_split(split: Split, max_images: int) -> Split:
    """Select at most `max_images` records, evenly spaced because neighboring images are often similar."""
    total = len(split.records)
    if total <= max_images:
        return split
    return replace(split, records=[split.records[n * total // max_images] for n in range(max_images)])


def _iter_batches(detector: Detector, split: Split, purpose: str) -> Iterator[list[Sample]]:
    records = create_progress_bar(purpose, iterable=split.records, unit="image")
    samples = (detector.prepare(read_record(record)) | {"image_id": record["image_id"]} for record in records)
    while batch := list(islice(samples, _get_batch_size(detector))):
        yield batch


def _get_batch_size(detector: Detector) -> int:
    return 1 if detector.trained.model.static_input_shape is None else detector.trained.model.static_input_shape[0]


def _build_onnx_detector(graph: onnx.ModelProto, runtime: Runtime = create_ort_session) -> Detector:
    return Detector(build_trained_model(graph, "The ONNX file", runtime), Precision(torch.device("cpu"), "fp32"))


def _collect_feeds(graph: onnx.ModelProto, split: Split) -> Iterator[Feed]:
    """Yield the graph's inputs during inference on `split`, including some tiles of each large image."""
    feeds: list[Feed] = []

    def create_recording_session(content: bytes) -> Session:
        session = create_ort_session(content)

        def run(feed: Feed) -> Sequence[np.ndarray]:
            feeds.append(feed)
            return session(feed)

        return run

    detector = _build_onnx_detector(graph, create_recording_session)
    detector.prepare_for_scoring(compute_max_detections(split))  # so that an R-CNN's later stages get boxes
    for batch in _iter_batches(detector, split, "Calibrating"):
        list(detector.detect_all(batch))
        yield from feeds[:: math.ceil(len(feeds) / _FEEDS_PER_IMAGE)]
        feeds.clear()


def _generate_synthetic_feeds(graph: onnx.ModelProto) -> Iterator[Feed]:
    """Yield the graph's inputs for colored patches on noise, and for their high-contrast versions."""
    model = build_trained_model(graph, "The ONNX file").model
    assert isinstance(model, ExportedModel)
    model.set_limits(replace(model.limits, min_score=0.0))  # so that an R-CNN's later stages receive boxes
    height, width = model.static_input_shape[1:] if model.static_input_shape else (model.short_side, model.short_side)
    probes = (make_probe_image(height, width, seed) for seed in range(_NUM_SYNTHETIC_IMAGES // 2))
    images = [torch.from_numpy(probe).permute(2, 0, 1) for probe in probes]
    return model.build_feeds([*images, *((image > 127).to(torch.uint8) * 255 for image in images)])


def _score_graphs(detector: Detector, graphs: dict[str, onnx.ModelProto], full_split: Split) -> dict[str, Score]:
    split, min_limit = _subsample_split(full_split, NUM_SCORED_IMAGES), compute_max_detections(full_split)
    logger.info("Scoring on %d of the %d images of %s.", len(split.records), len(full_split.records), full_split.origin)
    tiled_detector = Detector(detector.trained, detector.precision, max_detections=detector.max_detections)
    scores = {"PyTorch": _score_detector(tiled_detector, split, min_limit)}
    for precision, graph in graphs.items():
        scores[precision] = _score_detector(_build_onnx_detector(graph), split, min_limit)
    logger.info("  %-10s %6s %14s", "", "AP", "ms per image")
    for name, score in scores.items():
        logger.info("  %-10s %6.1f %14.1f", name if name == "PyTorch" else f"{name} file", score.ap, score.milliseconds)
    return scores


def _score_detector(detector: Detector, split: Split, min_limit: int) -> Score:
    detector.prepare_for_scoring(min_limit)
    evaluator, seconds = APEvaluator(dataset=split, max_detections=detector.limit), []
    for batch in _iter_batches(detector, split, "Scoring"):
        start = time.perf_counter()
        results = [{"instances": instances} for _, instances in detector.detect_all(batch)]
        seconds.append((time.perf_counter() - start) / _get_batch_size(detector))
        evaluator.process(batch, results)
    return Score(evaluator.evaluate()["bbox"].get("AP", 0.0), 1e3 * statistics.median(seconds))


def _check_ap_loss(export: Export, precision: str, max_ap_loss: float) -> None:
    pytorch_ap, fp32_ap, reduced_ap = (export.scores[name].ap for name in ("PyTorch", "fp32", precision))
    if (ap_loss := pytorch_ap - reduced_ap) > max_ap_loss:
        is_size_loss = pytorch_ap - fp32_ap > fp32_ap - reduced_ap
        remedy = "Choose a --size nearer to the model's input size" if is_size_loss else "Choose a wider --precision"
        raise UserError(
            f"{export.file}: was not written, since its AP of {reduced_ap:.1f} is {ap_loss:.1f} under the "
            f"model's {pytorch_ap:.1f}. {remedy}, or accept the loss with --max-ap-loss {math.ceil(ap_loss)}."
        )
