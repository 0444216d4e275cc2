"""Builders shared by training and evaluation."""

from pathlib import Path

import torch
from omegaconf import DictConfig

from align_det.config import build_from_config
from align_det.data.loaders import get_default_num_workers
from align_det.engine.precision import Precision
from align_det.errors import UserError
from align_det.modeling import DetectionModel
from align_det.modeling.meta_arch.rcnn import as_detection_model


def build_model(cfg: DictConfig, device: torch.device) -> DetectionModel:
    return as_detection_model(build_from_config(cfg.model).to(device, memory_format=torch.channels_last))


def select_precision(cfg: DictConfig, device: torch.device) -> Precision:
    return Precision.resolve(device, cfg.train.amp.precision if cfg.train.amp.enabled else "fp32")


def get_num_workers(loader_cfg: DictConfig, device: torch.device) -> int:
    return get_default_num_workers(device.type) if loader_cfg.num_workers is None else loader_cfg.num_workers


def create_output_directory(path: Path, setting: str = "--output") -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"{path}: cannot be created ({error.strerror}). Choose another {setting}.") from None
