"""align_det's side, through the interfaces that users call."""

import runpy
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from align_det.utils.memory import keep_freed_memory
from benchmarks.side_by_side.inputs import (
    PIXEL_STD,
    SCORE_THRESHOLD,
    list_image_files,
    make_head_outputs,
    make_scored_split,
)
from benchmarks.side_by_side.turns import RoundTimer, serve

_CAFFE_STYLE = ["model.input_format=RGB", f"model.pixel_std={PIXEL_STD}"]
MODELS = {
    "TOOD": ["tood_R50_1x", "model.assigner.switch_at=0"],
    "ATSS": ["atss_R50_1x"],
    "FCOS": ["fcos_R50_1x", *_CAFFE_STYLE],
    "OTA": ["ota_fcos_R50_1x", *_CAFFE_STYLE],
    "RetinaNet": ["retinanet_R50_1x", *_CAFFE_STYLE],
    "Rank-DETR": ["rank_detr_R50_12ep"],
    "DINO": ["rank_dino_R50_12ep", "model.backbone.bottom_up.freeze_at=2"],  # as MMDetection's
    "Faster R-CNN": [  # as Detectron2's
        "fpn_faster_rcnn_R50_1x",
        "model.backbone.bottom_up={norm: FrozenBN, stride_in_1x1: True}",
        "model.proposal_generator={pre_nms_topk: [2000, 1000], post_nms_topk: [1000, 1000]}",
    ],
}


def write_weights(directory: Path, resnet: torch.nn.Module) -> None:
    """Under torchvision's names, and under Detectron2's."""
    from align_det.checkpoint import read_checkpoint

    torch.save(resnet.state_dict(), directory / "imagenet.pth")
    torch.save(read_checkpoint(directory / "imagenet.pth").model, directory / "detectron2.pth")


def train(
    timer: RoundTimer, *, model, data, weights, output, batch, side, precision, overrides=(), antialias=False
) -> None:
    from align_det.engine.trainer import Trainer

    resize = f"{{_target_: align_det.data.Resize, short_side: {side}, antialias: {antialias}}}" if side else ""
    sys.argv = [
        *("train_net.py", "--config-file", *MODELS[model], "--data", data, "--batch-size", str(batch)),
        *("--precision", precision, "train.max_iter=100000", f"train.output_dir={tempfile.mkdtemp(dir=output)}"),
        *(f"train.init_checkpoint={weights}", f"dataloader.train.augmentations=[{resize}]"),
        *overrides,
    ]
    before_step = Trainer.before_step

    def time_iteration(trainer: Trainer) -> None:
        # A fast path that has given up must not pass for one that ran.
        forwards, replayer = trainer.compiled.forwards, trainer.replayer
        timer.answer = {
            "is_captured": bool(replayer.graphs and replayer.num_replays),
            "is_compiled": bool(forwards) and all(forward.compiled is not None for forward in forwards),
        }
        timer()
        before_step(trainer)

    Trainer.before_step = time_iteration
    runpy.run_path("train_net.py", run_name="__main__")


def infer(timer: RoundTimer, *, model, data, weights, output, side, precision, through="Detector") -> None:
    from align_det import Detector, get_config
    from align_det.checkpoint import Checkpoint, load_weights, read_checkpoint
    from align_det.commands.predict import write_predictions
    from align_det.config import apply_overrides, build_from_config, to_primitive_config

    cfg, file = get_config(MODELS[model][0]), Path(output, "model.pth")
    apply_overrides(cfg, [*MODELS[model][1:], "dataloader.test.augmentations.0.antialias=False"])
    load_weights(untrained := build_from_config(cfg.model), read_checkpoint(weights), strict=False)
    Checkpoint(untrained.state_dict(), to_primitive_config(cfg)).save(file)
    del untrained
    detector = Detector.load(file, image_size=side, precision=precision, score_threshold=0.0)
    detector.model.set_limits(replace(detector.model.limits, min_score=SCORE_THRESHOLD))
    files = list_image_files(data)
    for start in range(0, len(files), 2):
        timer()
        pair = files[start : start + 2]
        detector(pair) if through == "Detector" else write_predictions(detector, pair, Path(output), draw=False)


def assign(timer: RoundTimer, *, assigner, boxes) -> None:
    from align_det import assignment
    from align_det.losses import DenseCriterion
    from align_det.modeling import Anchors, DistanceCoder
    from align_det.modeling.layers import flatten_levels
    from align_det.structures import DensePredictions, Targets
    from tests.helpers import make_instances

    maps, labels = make_head_outputs(boxes)
    maps = [[level.contiguous(memory_format=torch.channels_last).requires_grad_() for level in x] for x in maps]
    choose, criterion = getattr(assignment, assigner)(), DenseCriterion()

    def work() -> None:
        grid, (logits, distances, quality) = (
            Anchors().get_grid(maps[0]),
            (flatten_levels(x, x[0].shape[1]) for x in maps),
        )
        quality = quality.squeeze(-1) if assigner == "ATSSAssigner" else None
        predictions = DensePredictions(grid, logits, DistanceCoder().decode(distances, 1.0, grid), quality)
        targets = Targets.from_instances([make_instances(*image, (512, 672)) for image in labels])
        total = sum(criterion(predictions, targets, choose(predictions, targets)).values())
        torch.autograd.grad(total, [level for x in maps for level in x], allow_unused=True)

    timer.repeat(work)


def load(timer: RoundTimer, *, data, views) -> None:
    from align_det.config import apply_overrides, build_from_config, get_config

    cfg = get_config("tood_R50_1x" if views == "plain" else "consistent_teacher_R50_10pct")
    apply_overrides(cfg, [f"dataloader.source={data}"])
    loader = build_from_config(cfg.dataloader.train)
    samples = loader.samples if views == "plain" else loader.views[1]
    timer.repeat(lambda: samples[timer.calls % len(samples), timer.calls])


def score(timer: RoundTimer) -> None:
    from detectron2.structures import Boxes, Instances

    from align_det.data.datasets.split import Split, make_annotation, make_record
    from align_det.evaluation import APEvaluator

    truth, results = make_scored_split()
    records, outputs = [make_record("", x["id"], x["width"], x["height"]) for x in truth["images"]], []
    for label in truth["annotations"]:
        x, y, width, height = label["bbox"]
        records[label["image_id"]]["annotations"].append(
            make_annotation([x, y, x + width, y + height], label["category_id"])
        )
    rows = torch.tensor([[*x["bbox"], x["score"], x["category_id"]] for x in results]).view(len(records), -1, 6)
    for image in rows:
        boxes = Boxes(torch.cat([image[:, :2], image[:, :2] + image[:, 2:4]], dim=1))
        detections = Instances((480, 640), pred_boxes=boxes, scores=image[:, 4], pred_classes=image[:, 5].long())
        outputs.append({"instances": detections})
    del results
    evaluator = APEvaluator(dataset=Split("", tuple(x["name"] for x in truth["categories"]), records))

    def work() -> None:
        evaluator.reset()
        evaluator.process(records, outputs)
        timer.answer = [round(x, 6) for x in list(evaluator.evaluate()["bbox"].values())[:6]]

    timer.repeat(work)


if __name__ == "__main__":
    keep_freed_memory()  # as training does, for the parts that are timed alone
    serve(globals())
