"""The model zoo: official weights for the shipped configs, addressed as `zoo://CONFIG`."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from align_det.checkpoint.download import Digest, Download
from align_det.checkpoint.format import Checkpoint
from align_det.config.compose import ZOO_SCHEME
from align_det.config.loading import get_config, list_shipped_configs, to_primitive_config
from align_det.errors import UserError, suggest_name
from align_det.evaluation.evaluator import COCO_IDS

logger = logging.getLogger(__name__)

# Published file names end in a prefix of the file's hash: SHA-256, or MD5 in Detectron2's zoo.
_URL_HASH_PATTERNS = {"sha256": r"-([0-9a-f]{8})\.pth$", "md5": r"/model_final_([0-9a-f]{6})\.pkl$"}


@dataclass(frozen=True)
class Benchmark:
    name: str  # the dataset of the published AP
    classes: tuple[str, ...]  # in the order of the weights' rows
    category_ids: Mapping[str, Any]


@dataclass(frozen=True)
class ZooModel:
    config: str
    ap: float
    url: str
    license: str = "Apache-2.0"  # the publishing repository's
    benchmark: Benchmark = Benchmark("COCO val2017", tuple(COCO_IDS), COCO_IDS)

    @property
    def source(self) -> str:
        return ZOO_SCHEME + self.config

    @property
    def download(self) -> Download:
        matches = {algorithm: re.search(pattern, self.url) for algorithm, pattern in _URL_HASH_PATTERNS.items()}
        digest = next((Digest(algorithm, match[1]) for algorithm, match in matches.items() if match), None)
        return Download(self.url, self.config + (".pkl" if self.url.endswith(".pkl") else ".pth"), digest)

    @property
    def is_cached(self) -> bool:
        return self.download.cache_path.is_file()

    def attach_metadata(self, weights: Checkpoint) -> Checkpoint:
        """Return the published `weights` with the config, classes and category IDs of an align_det checkpoint."""
        classes = list(self.benchmark.classes)
        if weights.classes and sorted(weights.classes) == sorted(classes):
            classes = weights.classes  # the order stored in the file takes precedence
        config = to_primitive_config(get_config(self.config))
        return replace(weights, config=config, classes=classes, category_ids=dict(self.benchmark.category_ids))


def _make_mmdet_url(recipe: str, version: str) -> str:
    method = recipe.partition("_")[0]
    return f"https://download.openmmlab.com/mmdetection/v2.0/{method}/{recipe}/{recipe}{version}.pth"


_RANK_DETR = "https://cloud.tsinghua.edu.cn/f/{}/?dl=1"
_CONSISTENT_TEACHER = (
    "https://github.com/Adamdad/ConsistentTeacher/releases/download/v1.0.0/consistent_teacher_r50_fpn_{}.pth"
)
_DETECTRON2 = "https://dl.fbaipublicfiles.com/detectron2/COCO-Detection"
_DETREX = "https://github.com/IDEA-Research/detrex-storage/releases/download/v0.4.0"
_FCOS = "fcos_center-normbbox-centeronreg-giou_r50_caffe_fpn_gn-head_1x_coco"
_VOC_CLASSES = (
    *("train", "car", "cat", "chair", "person", "diningtable", "sofa", "horse", "bicycle", "bird"),
    *("cow", "aeroplane", "tvmonitor", "bottle", "pottedplant", "boat", "sheep", "bus", "motorbike", "dog"),
)

_MODELS = (
    ZooModel("tood_R50_1x", 42.4, _make_mmdet_url("tood_r50_fpn_1x_coco", "_20211210_103425-20e20746")),
    ZooModel(
        "tood_R50_anchor_based_1x",
        42.4,
        _make_mmdet_url("tood_r50_fpn_anchor_based_1x_coco", "_20211214_100105-b776c134"),
    ),
    ZooModel("tood_R50_2x", 44.5, _make_mmdet_url("tood_r50_fpn_mstrain_2x_coco", "_20211210_144231-3b23174c")),
    ZooModel("tood_R101_2x", 46.1, _make_mmdet_url("tood_r101_fpn_mstrain_2x_coco", "_20211210_144232-a18f53c8")),
    ZooModel("tood_X101_2x", 47.6, _make_mmdet_url("tood_x101_64x4d_fpn_mstrain_2x_coco", "_20211211_003519-a4f36113")),
    ZooModel(
        "tood_R101_dcn_2x",
        49.3,
        _make_mmdet_url("tood_r101_fpn_dconv_c3-c5_mstrain_2x_coco", "_20211210_213728-4a824142"),
    ),
    ZooModel("atss_R50_1x", 39.4, _make_mmdet_url("atss_r50_fpn_1x_coco", "_20200209-985f7bd0")),
    ZooModel("fcos_R50_1x", 38.7, _make_mmdet_url(_FCOS, "-0a0d75a8")),
    ZooModel(
        "retinanet_R50_1x",
        37.4,
        f"{_DETECTRON2}/retinanet_R_50_FPN_1x/190397773/model_final_bfca0b.pkl",
        license="CC BY-SA 3.0",
    ),
    ZooModel("rank_detr_R50_12ep", 50.2, _RANK_DETR.format("4cc3dea3c2f64360894f")),
    ZooModel("rank_detr_R50_36ep", 51.2, _RANK_DETR.format("761f8e9e5bc74d2fa4ce")),
    ZooModel("rank_detr_SwinT_12ep", 52.7, _RANK_DETR.format("b32aae34fce449aa9aca")),
    ZooModel("rank_detr_SwinT_36ep", 54.7, _RANK_DETR.format("649dc9b265a641f5be5c")),
    ZooModel("rank_detr_SwinL_12ep", 57.3, _RANK_DETR.format("b03f2e1a148045e78619")),
    ZooModel("rank_detr_SwinL_36ep", 58.2, _RANK_DETR.format("34912e493fb644dd8bf4")),
    ZooModel("h_detr_R50_12ep", 49.1, f"{_DETREX}/h_deformable_detr_r50_two_stage_12ep_modified_train_net.pth"),
    ZooModel("consistent_teacher_R50_2pct", 30.7, _CONSISTENT_TEACHER.format("coco_180k_2p_iter_180000-493d5051")),
    ZooModel("consistent_teacher_R50_5pct", 36.6, _CONSISTENT_TEACHER.format("coco_180k_5p_iter_180000-d70a9307")),
    ZooModel("consistent_teacher_R50_10pct", 40.2, _CONSISTENT_TEACHER.format("coco_180k_10p_iter_180000-fbb93d50")),
    ZooModel(
        "consistent_teacher_R50_10pct_2x8", 38.0, _CONSISTENT_TEACHER.format("coco_180k_10p_2x8_iter_180000-03e55f57")
    ),
    ZooModel(
        "consistent_teacher_R50_full", 48.2, _CONSISTENT_TEACHER.format("coco_720k_fulldata_iter_720000-d932808f")
    ),
    ZooModel(
        "consistent_teacher_R50_voc",
        59.0,
        _CONSISTENT_TEACHER.format("voc0712_72k_iter_72000-6ffc1c06"),
        benchmark=Benchmark("VOC2007 test", _VOC_CLASSES, {}),
    ),
)
ZOO = {model.config: model for model in _MODELS}


def find_zoo_model(source: str) -> ZooModel | None:
    """Return the model that a zoo://CONFIG source names, or None if `source` has another scheme."""
    if not source.startswith(ZOO_SCHEME):
        return None
    name = source.removeprefix(ZOO_SCHEME)
    if name in ZOO:
        return ZOO[name]
    if name in list_shipped_configs():
        raise UserError(f"{source}: that config has no published weights with a direct link. See `align-det zoo`.")
    raise UserError(f"{source}: the zoo has no such model. {suggest_name(name, ZOO, ZOO_SCHEME)}")


def log_published_ap(source: str, metrics: Mapping[str, float], num_images: int) -> None:
    """Log the measured and the published AP, if `source` is a zoo model."""
    model = find_zoo_model(source)
    if model and "bbox/AP" in metrics:
        measured = f"{metrics['bbox/AP']:.1f} on these {num_images} images"
        logger.info("Measured AP: %s. Published AP: %.1f on %s.", measured, model.ap, model.benchmark.name)
