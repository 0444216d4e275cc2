"""The peers that are in our own environment: Detectron2, torchvision and pycocotools."""

import copy
import itertools
from pathlib import Path

import detectron2
import torch
import torchvision
from detectron2.config import CfgNode, get_cfg
from detectron2.data import DatasetMapper, MapDataset
from detectron2.data import transforms as T
from detectron2.data.datasets import load_coco_json
from detectron2.data.detection_utils import read_image
from detectron2.engine import AMPTrainer, CallbackHook, DefaultPredictor, SimpleTrainer
from detectron2.modeling import build_model
from detectron2.solver import build_optimizer
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from align_det.data.loaders import get_default_num_workers
from benchmarks.side_by_side.inputs import CLASSES, PIXEL_STD, SCORE_THRESHOLD, list_image_files, make_scored_split
from benchmarks.side_by_side.turns import RoundTimer, serve

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CONFIGS = {"RetinaNet": "retinanet_R_50_FPN_1x", "Faster R-CNN": "faster_rcnn_R_50_FPN_1x"}


def build_config(model: str) -> CfgNode:
    cfg, directory = get_cfg(), Path(detectron2.__file__).parent / "model_zoo/configs/COCO-Detection"
    cfg.merge_from_file(directory / f"{CONFIGS.get(model, CONFIGS['RetinaNet'])}.yaml")
    cfg.merge_from_list(["MODEL.DEVICE", DEVICE, "MODEL.WEIGHTS", "", "MODEL.PIXEL_STD", PIXEL_STD])
    cfg.SOLVER.BASE_LR /= 1000  # as far into the warm-up as ours is
    cfg.MODEL.RETINANET.SCORE_THRESH_TEST = cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST = SCORE_THRESHOLD
    return cfg


def prepare(model: torch.nn.Module, weights: str, precision: str, tuned: bool) -> None:
    model.load_state_dict(torch.load(Path(weights).with_name("detectron2.pth")), strict=False)
    if tuned:
        model.to(memory_format=torch.channels_last)
    if precision == "bf16":
        model.forward = torch.autocast(DEVICE, torch.bfloat16)(model.forward)


class TorchvisionFCOS(torch.nn.Module):
    def __init__(self, side: int) -> None:
        super().__init__()
        self.fcos = torchvision.models.detection.fcos_resnet50_fpn(weights_backbone=None, num_classes=CLASSES)
        self.fcos.backbone = torchvision.models.detection.backbone_utils.resnet_fpn_backbone(
            backbone_name="resnet50",  # as it is built for pretrained weights: frozen norms, stem and first stage
            weights=None,
            returned_layers=[2, 3, 4],
            extra_blocks=torchvision.ops.feature_pyramid_network.LastLevelP6P7(256, 256),
        )
        self.fcos.transform.min_size = (side,)

    def forward(self, batch: list[dict]) -> dict[str, torch.Tensor]:
        labels = [sample["instances"].to(DEVICE) for sample in batch]
        targets = [{"boxes": image.gt_boxes.tensor, "labels": image.gt_classes} for image in labels]
        return self.fcos([sample["image"].to(DEVICE) / 255 for sample in batch], targets)


def train(timer: RoundTimer, *, model, data, weights, output, batch, side, precision, tuned=False) -> None:
    cfg = build_config(model)
    detector = build_model(cfg) if model in CONFIGS else TorchvisionFCOS(side).to(DEVICE)
    if model not in CONFIGS:
        detector.fcos.backbone.body.load_state_dict(torch.load(weights), strict=False)
    prepare(detector, weights, precision, tuned)
    resize = [T.ResizeShortestEdge(side, round(side * 1333 / 800))] if side else []
    mapper = DatasetMapper(True, augmentations=resize, image_format="RGB")
    samples = MapDataset(load_coco_json(f"{data}/train.json", f"{data}/train"), mapper)
    order, workers = itertools.cycle(range(len(samples))), get_default_num_workers(DEVICE)  # as many as ours has
    loader = torch.utils.data.DataLoader(samples, batch, sampler=order, collate_fn=list, num_workers=workers)
    trainer = (AMPTrainer if precision == "fp16" else SimpleTrainer)(detector, loader, build_optimizer(cfg, detector))
    trainer.register_hooks([CallbackHook(before_step=timer)])
    trainer.train(0, 100_000)


def infer(timer: RoundTimer, *, model, data, weights, output, side, precision, tuned=False) -> None:
    cfg = build_config(model)
    cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST = side, round(side * 1333 / 800)
    predictor, files = DefaultPredictor(cfg), list_image_files(data)
    prepare(predictor.model, weights, precision, tuned)
    for start in range(0, len(files), 2):
        timer()
        for file in files[start : start + 2]:
            predictor(read_image(str(file), "BGR"))


def score(timer: RoundTimer) -> None:
    truth, results = make_scored_split()

    def work() -> None:
        labels = COCO()
        labels.dataset = truth
        labels.createIndex()
        scoring = COCOeval(labels, labels.loadRes(list(map(copy.copy, results))), "bbox")
        scoring.evaluate()
        scoring.accumulate()
        scoring.summarize()
        timer.answer = [round(100 * x, 6) for x in scoring.stats[:6]]

    timer.repeat(work)


if __name__ == "__main__":
    detectron2.utils.file_io.PathManager.set_logging(False)
    serve(globals())
