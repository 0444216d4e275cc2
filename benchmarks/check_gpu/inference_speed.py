"""TOOD R50 through `Detector`, beside Detectron2's RetinaNet through `DefaultPredictor`.

Both go from JPEG files to boxes on the host, with random weights, at the threshold that gives about `_DETECTIONS`.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import detectron2
import torch
from detectron2.config import get_cfg
from detectron2.data.detection_utils import read_image
from detectron2.engine import DefaultPredictor
from detectron2.structures import Instances, pairwise_iou

from align_det import Detector, get_config
from align_det.checkpoint import Checkpoint
from align_det.config import build_from_config, to_primitive_config
from benchmarks.check_gpu.workspace import Workspace, require
from benchmarks.side_by_side.inputs import PIXEL_STD, list_image_files, write_dataset
from benchmarks.timing import measure_median_seconds

_DETECTIONS = 30
_NUM_SINGLE_IMAGES = 16  # in one timing of single-image calls
_TARGET_SPEEDUP = 3
_MIN_MATCHED_FRACTION = 0.95


def scale_residual_branches(model: torch.nn.Module) -> None:
    """Keep the activations of random weights at an ordinary magnitude."""
    for name, tensor in model.state_dict().items():
        if name.endswith("conv3.norm.weight"):
            tensor.fill_(0.2)


def write_tood(file: Path) -> Path:
    cfg = get_config("tood_R50_1x")
    cfg.model.postprocessor.score_threshold = 0.0  # untrained scores lie under the usual floor
    torch.manual_seed(0)
    model = build_from_config(cfg.model)
    scale_residual_branches(model)
    Checkpoint(model.state_dict(), to_primitive_config(cfg)).save(file)
    return file


def choose_threshold(detections: Instances) -> float:
    """Return a score threshold midway between two scores, so that rounding moves neither across it."""
    last = detections.scores[:_DETECTIONS].min()
    lower = detections.scores[detections.scores < last]
    return (last + lower.max()).item() / 2 if len(lower) else 0.9999 * last.item()


def load_ours(checkpoint: Path, side: int, example: Path, **options: object) -> Detector:
    detector = Detector.load(checkpoint, image_size=side, score_threshold=0.0, **options)
    detector.score_threshold = choose_threshold(detector(example))
    return detector


def load_peer(side: int, example: Path) -> Callable[[Path], Instances]:
    cfg = get_cfg()
    cfg.merge_from_file(
        Path(detectron2.__file__).parent / "model_zoo/configs/COCO-Detection/retinanet_R_50_FPN_1x.yaml"
    )
    cfg.MODEL.DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
    cfg.MODEL.WEIGHTS, cfg.MODEL.PIXEL_STD, cfg.MODEL.RETINANET.SCORE_THRESH_TEST = "", PIXEL_STD, 0.0
    cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST = side, round(side * 1333 / 800)
    predictor = DefaultPredictor(cfg)
    scale_residual_branches(predictor.model)

    def detect(file: Path) -> Instances:
        return predictor(read_image(str(file), "BGR"))["instances"].to("cpu")

    predictor.model.test_score_thresh = choose_threshold(detect(example))
    return detect


def predict_eagerly(detector: Detector, files: list[Path]) -> list[Instances]:
    """Run one image at a time through the model's own `forward`."""
    with torch.no_grad(), detector.precision.kernel_context(), detector.precision.autocast():
        return [detector.model([detector.prepare(file)])[0]["instances"].to("cpu") for file in files]


def count_matches(detections: list[Instances], expected: list[Instances]) -> int:
    num_matches = 0
    for actual, reference in zip(detections, expected, strict=True):
        is_match = pairwise_iou(reference.pred_boxes, actual.pred_boxes) > 0.99
        is_match &= reference.pred_classes[:, None] == actual.pred_classes
        is_match &= (reference.scores[:, None] / actual.scores - 1).abs() < 0.01
        num_matches += is_match.any(1).sum().item()
    return num_matches


def require_fast_path(detector: Detector) -> None:
    backend = detector.batch_predictor.backend
    require(backend.replayer.graphs and backend.replayer.num_replays, "fell back from CUDA graphs to eager mode")
    require(backend.uses_selection, "fell back from the captured NMS to the reference NMS")


def predict_singly(detect: Callable[[Path], Instances], files: list[Path]) -> list[Instances]:
    return [detect(file) for file in files]


def check_inference_speed(workspace: Workspace) -> str:
    """Time single images and a list of images, and compare the captured results with the eager ones."""
    directory = workspace.make_directory()
    short_side, num_images = (800, 112) if workspace.has_gpu else (64, 2)
    write_dataset(directory / "data", [(384, 640)] * num_images, range(num_images))
    files, checkpoint = list_image_files(directory / "data"), write_tood(directory / "tood.pth")
    singles = files[:_NUM_SINGLE_IMAGES]
    ours, peer = load_ours(checkpoint, short_side, files[0]), load_peer(short_side, files[0])

    predict_singly(ours, singles * 2)  # until both batch sizes are captured
    ours(files * 2)
    calls = {
        "single": partial(predict_singly, ours, singles),
        "batched": partial(ours, files),
        "peer": partial(predict_singly, peer, singles),
    }
    seconds = measure_median_seconds(calls, rounds=3 if workspace.has_gpu else 1)
    single, batched, peers = (1e3 * seconds[name] / len(call.args[-1]) for name, call in calls.items())

    # In 16 bits a batch rounds differently, which reorders the near-equal scores of random weights.
    exact = load_ours(checkpoint, short_side // 2, files[0], precision="fp32")
    expected = predict_eagerly(exact, singles)
    num_matches = count_matches(exact(singles * (num_images // 2))[-len(singles) :], expected)
    num_expected = sum(map(len, expected))
    parity = f"fp32 batches match {num_matches} of {num_expected} eager detections"
    require(num_expected and num_matches >= _MIN_MATCHED_FRACTION * num_expected, parity)
    if workspace.has_gpu:
        require_fast_path(ours)
        require_fast_path(exact)
    times = f"one image {single:.1f} ms; in a list {batched:.1f} ms; DefaultPredictor {peers:.1f} ms"
    return workspace.require_speedup(peers / max(single, batched), _TARGET_SPEEDUP, f"{times}; {parity}")
