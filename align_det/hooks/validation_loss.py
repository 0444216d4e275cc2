"""A hook that computes the training losses on the validation split."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from copy import deepcopy

import torch
from detectron2.config import instantiate
from detectron2.engine import HookBase
from detectron2.utils import comm
from detectron2.utils.events import EventStorage

from align_det.batch import Sample
from align_det.data import Split
from align_det.data.dataset_mapper import DatasetMapper
from align_det.data.loaders import MappedDataset, load_batches
from align_det.errors import UserError
from align_det.modeling import DetectionModel
from align_det.ops.conv import BatchNorm, Dropout
from align_det.ops.distributed import disable_collectives
from align_det.ops.phases import find_phase_switches
from align_det.training.build import get_num_workers

logger = logging.getLogger(__name__)


class ValidationLoss(HookBase):
    """Add validation/total_loss and its terms to each evaluation, computed with the evaluated weights.

    A phased model always uses its last phase, so that the values are comparable across a run.

    Args:
        batch_size: images per forward pass. Losses are normalized per batch, so they do not depend on the world size.
    """

    allows_replay = True

    def __init__(self, batch_size: int = 4) -> None:
        if not (isinstance(batch_size, int) and batch_size > 0):
            raise UserError(f"ValidationLoss's batch_size is {batch_size!r}. Set it to an integer of at least 1.")
        self.batch_size = batch_size

    def validation_metrics(self, model: DetectionModel, split: Split) -> dict[str, float]:
        copy, precision, sums = _copy_for_loss(model), self.trainer.precision, []
        # A separate EventStorage keeps the scalars that Detectron2's modules log out of the training metrics.
        with torch.no_grad(), disable_collectives(), EventStorage(), precision.kernel_context(), precision.autocast():
            for samples in self._load_local_batches(split, copy.input_format):
                torch.manual_seed(0)  # for modules that sample; each training iteration reseeds
                sums.append({name: len(samples) * loss.item() for name, loss in copy.loss(samples).items()})

        means = defaultdict[str, float](float)
        for batch in (batch for rank_sums in comm.all_gather(sums) for batch in rank_sums):
            for name, value in [("total_loss", sum(batch.values())), *batch.items()]:
                means[f"validation/{name}"] += value / len(split.records)
        logger.info("Validation loss: %.4g", means["validation/total_loss"])
        return dict(means)

    def _load_local_batches(self, split: Split, image_format: str) -> Iterator[list[Sample]]:
        loader_cfg, num_images = self.trainer.cfg.dataloader.test, len(split.records)
        mapper = DatasetMapper(list(instantiate(loader_cfg.augmentations)), image_format, True, split.has_masks)
        starts = range(0, num_images, self.batch_size)[comm.get_rank() :: comm.get_world_size()]
        keys = [[(index, 0) for index in range(start, min(start + self.batch_size, num_images))] for start in starts]
        num_workers = get_num_workers(loader_cfg, self.trainer.precision.device)
        return load_batches(MappedDataset(split.records, mapper), keys, num_workers, list)


def _copy_for_loss(model: DetectionModel) -> DetectionModel:
    """Copy the predictor, since losses may be stateful. Some models compute losses only in training mode."""
    copy = deepcopy(model.predictor).train()
    for module in copy.modules():
        if isinstance(module, BatchNorm | Dropout):
            module.eval()
    for switch in find_phase_switches(copy):
        switch.update_phase(1, 1)
    return copy
