"""Batching, graph replay and static-shape NMS give the same results as single-image eager inference."""

import copy
import logging
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from align_det import Detector
from align_det.inference import batching
from align_det.modeling import PostProcessor
from align_det.utils import prefetch
from tests.data.writers import make_random_image
from tests.engine.simulated_graphs import SimulatedGraphBackend
from tests.helpers import assert_same_detections
from tests.inference.models import METHODS, write_checkpoint

QUICK_MODELS = ["ota", "rank_detr"]
SLOW_MODELS = ["tood", "augfpn", "consistent_teacher", "atss", "augfpn_faster_rcnn", "swin_dino"]
# At a short side of 64, the first two sizes have the same padded size.
SIZES = [(80, 64), (90, 64), (64, 64), (64, 100)]
IMAGES = [
    np.asarray(make_random_image(seed, SIZES[kind])) for seed, kind in enumerate([0, 1, 2, 0, 3, 1, 0, 2, 1, 0, 0, 1])
]


def load_detector(file, **options):
    return Detector.load(file, **{"score_threshold": 0.0, "precision": "fp32", "image_size": 64} | options)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_checkpoint("tood", tmp_path_factory.mktemp("model") / "model.pth")


@pytest.fixture
def accelerate(monkeypatch, request):
    """Return a function that makes new Detectors behave as on a GPU, and returns the graph backend."""

    def start(images_before_batching=2, passes_before_capture=1):
        request.getfixturevalue("simulate_accelerator")
        graphs = SimulatedGraphBackend()
        monkeypatch.setattr(batching, "is_accelerator", lambda device: True)
        monkeypatch.setattr(batching, "build_graph_backend", lambda device: graphs)
        monkeypatch.setattr(batching, "_MAX_BATCH_SIZE", 3)
        monkeypatch.setattr(batching, "_IMAGES_BEFORE_BATCHING", images_before_batching)
        monkeypatch.setattr(batching, "_PASSES_BEFORE_CAPTURE", passes_before_capture)
        return graphs

    return start


def assert_same_results(actual, expected):
    for instances, reference in zip(actual, expected, strict=True):
        assert instances.image_size == reference.image_size
        assert_same_detections(instances, reference.pred_boxes.tensor, reference.scores, reference.pred_classes)


def record_input_shapes(detector):
    shapes = []
    detector.model.backbone.register_forward_pre_hook(lambda module, inputs: shapes.append(tuple(inputs[0].shape)))
    return shapes


@pytest.mark.parametrize("name", [*QUICK_MODELS, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_MODELS)])
def test_detector_batched_and_replayed_matches_single_image(name, accelerate, tmp_path, caplog):
    file = write_checkpoint(name, tmp_path / "model.pth")
    detector = load_detector(file)
    expected = [detector(image) for image in IMAGES]
    assert_same_results(detector(IMAGES), expected)

    accelerate()
    detector = load_detector(file)
    with caplog.at_level(logging.WARNING, "align_det"):
        assert_same_results(detector(IMAGES * 3), expected * 3)
    assert "will not replay" not in caplog.text
    if detector.model.is_replayable:
        assert detector.batch_predictor.backend.replayer.num_replays > 0
        assert detector.batch_predictor.backend.uses_selection


def test_detector_on_cpu_batches_by_padded_size(checkpoint):
    shapes = record_input_shapes(detector := load_detector(checkpoint))
    detector(IMAGES)
    assert sorted(shapes) == [(1, 3, 128, 64), (2, 3, 64, 64), (9, 3, 64, 96)]


def test_detector_rare_shape_is_not_batched_or_captured(checkpoint, accelerate):
    graphs = accelerate(images_before_batching=5, passes_before_capture=4)
    shapes = record_input_shapes(detector := load_detector(checkpoint))
    detector(IMAGES[:-1])  # 8 of the common shape, so the last batch is padded
    assert sorted(shapes) == [(1, 3, 64, 64), (1, 3, 64, 64), (1, 3, 128, 64), *[(3, 3, 64, 96)] * 3]
    assert graphs.num_captures == 0


def test_detector_replay_after_settings_change_matches_eager(checkpoint, accelerate):
    eager = load_detector(checkpoint)
    scores = eager(IMAGES[0]).scores
    accelerate()
    detector = load_detector(checkpoint)
    for _ in range(2):
        with torch.inference_mode():
            assert_same_results([detector(IMAGES[0]) for _ in range(3)], [eager(IMAGES[0])] * 3)
        assert_same_results([detector(IMAGES[0])], [eager(IMAGES[0])])
        for instance in (eager, detector):
            instance.model.postprocessor = replace(instance.model.postprocessor, nms_threshold=0.1)
    assert detector.batch_predictor.backend.replayer.num_replays == 2
    detector.score_threshold = eager.score_threshold = scores[5].item()
    assert_same_results([detector(IMAGES[0]), copy.deepcopy(detector)(IMAGES[0])], [eager(IMAGES[0])] * 2)


@pytest.mark.parametrize("fault", ["wrong", "incomplete"])
def test_detector_faulty_selection_falls_back_to_reference_nms(fault, checkpoint, accelerate, monkeypatch):
    expected, select = load_detector(checkpoint)(IMAGES), PostProcessor.select

    def select_incorrectly(*arguments):
        selection = select(*arguments)
        return replace(
            selection, valid_mask=~selection.valid_mask, is_complete=selection.is_complete & (fault == "wrong")
        )

    accelerate()
    monkeypatch.setattr(PostProcessor, "select", select_incorrectly)
    detector = load_detector(checkpoint)
    assert_same_results(detector(IMAGES), expected)
    assert detector.batch_predictor.backend.uses_selection == (fault == "incomplete")


def test_detector_out_of_memory_falls_back_to_batch_size_1(checkpoint, accelerate):
    def raise_on_batch(module, inputs):
        if len(inputs[0]) > 1:
            raise torch.OutOfMemoryError

    expected = load_detector(checkpoint)(IMAGES)
    accelerate(passes_before_capture=100)
    detector = load_detector(checkpoint)
    detector.model.backbone.register_forward_pre_hook(raise_on_batch)
    assert_same_results(detector(IMAGES), expected)


def test_stream_reused_buffer_gives_correct_results_in_bounded_memory(checkpoint, monkeypatch):
    images, consumed = [np.asarray(make_random_image(seed, (64, 64))) for seed in range(12)], []
    for module in (prefetch, batching):
        monkeypatch.setattr(module, "MAX_PENDING_PIXELS", 2 * 64 * 64)

    def read_camera():
        buffer = np.empty_like(images[0])
        for image in images:
            consumed.append(image)
            buffer[:] = image
            yield buffer

    detector = load_detector(checkpoint)
    for index, instances in enumerate(detector.stream(read_camera())):
        assert len(consumed) <= index + 5
        assert_same_results([instances], [detector(Image.fromarray(images[index]))])
    assert index == 11


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", METHODS)
def test_detector_cuda_graphs_match_eager(name, tmp_path):
    detector = load_detector(write_checkpoint(name, tmp_path / "model.pth"), device="cuda")
    with torch.no_grad(), detector.precision.kernel_context():
        expected = [detector.model([detector.prepare(image)])[0]["instances"].to("cpu") for image in IMAGES]
    assert_same_results(detector(IMAGES * 60)[-len(IMAGES) :], expected)
    assert detector.batch_predictor.backend.replayer.num_replays > 0
    assert detector.batch_predictor.backend.uses_selection
