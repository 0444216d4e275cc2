"""The batch sampler, and the data loaders for supervised training, semi-supervised training and validation.

Iterating a loader yields lists of samples, as in Detectron2. `TrainLoader.iter_batches` collates them in the workers.
"""

import gc
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, TypeVar

import numpy as np
import torch
from detectron2.data import DatasetFromList
from detectron2.data import transforms as T
from detectron2.utils import comm
from torch.utils.data import DataLoader, Dataset

from align_det.batch import Sample
from align_det.data.dataset_mapper import DatasetMapper, apply_augmentations, get_training_annotations
from align_det.data.datasets.split import Record, Split
from align_det.data.image_io import read_record
from align_det.data.transforms.mosaic import Canvas, MosaicMapper
from align_det.errors import UserError

SampleKey = tuple[int, int]  # image index, augmentation seed

logger = logging.getLogger(__name__)

Collated = TypeVar("Collated")
_AUGMENTED, _CLEAN, _WEAK_VIEW, _BOTH_VIEWS = range(4)  # indices into `TrainLoader.datasets`


@dataclass(frozen=True)
class ResumableBatchSampler:
    """Shuffle each epoch into batches grouped by aspect ratio, which minimizes padding.

    The global batch is sampled first and then sharded, so it does not depend on the world size.
    """

    is_landscape: np.ndarray  # (num_images,) bool
    batch_size: int
    seed: int
    stream_id: int = 0  # makes the samplers of one run independent

    @property
    def iters_per_epoch(self) -> int:
        return -(-len(self.is_landscape) // self.batch_size)

    def iter_batches(self, start_iter: int, rank: int = 0, world_size: int = 1) -> Iterator[list[SampleKey]]:
        """Yield `rank`'s shard of every batch from `start_iter` on, indefinitely."""
        start_epoch, offset = divmod(start_iter, self.iters_per_epoch)
        for epoch in count(start_epoch):
            for batch in self._shuffle_epoch(epoch)[offset:, rank::world_size]:
                yield [(index, seed) for index, seed in batch.tolist()]
            offset = 0

    def _shuffle_epoch(self, epoch: int) -> np.ndarray:
        """Return the (iters_per_epoch, batch_size, 2) sample keys of `epoch`."""
        rng = np.random.default_rng([self.seed, epoch, self.stream_id])
        order = rng.permutation(len(self.is_landscape))
        order = np.resize(order, self.iters_per_epoch * self.batch_size)  # repeats indices to fill the last batch
        # After sorting by group, at most one batch mixes landscape and portrait images.
        batches = order[np.argsort(self.is_landscape[order], kind="stable")].reshape(-1, self.batch_size)
        return np.stack([rng.permutation(batches), rng.integers(2**32, size=batches.shape)], axis=-1)


@dataclass(frozen=True)
class LoaderSchedule:
    """The iterations that a `TrainLoader` produces batches for."""

    start_iter: int = 0
    max_iter: int | None = None  # determines where the canvas's clean phase starts. None disables that phase
    burn_in_iters: int = 0  # before this iteration, skip the strong views, which the model would ignore


class TrainLoader:
    """Load this rank's shard of each training batch.

    Args:
        dataset: the labeled images.
        augmentations: Detectron2 augmentations. With a `canvas`, the first must be a `Resize`.
        image_format: the model's channel order, "RGB" or "BGR".
        total_batch_size: summed over all ranks.
        keep_background: whether to train on images without objects.
        min_visible_share: drop a box if augmentation leaves a smaller fraction of its area inside the image.
        canvas: gives all samples one size, and enables mosaics. Ignored if the dataset has masks.
        max_iter: the `LoaderSchedule.max_iter` to use when `iter_batches` is given no schedule.
        num_workers: None selects up to 8 per GPU, and 0 on a CPU.
        seed: with the iteration, determines the images and their augmentation.
    """

    def __init__(
        self,
        *,
        dataset: Split,
        augmentations: Sequence[T.Augmentation],
        image_format: str,
        total_batch_size: int,
        keep_background: bool = True,
        min_visible_share: float = 0.0,
        canvas: Canvas | None = None,
        max_iter: int | None = None,
        num_workers: int | None = 0,
        seed: int = 0,
    ) -> None:
        self.check_batch_size(total_batch_size, comm.get_world_size())
        labeled = [record for record in dataset.records if get_training_annotations(record)]
        if not labeled:
            raise UserError(f"{dataset.origin}: has no labeled objects to train on.")
        records = dataset.records if keep_background else labeled
        self.mapper = DatasetMapper(list(augmentations), image_format, True, dataset.has_masks, min_visible_share)
        self.canvas, self.max_iter, self.num_workers = None if dataset.has_masks else canvas, max_iter, num_workers
        self.datasets: list[SeededDataset]
        if self.canvas is None:
            self.datasets = [MappedDataset(records, self.mapper)] * 2
            self.canvas_size, self.dataset_size = None, len(records)
        else:
            mosaic = MosaicMapper(records, self.canvas, self.mapper)
            phases = self.canvas, self.canvas.to_clean_phase()
            self.datasets = [SeededDataset(records, partial(mosaic.build_sample, canvas=phase)) for phase in phases]
            self.canvas_size, self.dataset_size = mosaic.size, mosaic.effective_num_images
        self.samples = self.datasets[_AUGMENTED]
        self.sampler = ResumableBatchSampler(self.get_landscape_flags(records), total_batch_size, seed)

    @property
    def iters_per_epoch(self) -> int:
        return self.sampler.iters_per_epoch

    @property
    def has_uneven_ranks(self) -> bool:
        """Whether the ranks may get different numbers of labeled images in one iteration."""
        return False

    def get_landscape_flags(self, records: Sequence[Record]) -> np.ndarray:
        """Return each record's aspect ratio group. With a canvas, all samples are in one group."""
        return np.array([self.canvas is None and record["width"] > record["height"] for record in records])

    def check_batch_size(self, batch_size: int, world_size: int) -> None:
        if batch_size % world_size:
            raise UserError(
                f"Batch size {batch_size} is not divisible by {world_size} ranks. Change --batch-size or --num-gpus."
            )

    def __iter__(self) -> Iterator[list[Sample]]:
        return self.iter_batches(list)

    def iter_batches(
        self,
        collate: Callable[[list[Sample]], Collated],
        schedule: LoaderSchedule | None = None,
        *,
        pin_memory: bool = False,
    ) -> Iterator[Collated]:
        """Yield one batch per iteration, indefinitely. Nothing is read until the first batch is requested.

        Args:
            collate: runs in the workers, on each iteration's samples.
            schedule: defaults to iteration 0 of a run of `self.max_iter` iterations.
            pin_memory: as in `DataLoader`.
        """
        keys = self._iter_keys(schedule or LoaderSchedule(max_iter=self.max_iter))
        yield from load_batches(_DatasetUnion(self.datasets), keys, self.num_workers, collate, pin_memory)

    def _iter_keys(self, schedule: LoaderSchedule) -> Iterator[list[tuple[int, SampleKey]]]:
        batches = self.sampler.iter_batches(schedule.start_iter, comm.get_rank(), comm.get_world_size())
        for iteration, keys in enumerate(batches, schedule.start_iter):
            yield [(self._get_labeled_dataset_index(iteration, schedule), key) for key in keys]

    def _get_labeled_dataset_index(self, iteration: int, schedule: LoaderSchedule) -> int:
        if self.canvas is None or schedule.max_iter is None:
            return _AUGMENTED
        return _CLEAN if iteration >= round((1 - self.canvas.clean_share) * schedule.max_iter) else _AUGMENTED


class SemiSupervisedLoader(TrainLoader):
    """Load `total_batch_size` labeled and `unlabeled_batch_size` unlabeled images per iteration, sharded by rank.

    Args:
        unlabeled: images in addition to those whose labels the dataset withholds.
        weak_augmentations: for the teacher's view. With a canvas, both views start from one resized crop.
        strong_augmentations: for the student's view. With a canvas, they follow the labeled images' augmentations.
        unlabeled_batch_size: summed over all ranks.
        random_mix: each rank samples its number of labeled images, as the official `by_prob` option does.
        pseudo_label_all: also use the labeled images as unlabeled ones, for a teacher that finds more than the labels.
        kwargs: passed to `TrainLoader`.
    """

    def __init__(
        self,
        *,
        unlabeled: Split,
        weak_augmentations: Sequence[T.Augmentation],
        strong_augmentations: Sequence[T.Augmentation],
        unlabeled_batch_size: int,
        random_mix: bool = False,
        pseudo_label_all: bool = False,
        **kwargs: Any,
    ) -> None:
        self.unlabeled_batch_size, self.random_mix = unlabeled_batch_size, random_mix
        super().__init__(**kwargs)
        dataset = kwargs["dataset"]
        if dataset.has_masks:
            raise UserError("Pseudo-labels are boxes, so they cannot train a model with masks. Use Faster R-CNN.")
        records = [*dataset.unlabeled, *unlabeled.records]
        self.num_withheld = len(dataset.unlabeled)
        if pseudo_label_all:
            records += [record | {"annotations": []} for record in dataset.records]
        if not records:
            raise UserError(
                "This config is semi-supervised, but there are no unlabeled images. Pass --unlabeled DIR, or "
                "withhold labels with dataloader.labeled_percent=10."
            )
        logger.info("Unlabeled: %d images, %d per iteration.", len(records), unlabeled_batch_size)
        mosaic = MosaicMapper(records, self.canvas, self.mapper, self.canvas_size) if self.canvas else None
        strong = [*(mosaic.augmentations if mosaic else []), *strong_augmentations]
        self._views = _ViewMapper(list(weak_augmentations), strong, self.mapper, mosaic)
        self.views = [SeededDataset(records, self._views.map_weak), SeededDataset(records, self._views.map_both)]
        self.datasets += self.views
        self.dataset_size += mosaic.effective_num_images if mosaic else len(records)
        self.is_landscape = self.get_landscape_flags(records)

    @property
    def has_uneven_ranks(self) -> bool:
        world_size = comm.get_world_size()
        return world_size > 1 and (self.random_mix or self.sampler.batch_size % world_size != 0)

    def check_batch_size(self, batch_size: int, world_size: int) -> None:
        num_unlabeled = self.unlabeled_batch_size
        if not (isinstance(num_unlabeled, int) and num_unlabeled > 0):
            raise UserError(f"dataloader.train.unlabeled_batch_size is {num_unlabeled!r}. It must be at least 1.")
        total = batch_size + num_unlabeled
        if total % world_size or (self.random_mix and total < 2 * world_size):
            raise UserError(
                f"{batch_size} labeled and {num_unlabeled} unlabeled images cannot be split across {world_size} ranks. "
                "Change --batch-size, dataloader.train.unlabeled_batch_size or --num-gpus."
            )

    def load_withheld_samples(self, limit: int) -> list[Sample]:
        """Return up to `limit` weak views with their withheld labels, to evaluate pseudo-labels against."""
        dataset = copy(self.datasets[_WEAK_VIEW])
        dataset.map_function = self._views.map_weak_with_labels
        indices = np.linspace(0, self.num_withheld - 1, min(limit, self.num_withheld)).astype(int).tolist()
        return next(load_batches(dataset, [[(index, index) for index in indices]], 0, list))

    def _iter_keys(self, schedule: LoaderSchedule) -> Iterator[list[tuple[int, SampleKey]]]:
        rank, world_size, seed = comm.get_rank(), comm.get_world_size(), self.sampler.seed
        sizes = self.sampler.batch_size, self.unlabeled_batch_size
        shard_size = sum(sizes) // world_size
        max_sizes = [(shard_size - 1) * world_size] * 2 if self.random_mix else sizes
        samplers = (
            ResumableBatchSampler(self.sampler.is_landscape, max_sizes[0], seed),
            ResumableBatchSampler(self.is_landscape, max_sizes[1], seed, stream_id=1),
        )
        batches = zip(*(sampler.iter_batches(schedule.start_iter) for sampler in samplers), strict=True)
        for iteration, (labeled_keys, unlabeled_keys) in enumerate(batches, schedule.start_iter):
            views = _WEAK_VIEW if iteration < schedule.burn_in_iters else _BOTH_VIEWS
            labeled = [(self._get_labeled_dataset_index(iteration, schedule), key) for key in labeled_keys]
            unlabeled = [(views, key) for key in unlabeled_keys]
            if self.random_mix:
                rng = np.random.default_rng([seed, iteration, rank, 2])
                num_labeled = min(max(rng.binomial(shard_size, sizes[0] / sum(sizes)), 1), shard_size - 1)
                yield labeled[rank::world_size][:num_labeled] + unlabeled[rank::world_size][: shard_size - num_labeled]
            else:
                yield (labeled + unlabeled)[rank::world_size]


class ValidationLoader:
    """Load this rank's shard of a split, one image at a time. `BatchPredictor` forms the batches."""

    def __init__(
        self, *, dataset: Split, augmentations: Sequence[T.Augmentation], image_format: str, num_workers: int | None = 0
    ) -> None:
        records = dataset.records[comm.get_rank() :: comm.get_world_size()]
        self.samples = MappedDataset(records, DatasetMapper(list(augmentations), image_format, with_labels=False))
        self.num_workers = num_workers

    def __len__(self) -> int:
        return len(self.samples)

    def __iter__(self) -> Iterator[list[Sample]]:
        return load_batches(self.samples, ([(index, 0)] for index in range(len(self))), self.num_workers, list)


class SeededDataset(Dataset):
    """For each (index, seed) key, seed NumPy's global RNG and return `map_function(records, index)`."""

    def __init__(self, records: list[Record], map_function: Callable[[Sequence[Record], int], Sample]) -> None:
        # Workers share one serialized array, whereas reference counting would make each copy a list of records.
        self.records = DatasetFromList(records, copy=False, serialize=bool(records))
        self.map_function = map_function

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, key: SampleKey) -> Sample | UserError:
        index, seed = key
        np.random.seed(seed)
        try:
            return self.map_function(self.records, index)
        except UserError as error:
            return error  # DataLoader would wrap an error raised in a worker in a traceback


