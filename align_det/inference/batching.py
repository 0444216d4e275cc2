"""Batched inference over a stream of images, bucketed by padded size. Results keep the input order.

No image is padded more than it would be alone, so batching changes a result by rounding error at most. A backend
starts a forward pass asynchronously, and the host prepares the next batch before it collects the results.
"""

import math
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from detectron2.structures import Instances
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from align_det.batch import ImageBatch, PaddingPolicy, Sample, to_device
from align_det.data.loaders import get_default_num_workers
from align_det.engine.cuda_graphs import GraphBackend, GraphReplayer, build_graph_backend
from align_det.engine.precision import Precision
from align_det.modeling.meta_arch.base import DetectionModel, Selection, get_original_size, rescale_to_original
from align_det.utils.prefetch import MAX_PENDING_PIXELS

Result = dict[str, Any]  # Detectron2's format: "instances" at the original image size, optional "candidates"
Collect = Callable[[], list[Result]]  # waits for a started forward pass, and returns its results
Shape = tuple[int, ...]

_PASSES_BEFORE_CAPTURE = 24  # capture and verification cost about what this many replays save
_NUM_VERIFIED_SELECTIONS = 4  # counts only images that have detections
_DEVICE_LOCK = threading.RLock()  # graphs use static buffers, and capture forbids any other device sync
_CPU_BATCH_PIXELS = 1_000_000  # enough to amortize the fixed cost of a forward pass
_ACCELERATOR_BATCH_PIXELS = 8 * 800 * 1344
_MAX_BATCH_SIZE = 16
_MAX_QUEUE_LENGTH = 64  # in images; beyond it, the oldest image's bucket runs as a partial batch
_IMAGES_BEFORE_BATCHING = 24  # per shape, on an accelerator: each new batch shape triggers cuDNN autotuning


@contextmanager
def _inference_context(precision: Precision) -> Iterator[None]:
    # Tensors created in inference mode could not be updated in place by a later call outside it.
    with torch.inference_mode(False), torch.no_grad(), precision.kernel_context(), precision.autocast():
        yield


class EagerBackend:
    """Call any model eagerly through Detectron2's `forward` interface."""

    def __init__(self, model: nn.Module, precision: Precision) -> None:
        self.model, self.precision = model, precision

    def start(self, samples: Sequence[Sample], batch_size: int) -> Collect:
        with _inference_context(self.precision):
            results = self.model(samples)
        return lambda: results


