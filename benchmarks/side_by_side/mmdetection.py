"""MMDetection's side. `tuned` adds what makes it faster: channels-last, folded norms and a fused optimizer."""

import tempfile
from pathlib import Path

import mmcv
import torch
from mmengine import Config
from mmengine.hooks import Hook
from mmengine.logging import MessageHub
from mmengine.runner import Runner
from mmengine.structures import InstanceData

from benchmarks.side_by_side.inputs import (
    CLASSES,
    PIXEL_STD,
    SCORE_THRESHOLD,
    STRIDES,
    list_image_files,
    make_head_outputs,
)
from benchmarks.side_by_side.turns import RoundTimer, serve

mmcv.__version__ = "2.1.0"  # MMDetection 3.3.0 refuses 2.2.0, which it works with

import mmdet  # noqa: E402
from mmdet.apis import inference_detector  # noqa: E402
from mmdet.registry import DATASETS, MODELS  # noqa: E402
from mmdet.utils import register_all_modules  # noqa: E402

_FCOS = "fcos/fcos_r50-caffe_fpn_gn-head-center-normbbox-centeronreg-giou_1x_coco"
CONFIGS = {
    "TOOD": "tood/tood_r50_fpn_1x_coco",
    "ATSS": "atss/atss_r50_fpn_1x_coco",
    "FCOS": _FCOS,
    "OTA": _FCOS,
    "RetinaNet": "retinanet/retinanet_r50-caffe_fpn_1x_coco",
    "DINO": "dino/dino-4scale_r50_8xb2-12e_coco",
}


def load_shipped_config(name: str) -> Config:
    return Config.fromfile(Path(mmdet.__file__).parent / f".mim/configs/{name}.py")


def build_model_config(model: str, weights: str) -> Config:
    cfg = load_shipped_config(CONFIGS[model])
    cfg.model.backbone.init_cfg.checkpoint = weights
    cfg.model.data_preprocessor.std = PIXEL_STD
    return cfg


def resize(side: int | None) -> list[dict]:
    return [{"type": "Resize", "scale": (round(side * 1333 / 800), side), "keep_ratio": True}] if side else []


def dataset(data: str, pipeline: list[dict]) -> dict:
    names = {"classes": tuple(map(str, range(CLASSES)))}
    files = {"data_root": data, "ann_file": "train.json", "data_prefix": {"img": "train"}}
    return {"type": "CocoDataset", "metainfo": names, "pipeline": pipeline, **files}


def use_channels_last(model: torch.nn.Module) -> None:
    model.to(memory_format=torch.channels_last)
    model.backbone.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous(memory_format=torch.channels_last))


def train(timer: RoundTimer, *, model, data, weights, output, batch, side, precision, tuned=False) -> None:
    cfg = build_model_config(model, weights)
    pipeline = [*cfg.train_pipeline[:2], *resize(side), cfg.train_pipeline[-1]]
    sampler = {"type": "DefaultSampler", "shuffle": False}
    cfg.train_dataloader = {
        "batch_size": batch,
        "num_workers": 0,
        "sampler": sampler,
        "dataset": dataset(data, pipeline),
    }
    cfg.update(dict.fromkeys(f"{x}_{y}" for x in ("val", "test") for y in ("cfg", "dataloader", "evaluator")))
    cfg.work_dir = tempfile.mkdtemp(dir=output)
    cfg.optim_wrapper.optimizer.lr /= 1000  # as far into the warm-up as ours is
    if model == "TOOD":
        cfg.model.train_cfg.initial_epoch = 0
    if tuned:
        cfg.efficient_conv_bn_eval, cfg.optim_wrapper.optimizer.fused = "backbone", True
    runner = Runner.from_cfg(cfg)
    if tuned:
        use_channels_last(runner.model)
    runner.model.forward = torch.autocast("cpu", enabled=precision == "bf16")(runner.model.forward)

    class RoundTimerHook(Hook):
        before_train = after_train_iter = timer

    runner.register_hook(RoundTimerHook(), "LOWEST")
    runner.train()


def infer(timer: RoundTimer, *, model, data, weights, output, side, precision, tuned=False) -> None:
    cfg = build_model_config(model, weights)
    cfg.model.test_cfg.score_thr = SCORE_THRESHOLD
    detector = MODELS.build(cfg.model)
    detector.init_weights()
    detector.eval().cfg = cfg
    if tuned:
        use_channels_last(mmcv.cnn.fuse_conv_bn(detector))
    pipeline = mmcv.transforms.Compose([cfg.test_pipeline[0], *resize(side), cfg.test_pipeline[-1]])
    files = list(map(str, list_image_files(data)))
    for start in range(0, len(files), 2):
        timer()
        with torch.autocast("cpu", enabled=precision == "bf16"):
            inference_detector(detector, files[start : start + 2], pipeline)


def assign(timer: RoundTimer, *, assigner, boxes) -> None:
    """ASA is not in MMDetection. RTMDet's dynamic assigner is of the same kind: a cost matrix, and k from the IoUs."""
    name = {"ATSSAssigner": CONFIGS["ATSS"], "TaskAlignedAssigner": CONFIGS["TOOD"]}.get(assigner)
    model = load_shipped_config(name or "rtmdet/rtmdet_l_8xb32-300e_coco").model
    model.bbox_head.anchor_generator.strides = STRIDES
    head = MODELS.build(model.bbox_head | {"train_cfg": model.train_cfg})
    MessageHub.get_current_instance().update_info("epoch", 4)
    (logits, distances, quality), labels = make_head_outputs(boxes)
    if assigner == "ATSSAssigner":
        maps = [logits, [level.log() for level in distances], quality]
    elif assigner == "TaskAlignedAssigner":  # its head gives probabilities, and corners in strides
        grids = [torch.meshgrid(*map(torch.arange, level.shape[:1:-1]), indexing="xy") for level in distances]
        signs = torch.tensor([-1, -1, 1, 1]).view(4, 1, 1)
        corners = [torch.stack(2 * grid) + signs * level for grid, level in zip(grids, distances, strict=True)]
        maps = [[level.sigmoid() for level in logits], corners]
    else:
        maps = [logits, [level * stride for level, stride in zip(distances, STRIDES, strict=True)]]
    leaves = [level.requires_grad_() for x in maps for level in x]
    truth = [InstanceData(bboxes=boxes, labels=classes) for boxes, classes in labels]

    def work() -> None:
        losses = head.loss_by_feat(*maps, truth, [{"img_shape": (512, 672), "pad_shape": (512, 672)}] * 2)
        torch.autograd.grad(sum(map(sum, losses.values())), leaves)

    timer.repeat(work)


def load(timer: RoundTimer, *, data, views) -> None:
    plain, both_views = load_shipped_config(CONFIGS["TOOD"]), load_shipped_config("_base_/datasets/semi_coco_detection")
    samples = DATASETS.build(dataset(data, plain.train_pipeline if views == "plain" else both_views.unsup_pipeline))
    timer.repeat(lambda: samples[timer.calls % len(samples)])


if __name__ == "__main__":
    register_all_modules()
    serve(globals())
