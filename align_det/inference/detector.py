"""The Python interface to a trained model."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from math import inf
from numbers import Real
from operator import itemgetter
from os import PathLike, fspath
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self, overload

import numpy as np
import torch
from detectron2.structures import Instances
from omegaconf import DictConfig
from PIL import Image

from align_det.batch import Sample
from align_det.data.dataset_mapper import apply_augmentations
from align_det.data.image_io import ImageInput, ImageReader, count_pixels
from align_det.engine.precision import Precision, resolve_device
from align_det.errors import UserError, suggest_name
from align_det.evaluation.evaluator import NO_LIMIT, raise_min_score, replace_max_detections
from align_det.inference.batching import BatchPredictor
from align_det.inference.model_loading import TrainedModel, is_exported
from align_det.inference.tiling import Tile, TiledPredictor
from align_det.modeling.meta_arch.base import Limits
from align_det.modeling.test_time_augmentation import MAX_DETECTIONS, MultiScale
from align_det.utils.prefetch import prefetch
from align_det.visualization import draw_detections

Thresholds = float | Mapping[str, float]  # one for all classes, or per class name


class Detector:
    """Detect objects in a path, encoded image bytes, a PIL image or an RGB array, or in a list of them.

    Each image gives Detectron2 Instances on the CPU, by descending score: `pred_boxes` in the pixels of the
    EXIF-oriented image, `scores`, and `pred_classes`, which index `classes`. A list runs in batches, and no image
    changes another's result. Create one with `Detector.load`, which documents the arguments.
    """

    def __init__(
        self,
        trained: TrainedModel,
        precision: Precision,
        score_threshold: Thresholds | None = None,
        multi_scale: bool = False,
        max_detections: int | None = None,
        *,
        tile: Tile = "auto",
        replay: bool = True,
    ) -> None:
        if max_detections is not None and not (isinstance(max_detections, int) and 0 < max_detections <= NO_LIMIT):
            raise UserError(f"max_detections is {max_detections!r}. Give an integer of at least 1.")
        if multi_scale and trained.cfg.dataloader.masks:
            raise UserError("multi_scale merges only boxes, and this model also gives masks. Omit --multi-scale.")
        self.trained, self.precision, self.multi_scale, self.replay = trained, precision, multi_scale, replay
        self.classes, self.max_detections = trained.classes, max_detections
        self.image_reader = ImageReader(trained.white_level)
        self.limit = max_detections  # the effective limit: the user's, or the model's once it is set
        trained.model.strip_for_inference(precision.device, precision.dtype)
        self.model: Any = trained.model
        self.tiling = TiledPredictor.from_config(
            trained.cfg, trained.sizes, trained.augmentations, tile, trained.best_threshold
        )
        self._batch_predictor: BatchPredictor | None = None
        self._thresholds = trained.class_thresholds or [trained.best_threshold] * len(self.classes)
        self.score_threshold = {} if score_threshold is None else score_threshold

    @classmethod
    def load(
        cls,
        source: str | PathLike,
        config: str | Path | DictConfig | None = None,
        *,
        image_size: int | None = None,
        score_threshold: Thresholds | None = None,
        max_detections: int | None = None,
        device: str | torch.device = "auto",
        precision: str = "auto",
        multi_scale: bool = False,
        tile: Tile = "auto",
        replay: bool = True,
        student: bool = False,
        trust: bool = False,
    ) -> Self:
        """Load a trained model.

        Args:
            source: a run directory (its best checkpoint), a checkpoint, or an exported .onnx file.
            config: the model of another project's checkpoint: a shipped config's name, a file or a config.
            image_size: the short side of the network input, instead of the config's.
            score_threshold: a number for all classes, or a dictionary by class name. By default each class uses the
                threshold of its best validation F1. At 0, the detections are those that evaluation uses.
            max_detections: the maximum per image. By default every detection that reaches its threshold is kept.
            device: "auto", "cpu", "cuda" or "cuda:N".
            precision: "auto", "fp32", "bf16" or "fp16".
            multi_scale: whether to merge the detections of 26 test-time augmentations of each image.
            tile: "auto" tiles an image if downscaling would lose objects of the training size, "off" never tiles,
                and an integer is the tile size in image pixels.
            replay: whether a GPU replays frequent shapes from CUDA graphs, which skips the model's Python hooks.
            student: whether to load a semi-supervised run's student instead of its teacher.
            trust: whether the checkpoint may instantiate components outside the allowlist, and so run code.
        """
        if is_exported(source):
            options = {"config": config, "image_size": image_size, "multi_scale": multi_scale, "student": student}
            options |= {"device": str(device) not in ("auto", "cpu"), "precision": precision not in ("auto", "fp32")}
            trained = _load_exported(source, [name for name, is_set in options.items() if is_set])
            selected_precision = Precision(torch.device("cpu"), "fp32")
        else:
            selected_precision = Precision.resolve(resolve_device(str(device)), precision)
            trained = TrainedModel.load(fspath(source), config, image_size=image_size, student=student, trust=trust)
        return cls(trained, selected_precision, score_threshold, multi_scale, max_detections, tile=tile, replay=replay)

    @overload
    def __call__(self, images: ImageInput) -> Instances: ...
    @overload
    def __call__(self, images: Iterable[ImageInput]) -> list[Instances]: ...
    def __call__(self, images: Any) -> Any:
        if isinstance(images, ImageInput | torch.Tensor) or not isinstance(images, Iterable):
            return self.detect(self.prepare(images))
        return list(self.stream(images))

    def stream(self, images: Iterable[ImageInput]) -> Iterator[Instances]:
        """Yield each image's detections in order, with bounded memory. Images are prefetched to fill batches."""
        # Copy the pixels: a camera may reuse its buffer, and a multi-page file reuses one PIL image.
        copies = (image if isinstance(image, str | PathLike) else self.read_pixels(image).copy() for image in images)
        calls = ((partial(self.prepare, image), count_pixels(image)) for image in copies)
        samples = prefetch(calls, self.batch_predictor.num_threads)
        return (instances for _, instances in self.detect_all(samples))

    def draw(self, image: ImageInput, found: Instances | None = None) -> Image.Image:
        """Draw the detections `found` on `image`. If they are None, run the detector first."""
        pixels = self.read_pixels(image)
        return draw_detections(pixels, self(pixels) if found is None else found, self.classes)

    def read_pixels(self, image: Any) -> np.ndarray:
        """Return the EXIF-oriented image as (H, W, 3) uint8 RGB. High bit depths use the training white level."""
        return self.image_reader.read(image)

    def prepare(self, image: Any) -> Sample:
        """Preprocess `image` into a model input. This uses no device, so it can run on another thread."""
        pixels = self.read_pixels(image)
        resized, _ = apply_augmentations(pixels, self.trained.augmentations, self.model.input_format)
        sample = {"image": resized, "height": pixels.shape[0], "width": pixels.shape[1]}
        return sample | {"pixels": pixels} if self.tiling.may_tile(sample) else sample

    def detect(self, sample: Sample) -> Instances:
        """Return the detections of a sample from `prepare`."""
        ((_, instances),) = self.detect_all([sample])
        return instances

    def detect_all(self, samples: Iterable[Sample]) -> Iterator[tuple[Sample, Instances]]:
        """Yield each sample from `prepare` with its detections."""
        for sample, result in self.tiling.predict(self.batch_predictor, samples, itemgetter("pixels")):
            instances = result["instances"]
            keep = instances.scores >= instances.scores.new_tensor(self._thresholds)[instances.pred_classes]
            yield sample, instances[keep][: self.limit].to("cpu")

    @property
    def batch_predictor(self) -> BatchPredictor:
        if self._batch_predictor is None or self._batch_predictor.model is not self.model:
            use_batches = not self.trained.cfg.dataloader.masks
            self._batch_predictor = BatchPredictor(
                self.model, self.precision, use_batches=use_batches, replay=self.replay
            )
        return self._batch_predictor

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_batch_predictor": None}  # CUDA graphs cannot be copied

    @property
    def class_thresholds(self) -> Mapping[str, float]:
        """The minimum score of each class's detections. Set `score_threshold` to change them."""
        return MappingProxyType(dict(zip(self.classes, self._thresholds, strict=True)))

    @property
    def score_threshold(self) -> Any:
        """The minimum per-class threshold. Set it to a number for all classes, or to a dictionary for some."""
        return min(self._thresholds)

    @score_threshold.setter
    def score_threshold(self, thresholds: Thresholds) -> None:
        by_name = thresholds if isinstance(thresholds, Mapping) else dict.fromkeys(self.classes, thresholds)
        for name, threshold in by_name.items():
            if name not in self.classes:
                raise UserError(f"The model has no class {name!r}. {suggest_name(str(name), self.classes)}")
            if not (isinstance(threshold, Real | torch.Tensor) and 0 <= float(threshold) <= 1):
                raise UserError(f"The score threshold is {threshold!r}. Give a number from 0 to 1.")
        pairs = zip(self.classes, self._thresholds, strict=True)
        self._thresholds = [float(by_name.get(name, previous)) for name, previous in pairs]
        self._set_limits(NO_LIMIT if max(self._thresholds) > 0 else 0)

    def prepare_for_scoring(self, min_limit: int) -> None:
        """Zero the thresholds for AP evaluation, and use the larger of the model's limit and `min_limit`."""
        self._thresholds = [0.0] * len(self.classes)
        self._set_limits(min_limit)

    def _set_limits(self, min_limit: int) -> None:
        """Raise the model's detection limit to at least `min_limit`, unless the user has set `max_detections`."""
        if self.multi_scale:
            self._wrap_multi_scale(min_limit)
        elif self.trained.limits is not None:
            limits = self._raise_limits(self.trained.limits, min_limit)
            self.limit = self.max_detections or limits.max_detections
            # The model filters by min(class_thresholds). Raise its top-k so that detections which a higher
            # per-class threshold removes later do not count toward max_detections.
            top_k = self.limit if len(set(self._thresholds)) == 1 else max(self.limit, min_limit)
            min_score = self.tiling.get_min_score(self.score_threshold)
            self.model.set_limits(raise_min_score(replace_max_detections(limits, top_k), min_score))

    def _wrap_multi_scale(self, min_limit: int) -> None:
        """Wrap the model in `MultiScale`. It keeps its `min_score`, since boxes under the threshold also vote."""
        trained, threshold = self.trained, self.score_threshold
        model_limits = trained.limits or trained.model.limits  # the latter raises, with the reason
        model_limits = replace(model_limits, max_detections=max(model_limits.max_detections, MAX_DETECTIONS))
        limits = self._raise_limits(model_limits, min_limit)
        self.limit = self.max_detections or limits.max_detections
        trained.model.set_limits(replace_max_detections(limits, max(limits.max_detections, self.limit)))
        at_any_score = model_limits.max_detections if threshold > 0 else self.limit
        size = trained.cfg.dataloader.image_size
        self.model = MultiScale(trained.model, size, at_any_score, threshold or inf, trained.was_trained_with_flips)

    def _raise_limits(self, limits: Limits, min_limit: int) -> Limits:
        """Raise `limits` to allow `min_limit` detections, except for the fields that the user set for training."""
        raised = replace_max_detections(limits, max(limits.max_detections, min_limit))
        return replace(raised, **{name: getattr(limits, name) for name in self.trained.chosen_limits})


def _load_exported(source: str | PathLike, conflicting_options: list[str]) -> TrainedModel:
    """Load an ONNX file. `conflicting_options` names the given options that the export has already fixed."""
    if conflicting_options:
        raise UserError(
            f"{source}: an exported file runs on the CPU, as it was exported. "
            f"Leave out --{conflicting_options[0].replace('_', '-')}, or use the run that it came from."
        )
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise UserError("An exported file requires onnx and onnxruntime: pip install onnx onnxruntime")
    from align_det.inference.onnx_model import load_exported

    return load_exported(Path(source).expanduser())
