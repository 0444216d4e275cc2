"""Distill a trained model into another architecture, through Consistent-Teacher's pseudo-labels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from align_det.batch import BUCKET_DIVISIBILITY, ImageBatch
from align_det.errors import UserError
from align_det.modeling.meta_arch.base import DetectionModel
from align_det.modeling.roles import STUDENT
from align_det.modeling.semi_supervised.pseudo_labels import TeacherDetections, compact_by_mask, get_padded_detections
from align_det.modeling.semi_supervised.teacher import ConsistentTeacher
from align_det.ops.host import device_constant


@dataclass(frozen=True)
class FrozenTeacher:
    """Run a trained model on a student's images, converting the image size, channel order and class ids."""

    model: DetectionModel  # stripped for inference, on the student's device
    scale_factor: float  # the teacher's image size divided by the student's
    student_classes: Sequence[int]  # for each teacher class, the id of the student class with the same name, or -1

    def __call__(self, images: ImageBatch, input_format: str) -> tuple[Tensor, ...]:
        pixels, device = images.pixels, images.pixels.device
        height, width = pixels.shape[1:3]
        unit = BUCKET_DIVISIBILITY
        rows, columns = (unit * max(1, round(self.scale_factor * side / unit)) for side in (height, width))
        if (rows, columns) != (height, width):
            planes = F.interpolate(pixels.permute(0, 3, 1, 2).float(), (rows, columns), mode="bilinear", antialias=True)
            pixels = planes.permute(0, 2, 3, 1).contiguous()
        if input_format != self.model.input_format:
            pixels = pixels.flip(-1)
        factors = device_constant((columns / width, rows / height), torch.float32, device)
        resized = ImageBatch(pixels, (images.sizes * factors).round().long())
        boxes, scores, classes = get_padded_detections(self.model, self.model.outputs(resized), resized.sizes)

        classes = device_constant(tuple(self.student_classes), torch.int64, device)[classes]
        return compact_by_mask(classes >= 0, scores.shape[1], boxes / factors.tile(2), scores, classes)

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # a copy of the student, such as its EMA, shares the teacher


class Distillation(ConsistentTeacher):
    """A ConsistentTeacher with a frozen teacher, which `set_teacher` provides and checkpoints do not store."""

    teacher: FrozenTeacher | None
    needs_teacher_hook = False  # the teacher's weights are fixed

    def set_teacher(self, teacher: FrozenTeacher) -> None:
        self.teacher = teacher
        self.is_replayable = self.student.is_replayable and teacher.model.is_replayable

    def copies(self) -> dict[str, DetectionModel]:
        return {STUDENT: self.student}

    def run_teacher(self, weak: ImageBatch, *, by_object: bool = True) -> TeacherDetections:
        """Group by object by default. The low score threshold would otherwise label one object with several classes."""
        detections = super().run_teacher(weak, by_object=by_object)
        return detections if self.soft_labels else replace(detections, class_scores=None)

    def _build_teacher(self) -> None:
        return None

    def _detect(self, images: ImageBatch) -> tuple[Tensor, ...]:
        if self.teacher is None:
            raise UserError("This Distillation model has no teacher. Train it with align-det train --teacher RUN.")
        return self.teacher(images, self.input_format)