class CUDAGraphBackend:
    """Run the network and NMS without a host-device sync, and replay frequent input shapes from CUDA graphs.

    Args:
        model: a replayable model, stripped for inference.
        precision: the device and the dtype.
        graphs: the capture backend. With None, every forward pass is eager.
        with_candidates: whether the results include "candidates", which costs a host-device sync.
    """

    def __init__(
        self, model: DetectionModel, precision: Precision, graphs: GraphBackend | None, *, with_candidates: bool
    ) -> None:
        self.model, self.precision, self.with_candidates = model, precision, with_candidates
        self.replayer = GraphReplayer(graphs, precision.device, "Predictions")
        self.uses_selection, self._verifications_left = True, _NUM_VERIFIED_SELECTIONS
        self._pass_counts = Counter[tuple[Any, ...]]()
        self._is_cuda = precision.device.type == "cuda"

    def start(self, samples: Sequence[Sample], batch_size: int) -> Collect:
        """Start a forward pass. Pad the batch to `batch_size`, since each new size triggers cuDNN autotuning."""
        images = self._pad_images([sample["image"] for sample in samples], batch_size)
        with self._device_context():
            outputs, selection = self._run_pass(images)
            selection = None if selection is None else _copy_to_host(selection)
            copy_event = torch.cuda.current_stream().record_event() if self._is_cuda else None

        def collect() -> list[Result]:
            with self._device_context():
                if copy_event is not None:
                    copy_event.synchronize()
                return self._build_results(samples, images.sizes, outputs, selection)

        return collect

    @contextmanager
    def _device_context(self) -> Iterator[None]:
        device = self.precision.device if self._is_cuda else -1  # -1 is a no-op
        with _DEVICE_LOCK, torch.cuda.device(device), _inference_context(self.precision):
            yield

    def _pad_images(self, images: Sequence[Tensor], batch_size: int) -> ImageBatch:
        """Copy the images into a pinned batch. Use NumPy, since PyTorch's threads would contend with the decoders."""
        height, width = PaddingPolicy(self.model.size_divisibility).get_padded_size(images)
        pixels = torch.empty(batch_size, height, width, 3, dtype=images[0].dtype, pin_memory=self._is_cuda)
        batch = pixels.numpy()
        for padded, image in zip(batch, images, strict=False):
            _, rows, columns = image.shape
            padded[:rows, :columns] = image.numpy().transpose(1, 2, 0)
            padded[rows:] = padded[:, columns:] = 0
        batch[len(images) :] = 0
        sizes = [(image.shape[2], image.shape[1]) for image in images] + [(width, height)] * (batch_size - len(images))
        return ImageBatch(pixels, torch.tensor(sizes, pin_memory=self._is_cuda))

    def _run_pass(self, images: ImageBatch) -> tuple[Any, Selection | None]:
        settings = self.model.selection_settings, self.uses_selection  # constants of a captured graph
        self._pass_counts[images.pixels.shape, settings] += 1
        if self._pass_counts[images.pixels.shape, settings] > _PASSES_BEFORE_CAPTURE:
            return self.replayer.run(self._forward, (images,), state=list, phase=settings)
        outputs, selection = self._forward(to_device(images, self.precision.device))
        if not all(isinstance(leaf, Tensor | int | float | str | None) for leaf in tree_leaves(outputs)):
            self.replayer.fall_back_to_eager("the model's outputs are not tensors in containers or a tensor_dataclass")
        return outputs, selection

    def _forward(self, images: ImageBatch) -> tuple[Any, Selection | None]:
        outputs = self.model.outputs(images)
        return outputs, self.model.selection(outputs, images.sizes) if self.uses_selection else None

    def _build_results(
        self, samples: Sequence[Sample], sizes: Tensor, outputs: Any, selection: Selection | None
    ) -> list[Result]:
        shapes = [(height, width) for width, height in sizes.tolist()[: len(samples)]]
        detections = None
        if selection is not None and self.uses_selection and selection.is_complete[: len(samples)].all():
            detections = [selection.to_instances(index, shape) for index, shape in enumerate(shapes)]
        if detections is None or self._verifications_left > 0:
            reference = self.model.detections(outputs, to_device(sizes, self.precision.device))[: len(samples)]
            reference = [instances.to("cpu") for instances in reference]
            if detections is not None:
                self.uses_selection = all(map(_are_equivalent, detections, reference))
                self._verifications_left -= sum(len(instances) > 0 for instances in reference)
            detections = reference

        results = [{"instances": rescale_to_original(*pair)} for pair in zip(detections, samples, strict=True)]
        if self.with_candidates:
            candidates = self.model.get_candidates(outputs, to_device(sizes, self.precision.device))
            for result, image_candidates in zip(results, candidates or [], strict=False):
                result["candidates"] = image_candidates
        return results


def _copy_to_host(selection: Selection) -> Selection:
    """Start a non-blocking copy. Its values are valid only after the current stream is synchronized."""
    return Selection(**{name: tensor.to("cpu", non_blocking=True) for name, tensor in vars(selection).items()})


def _are_equivalent(fast: Instances, reference: Instances) -> bool:
    """Compare two NMS results with a tolerance: 16-bit scores can tie, and either tied box may survive."""
    fast_rows, reference_rows = (
        set(zip(map(tuple, instances.pred_boxes.tensor.tolist()), instances.pred_classes.tolist(), strict=True))
        for instances in (fast, reference)
    )
    return len(fast_rows ^ reference_rows) <= 0.2 * len(reference) + 2 * (len(fast) == len(reference))


@dataclass
class _QueuedImage:
    sample: Sample
    shape: Shape
    collect: Collect | None = None  # set when its forward pass starts
    batch_index: int = 0