class MappedDataset(SeededDataset):
    def __init__(self, records: list[Record], mapper: Callable[[Record], Sample]) -> None:
        super().__init__(records, lambda records, index: mapper(records[index]))


class _DatasetUnion(Dataset):
    def __init__(self, datasets: Sequence[SeededDataset]) -> None:
        self.datasets = datasets

    def __getitem__(self, key: tuple[int, SampleKey]) -> Sample | UserError:
        dataset_index, sample_key = key
        return self.datasets[dataset_index][sample_key]


@dataclass(frozen=True)
class _ViewMapper:
    """Map an unlabeled record to the teacher's weak view and the student's strong view."""

    weak: Sequence[T.Augmentation]
    strong: Sequence[T.Augmentation]
    mapper: DatasetMapper  # of the labeled images
    mosaic: MosaicMapper | None

    def map_weak(self, records: Sequence[Record], index: int) -> Sample:
        return self._build_weak_view(records[index], index)[0]

    def map_both(self, records: Sequence[Record], index: int) -> Sample:
        sample, source, _, to_weak = self._build_weak_view(records[index], index)
        strong, to_strong = apply_augmentations(source, self.strong, self.mapper.image_format)
        weak_to_strong = compute_affine_matrix(to_strong) @ np.linalg.inv(compute_affine_matrix(to_weak))
        return sample | {"strong_image": strong, "weak_to_strong": torch.from_numpy(weak_to_strong[:2]).float()}

    def map_weak_with_labels(self, records: Sequence[Record], index: int) -> Sample:
        record = records[index]
        sample, _, to_source, to_weak = self._build_weak_view(record, index)
        labeled = record | {"annotations": record["withheld"]}
        return sample | self.mapper.transform_annotations(labeled, to_source + to_weak, sample["image"].shape[1:])

    def _build_weak_view(self, record: Record, index: int) -> tuple[Sample, np.ndarray, T.Transform, T.Transform]:
        """Return the sample, both views' source image, and the image-to-source and source-to-weak transforms."""
        if self.mosaic is None:
            source, to_source = read_record(record), T.NoOpTransform()
        else:
            source, to_source = self.mosaic.crop_and_pad(index, record)
        weak, to_weak = apply_augmentations(source, self.weak, self.mapper.image_format)
        return {"file_name": record["file_name"], "image": weak}, source, to_source, to_weak


