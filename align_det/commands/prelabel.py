"""`align-det predict --labels`: write detections as a pre-labeled dataset for manual correction."""

import csv
import io
import json
import logging
import os
import re
import shutil
import tempfile
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from detectron2.structures import Instances
from PIL import ExifTags, Image

from align_det.data.datasets.split import Record, make_annotation, make_record
from align_det.data.formats.writers import LABEL_WRITERS, LabelWriter, build_labeling_config, build_task
from align_det.data.video_io import Frame
from align_det.errors import UserError, check_choice
from align_det.evaluation.active_learning import MIN_SCORE_RATIO, compute_uncertainty, make_thumbnail, rank_for_labeling
from align_det.inference import Detector
from align_det.training.build import create_output_directory
from align_det.utils.file_io import UniqueNameGenerator, write_image, write_text

logger = logging.getLogger(__name__)

LABELS_DIRECTORY = "labels"
# Image lists have one name per line, and their parsers strip it, skip comments and convert backslashes.
_UNSAFE_NAME_CHARACTERS = re.compile(r"""[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff\\"]|^[\s.#]|\s$""")
_SUFFIXES = {"JPEG": ".jpg", "MPO": ".jpg", "PNG": ".png"}  # the formats that every labeling tool supports


@contextmanager
def open_prelabel_writer(detector: Detector, format_name: str, output: Path) -> Iterator["PrelabelWriter"]:
    """Yield a writer of `output`/labels. The directory appears atomically when the context exits.

    Args:
        detector: its thresholds are lowered within the context, since the labeling order uses low-confidence boxes.
        format_name: "coco", "yolo" or "voc".
        output: the output directory of `predict`.
    """
    check_choice("--labels", format_name, LABEL_WRITERS)
    directory = output / LABELS_DIRECTORY
    if os.path.lexists(directory):
        raise UserError(f"{directory}: exists, and may hold corrected labels. Move it, or choose another --output.")
    create_output_directory(output, "--output")
    thresholds = dict(detector.class_thresholds)
    with tempfile.TemporaryDirectory(".partial", f".{LABELS_DIRECTORY}.", output) as staging:
        writer = PrelabelWriter(Path(staging, LABELS_DIRECTORY), LABEL_WRITERS[format_name], thresholds)
        detector.score_threshold = {name: MIN_SCORE_RATIO * threshold for name, threshold in thresholds.items()}
        try:
            yield writer
        finally:
            detector.score_threshold = thresholds
        if writer.images:
            writer.finish(output)


@dataclass(frozen=True)
class _LabeledImage:
    record: Record
    source: str
    frame: int | None
    uncertainty: float
    thumbnail: np.ndarray


class PrelabelWriter:
    """Save each image as it is added, and write the labels in `finish`, once the labeling order is known."""

    def __init__(self, temporary_directory: Path, label_writer: LabelWriter, thresholds: dict[str, float]) -> None:
        self.temporary_directory, self.label_writer = temporary_directory, label_writer
        self.classes, self.thresholds = list(thresholds), torch.tensor(list(thresholds.values()))
        self.images: list[_LabeledImage] = []
        self.names = UniqueNameGenerator()
        self.names.generate("classes")  # reserved: YOLO parsers read classes.txt as the class list
        (temporary_directory / label_writer.image_directory).mkdir(parents=True)

    def add(self, frame: Frame, instances: Instances) -> Instances:
        """Add a frame, and return the detections that reach their class thresholds, which become its labels."""
        kept = instances[instances.scores >= self.thresholds[instances.pred_classes]]
        height, width = frame.pixels.shape[:2]
        record = make_record(self._save_image(frame), len(self.images), width, height)
        rows = zip(kept.pred_boxes.tensor.tolist(), kept.pred_classes.tolist(), kept.scores.tolist(), strict=True)
        record["annotations"] = [make_annotation(box, class_id, score=score) for box, class_id, score in rows]
        source, uncertainty = str(frame.source.absolute()), compute_uncertainty(instances, self.thresholds)
        self.images.append(_LabeledImage(record, source, frame.frame_index, uncertainty, make_thumbnail(frame.pixels)))
        return kept

    def finish(self, output: Path) -> None:
        order = rank_for_labeling([x.uncertainty for x in self.images], [x.thumbnail for x in self.images])
        images = [self.images[index] for index in order]
        records = [image.record for image in images]
        image_directory = f"{LABELS_DIRECTORY}/{self.label_writer.image_directory}"
        self.label_writer.write(self.temporary_directory, records, self.classes)

        tasks = (json.dumps(build_task(record, self.classes, image_directory)) for record in records)
        write_text(output / "label_studio_tasks.json", "[\n" + ",\n".join(tasks) + "\n]\n")
        write_text(output / "label_studio_interface.xml", build_labeling_config(self.classes))
        directory, order_file = output / LABELS_DIRECTORY, output / "labelling_order.csv"
        write_text(order_file, _format_csv(images, image_directory))
        self.temporary_directory.rename(directory)
        logger.info(
            "Wrote %d model-labeled images to %s. Correct them in the order of %s.", len(images), directory, order_file
        )

    def _save_image(self, frame: Frame) -> str:
        """Copy the file if every tool would display the model's pixels, and otherwise encode those pixels."""
        stem = _UNSAFE_NAME_CHARACTERS.sub("_", unicodedata.normalize("NFC", frame.source.stem))
        if frame.fps is not None:
            stem, suffix, is_copied = f"{stem}-frame{frame.frame_index:06d}", ".jpg", False
        elif frame.frame_index is not None:
            stem, suffix, is_copied = f"{stem}-page{frame.frame_index + 1}", ".png", False
        else:
            suffix, is_copied = _inspect_image_file(frame.source)
        file = self.temporary_directory / self.label_writer.image_directory / f"{self.names.generate(stem)}{suffix}"
        if is_copied:
            shutil.copyfile(frame.source, file)
        else:
            write_image(file, Image.fromarray(frame.pixels))
        return file.name


def _inspect_image_file(file: Path) -> tuple[str, bool]:
    """Return the output suffix, and whether `file` is an opaque 8-bit JPEG or PNG without an EXIF rotation."""
    if file.suffix.lower() not in (".jpg", ".jpeg", ".png"):
        return ".png", False
    with Image.open(file) as image:
        is_copyable = (
            image.format in _SUFFIXES
            and image.mode in ("RGB", "L")
            and ";16" not in str(image.tile[0].args)
            and "transparency" not in image.info
            and image.getexif().get(ExifTags.Base.Orientation, 1) == 1
        )
        return _SUFFIXES.get(image.format or "", ".png"), is_copyable


def _format_csv(images: list[_LabeledImage], image_directory: str) -> str:
    """Format the labeling order. Both paths start with a directory, so a spreadsheet parses neither as a formula."""
    text = io.StringIO()
    table = csv.writer(text, lineterminator="\n")
    table.writerow(["image", "doubt", "boxes", "source", "frame"])
    for image in images:
        file, boxes = f"{image_directory}/{image.record['file_name']}", len(image.record["annotations"])
        table.writerow([file, f"{image.uncertainty:.2f}", boxes, image.source, image.frame])
    return text.getvalue()
