"""Build a trained model from its checkpoint, and count its parameters and FLOPs."""

import math
import warnings
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Self

from detectron2.config import instantiate
from fvcore.nn import FlopCountAnalysis, parameter_count
from fvcore.nn.jit_handles import get_shape
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from torch import Tensor, nn

from align_det.checkpoint import Checkpoint, load_weights, read_checkpoint
from align_det.checkpoint.format import check_same_model
from align_det.checkpoint.weight_loading import extract_student_checkpoint
from align_det.config import get_detector_config, load_config, to_primitive_config
from align_det.config.allowlist import check_targets, drop_untrusted_training_modules
from align_det.config.resolve import (
    INFERENCE_RULES,
    RuleInputs,
    find_explicit_limits,
    find_horizontal_flips,
    resolve_config,
)
from align_det.data.image_io import WhiteLevel, validate_white_level
from align_det.errors import UserError, get_first_line
from align_det.evaluation.coco_evaluation import assign_category_ids
from align_det.evaluation.error_analysis import DEFAULT_THRESHOLD, get_class_thresholds
from align_det.evaluation.evaluator import COCO_IDS, get_model_limits
from align_det.inference.tiling import TrainedSizes
from align_det.modeling import DetectionModel
from align_det.modeling.meta_arch.base import Limits
from align_det.modeling.meta_arch.rcnn import as_detection_model
from align_det.ops.decompositions import ONNX_DECOMPOSITIONS, DecompositionMode


@dataclass(frozen=True)
class TrainedModel:
    """A single detector in evaluation mode on the CPU, with its preprocessing, class names and thresholds."""

    model: DetectionModel
    cfg: DictConfig
    augmentations: list[Any]  # the test-time resizing
    classes: list[str]
    category_ids: list[Any]  # each class's id in the dataset that it was trained on
    has_class_names: bool  # False if `classes` holds default names
    origin: str
    best_threshold: float  # the score threshold of the best validation F1
    white_level: WhiteLevel = "auto"  # for images of more than 8 bits
    stored_config: dict[str, Any] | None = None  # the checkpoint's config; `cfg` may be the caller's
    limits: Limits | None = None  # the config's; a Detector sets others on the model
    chosen_limits: frozenset[str] = frozenset()  # the fields of `limits` that the user set
    class_thresholds: list[float] | None = None  # per class; None means `best_threshold` for all
    sizes: TrainedSizes | None = None  # None for a run that did not record them

    @property
    def was_trained_with_flips(self) -> bool:
        """Whether training used horizontal flips. If not, a flip may turn one class into another."""
        flips = find_horizontal_flips(DictConfig(self.stored_config or self.cfg))
        return any(flip.get("prob") != 0 for flip in flips.values())

    @classmethod
    def load(
        cls,
        source: str | Path | Checkpoint,
        config: str | Path | DictConfig | None = None,
        *,
        image_size: int | None = None,
        student: bool = False,
        trust: bool = False,
    ) -> Self:
        """Load a model from a path or a `Checkpoint`. `Detector.load` documents the arguments."""
        checkpoint = source if isinstance(source, Checkpoint) else read_checkpoint(source, trust=trust)
        cfg = _get_model_config(checkpoint, config)
        if image_size is not None:
            if not (isinstance(image_size, int) and 0 < image_size <= 10_000):
                raise UserError(f"image_size is {image_size!r}. Give the short side in pixels, up to 10,000.")
            cfg.dataloader.image_size = image_size
        built, augmentations = _build_model(
            cfg, checkpoint.origin, trust=trust or config is not None, is_stored=config is None
        )
        model = as_detection_model(built)
        if config is not None:
            check_same_model(checkpoint, cfg, model.training_only)
        is_student = student or cfg.model.get("predict_with") == "student"
        load_weights(model, extract_student_checkpoint(checkpoint) if is_student else checkpoint, strict=True)

        default_names = COCO_IDS if model.num_classes == len(COCO_IDS) else map(str, range(model.num_classes))
        classes = checkpoint.classes or list(default_names)
        ids = checkpoint.category_ids or (COCO_IDS if classes == list(COCO_IDS) and not checkpoint.config else {})
        category_ids = assign_category_ids(classes, ids)
        return cls(
            model=model.eval(),
            cfg=cfg,
            augmentations=augmentations,
            classes=classes,
            category_ids=category_ids,
            has_class_names=bool(checkpoint.classes),
            origin=checkpoint.origin,
            best_threshold=checkpoint.metrics.get("best_f1/threshold", DEFAULT_THRESHOLD),
            white_level=_get_white_level(checkpoint, cfg),
            stored_config=checkpoint.config,
            limits=get_model_limits(model),
            chosen_limits=find_explicit_limits(cfg),
            class_thresholds=get_class_thresholds(checkpoint.metrics, classes),
            sizes=TrainedSizes.from_stored(checkpoint.sizes, checkpoint.origin),
        )


