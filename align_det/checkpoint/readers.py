"""Read a `Checkpoint` from a file, a run directory, a URL or the name of a published model."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import torch
from detectron2.utils.file_io import PathManager
from torch import Tensor

from align_det.checkpoint.download import Download, download_file
from align_det.checkpoint.format import Checkpoint
from align_det.checkpoint.key_mapping import find_key_mapping
from align_det.checkpoint.run_directory import RunDirectory
from align_det.checkpoint.safe_load import CorruptFileError, load_weights_file, verify_checksums
from align_det.checkpoint.zoo import find_zoo_model
from align_det.data.datasets.split import normalize_class_name
from align_det.errors import UserError, get_first_sentence
from align_det.evaluation.evaluator import COCO_IDS

logger = logging.getLogger(__name__)

_STATE_DICT_KEYS = ("model", "state_dict", "blobs")
_DOWNLOAD_ERRORS = (OSError, HTTPException, ValueError)
_DEFAULT_REMEDY = (
    "Download the file manually and pass train.init_checkpoint=FILE, or use random initialization with "
    'train.init_checkpoint="".'
)


def read_checkpoint(source: str | Path, *, trust: bool = False) -> Checkpoint:
    """Read a checkpoint of align_det or of another project.

    Args:
        source: a file, a run directory (its best checkpoint), a URL, zoo://CONFIG, detectron2://PATH or timm://MODEL.
        trust: allow the file to unpickle arbitrary objects, and so to run code.
    """
    source = str(source)
    if zoo_model := find_zoo_model(source):
        download = zoo_model.download
        remedy = f"Try again, or download {download.url} manually and save it as {download.cache_path}."
        with _report_download_errors(source, remedy):
            return zoo_model.attach_metadata(_download_and_read(download, source, trust))
    if source.startswith("timm://"):
        return _convert_external_weights(_load_timm_weights(source), source)
    if source.lower().startswith(("http://", "https://")):
        with _report_download_errors(source):
            return _download_and_read(Download.from_url(source), source, trust)
    return _read_from_file(_resolve_local_path(source), source, trust)


def _download_and_read(download: Download, source: str, trust: bool) -> Checkpoint:
    """Evict a corrupt download: a server may send an error page, or truncate a body that has no Content-Length."""
    try:
        return _read_from_file(download.fetch(), source, trust)
    except CorruptFileError as error:
        download.cache_path.unlink(missing_ok=True)
        raise UserError(
            f"{source}: the download is corrupt ({error.cause}), so it was removed from the cache. "
            f"Try again, or check what {download.url} serves."
        ) from None


def _read_from_file(file: Path, source: str, trust: bool) -> Checkpoint:
    content = load_weights_file(file, trust=trust)
    if isinstance(content, dict) and "format_version" in content:
        verify_checksums(file)
        return Checkpoint.from_dict(content, source)
    return _convert_external_weights(content, source)


def _convert_external_weights(content: Any, source: str) -> Checkpoint:
    weights = _extract_tensors(content)
    if not weights:
        raise UserError(f"{source}: contains no weights. Pass a checkpoint file or a run directory.")
    checkpoint = Checkpoint(weights, origin=source, original_weights=weights)
    if mapping := find_key_mapping(weights):
        logger.info("Converting %s from the format of %s.", source, mapping.name)
        checkpoint.model = mapping.convert_weights(weights)
        checkpoint.classes, config_text = _get_mmdetection_metadata(content)
        checkpoint.required_attributes = mapping.get_required_attributes(config_text)
    return checkpoint


def _get_mmdetection_metadata(content: dict[str, Any]) -> tuple[list[str] | None, str]:
    """Return the class names and the config text, which MMDetection 2 and 3 store under different keys."""
    meta = content.get("meta")
    if not isinstance(meta, dict):
        return None, ""
    classes = meta.get("CLASSES") or (meta.get("dataset_meta") or {}).get("classes")
    config_text = str(meta.get("cfg", meta.get("config")))
    return _normalize_coco_names(classes) if isinstance(classes, list | tuple) else None, config_text


def _normalize_coco_names(classes: Iterable[object]) -> list[str]:
    """Return COCO's spelling of its classes, where early MMDetection has "traffic_light". Keep any other dataset's."""
    names = list(map(str, classes))
    keys = list(map(normalize_class_name, names))
    return keys if sorted(keys) == sorted(COCO_IDS) else names


def _resolve_local_path(source: str) -> Path:
    if "://" in source:
        with _report_download_errors(source):
            return Path(PathManager.get_local_path(source))
    path = Path(source).expanduser()
    file = RunDirectory(path).inference_checkpoint if path.is_dir() else path
    if file is None or not file.is_file():
        raise UserError(f"{source}: found no checkpoint. Pass a checkpoint file or a run directory.")
    return file


def _load_timm_weights(source: str) -> dict[str, Tensor]:
    import timm  # slow to import, and only needed here

    name = source.removeprefix("timm://")
    if not timm.is_model(name):
        raise UserError(f"{source}: timm has no such model. A name looks like timm://resnet18.a1_in1k.")
    with _report_download_errors(source, error_types=(Exception,)):  # the hub client's errors have no common base class
        pretrained = timm.get_pretrained_cfg(name)
        if pretrained and isinstance(pretrained.url, str) and pretrained.url and not pretrained.hf_hub_id:
            # timm would use torch.hub, which has no timeout. It finds the file in torch.hub's cache instead.
            file_name = Path(urlsplit(pretrained.url).path).name
            download_file(pretrained.url, Path(torch.hub.get_dir(), "checkpoints", file_name))
        return timm.create_model(name, pretrained=True).state_dict()


@contextmanager
def _report_download_errors(
    source: str, remedy: str = _DEFAULT_REMEDY, error_types: tuple[type[Exception], ...] = _DOWNLOAD_ERRORS
) -> Iterator[None]:
    try:
        yield
    except error_types as error:
        raise UserError(f"{source}: cannot be downloaded ({get_first_sentence(error)}). {remedy}") from None


def _extract_tensors(content: Any) -> dict[str, Tensor]:
    if not isinstance(content, dict):
        return {}
    content = next((content[key] for key in _STATE_DICT_KEYS if isinstance(content.get(key), dict)), content)
    return {
        str(key).removeprefix("module."): torch.tensor(value) if isinstance(value, np.ndarray) else value
        for key, value in content.items()
        if isinstance(value, Tensor | np.ndarray)
    }