class BatchPredictor:
    """Bucket images by padded size, and batch the sizes that are frequent.

    Args:
        model: stripped for inference. Anything but a `DetectionModel` runs with a batch size of 1.
        precision: the device and the dtype.
        use_batches: False for a model whose results, such as masks, are too large to queue.
        replay: whether frequent shapes replay from CUDA graphs.
        with_candidates: whether the results must include "candidates", if the model provides them.
    """

    def __init__(
        self,
        model: nn.Module,
        precision: Precision,
        *,
        use_batches: bool = True,
        replay: bool = True,
        with_candidates: bool = False,
    ) -> None:
        self.model, self.use_batches = model, use_batches and isinstance(model, DetectionModel)
        self.static_input_shape = model.static_input_shape if isinstance(model, DetectionModel) else None
        self._padding = PaddingPolicy(model.size_divisibility if isinstance(model, DetectionModel) else 1)
        self._is_accelerated = is_accelerator(precision.device)
        self.num_threads = max(1, get_default_num_workers(precision.device.type))  # for preprocessing
        self._shape_counts = Counter[Shape]()
        self.backend: EagerBackend | CUDAGraphBackend = EagerBackend(model, precision)
        if self._is_accelerated and isinstance(model, DetectionModel) and _is_tensor_program(model):
            graphs = build_graph_backend(precision.device) if replay else None
            self.backend = CUDAGraphBackend(model, precision, graphs, with_candidates=with_candidates)

    def predict(self, samples: Iterable[Sample]) -> Iterator[tuple[Sample, Result]]:
        """Yield each sample with its result. One forward pass stays in flight while earlier results are yielded."""
        queue: deque[_QueuedImage] = deque()
        latest: Collect | None = None
        for sample in samples:
            shape = self.static_input_shape or self._padding.get_padded_size([sample["image"]])
            queue.append(_QueuedImage(sample, shape))
            self._shape_counts[shape] += 1
            size, bucket = self._get_batch_size(queue[-1]), _get_bucket(queue, shape)
            if len(bucket) >= size and (size == 1 or self._is_common(shape)):
                latest = self._start_bucket(bucket[: len(bucket) // size * size])
            while queue:
                is_full = len(queue) > _MAX_QUEUE_LENGTH or _count_queued_pixels(queue) > MAX_PENDING_PIXELS
                if queue[0].collect is None and is_full:
                    latest = self._start_bucket(_get_bucket(queue, queue[0].shape))
                is_in_flight = queue[0].collect is latest and isinstance(self.backend, CUDAGraphBackend)
                if queue[0].collect is None or (is_in_flight and not is_full):
                    break
                yield _collect_result(queue.popleft())
        while queue:
            if queue[0].collect is None:
                self._start_bucket(_get_bucket(queue, queue[0].shape))
            yield _collect_result(queue.popleft())

    def _get_batch_size(self, image: _QueuedImage) -> int:
        if self.static_input_shape is not None:
            return self.static_input_shape[0]
        budget = _ACCELERATOR_BATCH_PIXELS if self._is_accelerated else _CPU_BATCH_PIXELS
        return min(max(budget // math.prod(image.shape), 1), _MAX_BATCH_SIZE) if self.use_batches else 1

    def _is_common(self, shape: Shape) -> bool:
        return not self._is_accelerated or self._shape_counts[shape] >= _IMAGES_BEFORE_BATCHING

    def _start_bucket(self, bucket: list[_QueuedImage]) -> Collect | None:
        """Start the forward passes of a bucket, and return the last. An accelerator gets at most two batch sizes."""
        start = 0
        while start < len(bucket):
            size = self._get_batch_size(bucket[0]) if self._is_common(bucket[0].shape) else 1
            if self._is_accelerated and 3 * (len(bucket) - start) <= size:
                size = 1  # too few images to justify padding a batch
            batch = bucket[start : start + size]
            try:
                collect = cache(self.backend.start([queued.sample for queued in batch], size))
            except torch.OutOfMemoryError:
                if size == 1:
                    raise
                self.use_batches = False
                continue
            for index, queued in enumerate(batch):
                queued.collect, queued.batch_index = collect, index
            start += len(batch)
        return bucket[-1].collect


def is_accelerator(device: torch.device) -> bool:
    return device.type != "cpu"


def _is_tensor_program(model: DetectionModel) -> bool:
    """Return whether `forward` can be bypassed, which is false for a model that overrides it."""
    return model.is_replayable and type(model).forward is DetectionModel.forward


def _get_bucket(queue: Iterable[_QueuedImage], shape: Shape) -> list[_QueuedImage]:
    return [queued for queued in queue if queued.collect is None and queued.shape == shape]


def _count_queued_pixels(queue: Iterable[_QueuedImage]) -> int:
    """Count the pixels of the original images, which the caller may retain while they are queued."""
    return sum(math.prod(get_original_size(queued.sample)) for queued in queue)


def _collect_result(queued: _QueuedImage) -> tuple[Sample, Result]:
    assert queued.collect is not None
    return queued.sample, queued.collect()[queued.batch_index]
