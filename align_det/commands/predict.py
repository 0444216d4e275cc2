"""`align-det predict`: detect objects in images and videos, and write detections.json and visualizations."""

import json
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from detectron2.structures import Instances
from PIL import Image

from align_det.batch import Sample
from align_det.commands.prelabel import LABELS_DIRECTORY, PrelabelWriter, open_prelabel_writer
from align_det.commands.run import load_detector
from align_det.data.image_io import (
    IMAGE_SUFFIXES,
    UNSUPPORTED_SUFFIXES,
    ImageReader,
    ImageReadError,
    count_pixels,
    is_multipage,
)
from align_det.data.video_io import VIDEO_SUFFIXES, Frame, VideoReader, VideoWriter
from align_det.errors import UserError
from align_det.evaluation.coco_evaluation import to_coco_results
from align_det.inference import Detector
from align_det.training.build import create_output_directory
from align_det.training.job import Paths, expand_user_path, to_path_list
from align_det.utils.env import isolate_global_state
from align_det.utils.file_io import UniqueNameGenerator, exists, temporary_path, walk_directory, write_image
from align_det.utils.logger import configure_logging, create_progress_bar
from align_det.utils.prefetch import BoundedExecutor, prefetch
from align_det.utils.text import escape_control_chars

logger = logging.getLogger(__name__)

_MAX_PENDING_FRAMES = 16  # so that inference does not wait for a whole batch to be drawn
VISUALIZATION_SUFFIX = "_detections"  # ends each visualization's stem, so that no user image is overwritten
ErrorCallback = Callable[[object], None]


@dataclass(frozen=True)
class Predictions:
    file: Path  # detections.json
    images: int  # including video frames and pages
    objects: int
    skipped: list[str]  # the error message of each input that could not be read or drawn
    labels: Path | None = None  # the pre-labeled dataset, if requested

    def detections(self) -> list[dict[str, Any]]:
        """Read `file`: COCO results, each with its `file_name` and `category_name`."""
        return json.loads(self.file.read_text()) if self.images else []


def predict(
    source: str | PathLike,
    inputs: Paths,
    output: str | PathLike,
    *,
    draw: bool = True,
    labels: str | None = None,
    **options: Any,
) -> Predictions:
    """Write detections.json and visualizations for images and videos. Unreadable inputs are skipped.

    Args:
        source: a run directory, a checkpoint or an exported file.
        inputs: one or more images, videos or directories.
        output: the output directory.
        draw: whether to write a visualization of each input.
        labels: "coco", "yolo" or "voc", to also write the images and their detections as a dataset.
        options: keyword arguments of `Detector.load`.
    """
    files = list(map(expand_user_path, to_path_list(inputs, "inputs")))
    with isolate_global_state(), configure_logging():
        detector = load_detector(source, options)
        return write_predictions(detector, files, expand_user_path(output), draw=draw, labels=labels)


def write_predictions(
    detector: Detector, sources: Sequence[Path], output: Path, *, draw: bool, labels: str | None = None
) -> Predictions:
    """Run `predict` with a loaded detector. On KeyboardInterrupt, write the completed results and re-raise."""
    failures: list[str] = []

    def skip(message: object) -> None:
        failures.append(str(message))
        logger.warning("Skipped %s", message)

    inputs = find_inputs(sources, output, skip)
    if not inputs:
        raise UserError("Found no images or videos to predict on.")
    create_output_directory(output, "--output")
    file, was_interrupted = output / "detections.json", False
    with temporary_path(file) as temporary_file:
        with (
            open_prelabel_writer(detector, labels, output) if labels else nullcontext() as prelabels,
            temporary_file.open("wb") as stream,
            closing(VisualizationWriter(inputs, output, skip)) as visualizations,
        ):
            results = _ResultWriter(stream, detector, visualizations if draw else None, prelabels)
            try:
                _detect_all(detector, read_frames(inputs, detector.image_reader, skip), results, skip)
                visualizations.finish_video()
            except KeyboardInterrupt:
                was_interrupted = True
            results.finish()
        if was_interrupted and file.exists():
            file = output / "detections_interrupted.json"
        if results.num_images:  # otherwise keep any earlier results
            temporary_file.replace(file)
            results.log_summary(file)
    if was_interrupted:
        raise KeyboardInterrupt
    dataset = output / LABELS_DIRECTORY if labels and results.num_images else None
    return Predictions(file, results.num_images, results.num_objects, failures, dataset)