def is_exported(source: str | PathLike) -> bool:
    path = Path(source)
    return path.suffix.lower() == ".onnx" and not path.is_dir()


def _get_model_config(checkpoint: Checkpoint, config: str | Path | DictConfig | None) -> DictConfig:
    if config is None:
        if checkpoint.config is None:
            raise UserError(
                f"{checkpoint.origin}: comes from another project, so it does not describe its model. "
                'Name its config, as with --config tood_R50_1x, or config="tood_R50_1x" in Python.'
            )
        return DictConfig(checkpoint.config)
    cfg = config.copy() if isinstance(config, DictConfig) else load_config(str(config))
    resolve_config(cfg, RuleInputs(checkpoint=checkpoint), INFERENCE_RULES)
    return cfg


def _get_white_level(checkpoint: Checkpoint, cfg: DictConfig) -> WhiteLevel:
    """Return the white level of training, unless `cfg` sets another."""
    levels = (OmegaConf.select(x, "dataloader.white_level") for x in (cfg, DictConfig(checkpoint.config or {})))
    level = next((level for level in levels if level not in (None, "auto")), "auto")
    return validate_white_level(level)


def _build_model(cfg: DictConfig, origin: str, *, trust: bool, is_stored: bool) -> Sequence[Any]:
    nodes = [get_detector_config(cfg.model), cfg.dataloader.test.augmentations]
    if is_stored:
        try:
            nodes = [to_primitive_config(node, resolve=True) for node in nodes]
        except OmegaConfBaseException as error:
            raise UserError(f"{origin}: its config cannot be read ({get_first_line(error)}).") from None
        nodes[0] = drop_untrusted_training_modules(nodes[0])
    if not trust:
        check_targets(nodes, origin)
    try:
        return instantiate(nodes)
    except ImportError as error:
        raise UserError(f"{origin}: {error}. Install that package, or name the config file that defines it.") from None


def count_parameters(model: nn.Module) -> int:
    return parameter_count(model)[""]


def count_multiply_adds(model: nn.Module, sample: dict[str, Any]) -> int:
    """Count the multiply-adds (FLOPs in fvcore and the papers) of one sample, by tracing the model on the CPU."""
    analysis = FlopCountAnalysis(_TracingAdapter(deepcopy(model).cpu().float()), sample["image"])
    analysis.set_op_handle("aten::scaled_dot_product_attention", _count_attention_flops)
    with warnings.catch_warnings(action="ignore"):
        return int(analysis.unsupported_ops_warnings(False).uncalled_modules_warnings(False).total())


class _TracingAdapter(nn.Module):
    """Give a model tensor inputs and outputs. Detectron2's TracingAdapter cannot be imported without Caffe2."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, image: Tensor) -> list[Tensor]:
        with DecompositionMode(ONNX_DECOMPOSITIONS):  # fvcore counts deformable convolution only if decomposed
            fields = self.model.predict([{"image": image}])[0].get_fields()
        return [getattr(field, "tensor", field) for field in fields.values()]


def _count_attention_flops(inputs: list[Any], outputs: list[Any]) -> int:
    query, key = get_shape(inputs[0]), get_shape(inputs[1])
    return 2 * math.prod(query) * key[-2]