def compute_affine_matrix(transform: T.Transform) -> np.ndarray:
    """Return the (3, 3) homogeneous matrix of an affine `transform`."""
    x_unit, y_unit, origin = transform.apply_coords(np.array([[1.0, 0.0], [0.0, 1.0], [0.0, 0.0]]))
    return np.vstack([np.column_stack([x_unit - origin, y_unit - origin, origin]), [0, 0, 1]])


def get_default_num_workers(device_type: str) -> int:
    if device_type == "cpu":
        return 0  # the model saturates every core, so workers would only compete with it
    return min(8, len(os.sched_getaffinity(0)) // comm.get_local_size())


def load_batches(
    dataset: Dataset,
    batch_sampler: Iterable[list[Any]],
    num_workers: int | None,
    collate: Callable[[list[Sample]], Collated],
    pin_memory: bool = False,
) -> Iterator[Collated]:
    """Run a `DataLoader`, and raise any `UserError` that `dataset` returns."""
    if num_workers is None:
        num_workers = get_default_num_workers("cuda" if torch.cuda.is_available() else "cpu")
    loader = DataLoader(
        dataset,
        batch_sampler=batch_sampler,
        num_workers=num_workers,
        collate_fn=partial(_collate_or_return_error, collate),
        pin_memory=pin_memory,
        worker_init_fn=_init_worker,
        multiprocessing_context="fork" if num_workers else None,  # a spawned worker would get a copy of the records
        generator=torch.Generator(),  # otherwise, starting a loader would advance PyTorch's global RNG
    )
    for batch in loader:
        if isinstance(batch, UserError):
            raise batch
        yield batch


def _collate_or_return_error(collate: Callable[[list[Sample]], Collated], samples: list[Any]) -> Collated | UserError:
    errors = [sample for sample in samples if isinstance(sample, UserError)]
    return errors[0] if errors else collate(samples)


def _init_worker(worker_id: int) -> None:
    """Exit only with the parent or on its SIGTERM, so that it can save a checkpoint after a job-wide signal."""
    gc.freeze()  # a collection writes to every object that it visits, which triggers copy-on-write
    torch.multiprocessing._prctl_pr_set_pdeathsig(signal.SIGKILL)  # type: ignore[attr-defined]
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])

    def exit_on_parent_sigterm() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
            pass
        os._exit(0)

    threading.Thread(target=exit_on_parent_sigterm, daemon=True).start()