def _detect_all(
    detector: Detector, frames: Iterator[Frame | Path], results: "_ResultWriter", skip: ErrorCallback
) -> None:
    """Run inference while background threads decode the next frames and save the previous results."""

    def prepare_sample(item: Frame | Path) -> Sample | ImageReadError:
        try:
            frame = item if isinstance(item, Frame) else Frame(item, detector.image_reader.read_file(item))
        except ImageReadError as error:
            return error
        return detector.prepare(frame.pixels) | {"frame": frame}

    def iter_samples() -> Iterator[Sample]:
        calls = ((partial(prepare_sample, x), count_pixels(x.pixels if isinstance(x, Frame) else x)) for x in frames)
        for sample in prefetch(calls, detector.batch_predictor.num_threads):
            if isinstance(sample, ImageReadError):
                skip(sample)
            else:
                yield sample

    with closing(BoundedExecutor[None](num_threads=1, max_pending=_MAX_PENDING_FRAMES)) as executor:
        try:
            for sample, instances in detector.detect_all(iter_samples()):
                executor.submit(partial(results.add, sample["frame"], instances), sample["height"] * sample["width"])
        finally:
            list(executor.drain())


class VisualizationWriter:
    """Write visualizations under unique names. A write error skips only the affected file.

    Args:
        inputs: the result of `find_inputs`. No input is ever overwritten.
        output: the output directory.
        skip: called with each write error.
    """

    def __init__(self, inputs: dict[Path, Path], output: Path, skip: ErrorCallback) -> None:
        self.inputs, self.output, self.skip = inputs, output, skip
        self.protected = {_normalize_path(file) for file in inputs}
        self.names = defaultdict[str, UniqueNameGenerator](UniqueNameGenerator)  # by directory and suffix
        self.video: VideoWriter | None = None

    def add(self, frame: Frame, visualization: Image.Image) -> None:
        if not frame.frame_index:
            self.finish_video()
        with self._report_errors():
            if frame.fps is None:
                write_image(self._make_output_path(frame, ".jpg"), visualization)
            elif frame.frame_index == 0:
                self.video = VideoWriter(self._make_output_path(frame, ".mp4"), visualization.size, frame.fps)
            video, self.video = self.video, None  # after a write error, the video's later frames are dropped
            if video is not None:
                video.write(np.asarray(visualization))
            self.video = video

    def finish_video(self) -> None:
        video, self.video = self.video, None
        if video is not None:
            with self._report_errors():
                video.close()

    def close(self) -> None:
        """Keep an incomplete video, unless it would overwrite an existing file."""
        if self.video is not None and self.video.file.exists():
            self.video.discard()
        else:
            self.finish_video()

    def _make_output_path(self, frame: Frame, suffix: str) -> Path:
        name = self.inputs[frame.source]
        directory = self.output / name.parent
        create_output_directory(directory, "--output")
        stem = f"{name.stem}-page{frame.frame_index + 1}" if frame.frame_index else name.stem
        names = self.names[_normalize_path(directory) + suffix]
        while True:
            file = directory / f"{names.generate(stem)}{VISUALIZATION_SUFFIX}{suffix}"
            if _normalize_path(file) not in self.protected:
                return file

    @contextmanager
    def _report_errors(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self.skip(error)


def _normalize_path(path: Path) -> str:
    return os.path.realpath(path).casefold()


class _ResultWriter:
    """Stream each frame's detections, pre-labels and visualization to disk."""

    def __init__(
        self,
        stream: BinaryIO,
        detector: Detector,
        visualizations: VisualizationWriter | None,
        prelabels: PrelabelWriter | None,
    ) -> None:
        self.stream, self.detector, self.visualizations, self.prelabels = stream, detector, visualizations, prelabels
        self.num_images = self.num_objects = self.num_images_at_limit = 0
        self.tiled_before = detector.tiling.num_tiled_images
        stream.write(b"[")

    def add(self, frame: Frame, instances: Instances) -> None:
        if self.prelabels is not None:
            instances = self.prelabels.add(frame, instances)
        location: dict[str, Any] = {"file_name": str(frame.source)}
        if frame.frame_index is not None:
            location["frame"] = frame.frame_index
        entries = to_coco_results(instances, self.num_images, self.detector.trained.category_ids)
        for entry, class_id in zip(entries, instances.pred_classes.tolist(), strict=True):
            line = json.dumps(entry | location | {"category_name": self.detector.classes[class_id]})
            self.stream.write(f"{',' if self.num_objects else ''}\n{line}".encode())
            self.num_objects += 1
        self.num_images += 1
        self.num_images_at_limit += len(instances) == self.detector.limit
        if self.visualizations is not None:
            self.visualizations.add(frame, self.detector.draw(frame.pixels, instances))

    def finish(self) -> None:
        self.stream.write(b"\n]\n")
        self.stream.flush()
        os.fsync(self.stream.fileno())

    def log_summary(self, file: Path) -> None:
        lowest, highest = self.detector.score_threshold, max(self.detector.class_thresholds.values())
        scores = f"{lowest:g}" if lowest == highest else f"{lowest:g} to {highest:g} by class"
        summary = f"{self.num_objects} objects in {self.num_images} images (score threshold: {scores})"
        logger.info("Detected %s. The results are in %s.", summary, file)
        num_tiled = self.detector.tiling.num_tiled_images - self.tiled_before
        if num_tiled:
            logger.info("%d of the images were tiled.", num_tiled)
        if self.num_images_at_limit:
            reached = f"{self.num_images_at_limit} of the images reached the limit of {self.detector.limit} detections"
            logger.info("%s. --max-detections changes it.", reached)


def find_inputs(sources: Sequence[Path], output: Path, skip: ErrorCallback) -> dict[Path, Path]:
    """Map each input file to its path relative to the source that contains it."""
    inputs: dict[Path, Path] = {}
    for source in sources:
        if not source.is_dir():
            inputs[source] = Path(source.name)
            continue
        files = sorted((file for file in _iter_files(source, skip) if not _is_visualization(file, output)), key=str)
        inputs |= {file: file.relative_to(source) for file in files}
        if not files:
            skip(f"{source}: holds no images or videos.")
    return inputs


def read_frames(files: Iterable[Path], reader: ImageReader, skip: ErrorCallback) -> Iterator[Frame | Path]:
    """Yield video frames and pages. Yield a single-image file as its path, so that threads can decode it."""
    for file in create_progress_bar("Predicting", iterable=files, unit="file"):
        try:
            if file.suffix.lower() in VIDEO_SUFFIXES:
                yield from _read_video_frames(file)
            elif is_multipage(file):
                yield from _read_pages(file, reader)
            else:
                yield file
        except ImageReadError as error:
            skip(error)


def _iter_files(directory: Path, skip: ErrorCallback) -> Iterator[Path]:
    for parent, names in walk_directory(
        directory, lambda error: skip(f"{error.filename}: cannot be listed ({error.strerror}).")
    ):
        for file in (Path(parent, name) for name in sorted(names)):
            if file.suffix.lower() in IMAGE_SUFFIXES | VIDEO_SUFFIXES:
                yield file
            elif file.suffix.lower() in UNSUPPORTED_SUFFIXES:
                skip(f"{file}: is in a format that cannot be read. Convert it to JPEG or PNG.")
            elif not exists(file):  # for example, a link into an unmounted disk
                skip(f"{file}: is a broken symbolic link. Repair or remove it.")


def _is_visualization(file: Path, output: Path) -> bool:
    return file.stem.endswith(VISUALIZATION_SUFFIX) and Path(os.path.realpath(file)).is_relative_to(output.resolve())


def _read_video_frames(file: Path) -> Iterator[Frame]:
    video = VideoReader(file)
    frames = create_progress_bar(
        escape_control_chars(file.name), iterable=video.iter_frames(), total=video.num_frames, unit="frame"
    )
    for frame_index, pixels in enumerate(frames):
        yield Frame(file, pixels, frame_index, video.fps)


def _read_pages(file: Path, reader: ImageReader) -> Iterator[Frame]:
    num_pages = 0
    try:
        for pixels in reader.read_pages(file):
            yield Frame(file, pixels, num_pages)
            num_pages += 1
    except ImageReadError as error:
        raise ImageReadError(f"{file}, from page {num_pages + 1} on", error.cause) from None
