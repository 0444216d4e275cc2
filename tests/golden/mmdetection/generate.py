"""Generate this directory's golden values with MMDetection. ../README.md gives the environment and the command."""

import json
import math
import re
import sys
from pathlib import Path

import mmcv
import numpy as np
import torch
from mmengine import Config
from mmengine.logging import MessageHub
from mmengine.structures import InstanceData

from tests.golden.mmdetection.cases import GOLDEN_DIRECTORY, TOOD_TENSORS, build_weights, load_samples

mmcv.__version__ = "2.1.0"  # MMDetection 3.3.0 works with 2.2.0, but its version check rejects it

import mmdet  # noqa: E402
from mmdet.registry import MODELS  # noqa: E402
from mmdet.structures import DetDataSample  # noqa: E402
from mmdet.utils import register_all_modules  # noqa: E402

CASES = {
    "atss": ("atss/atss_r50_fpn_1x_coco.py", {}),
    "fcos": ("fcos/fcos_r50-caffe_fpn_gn-head-center-normbbox-centeronreg-giou_1x_coco.py", {}),
    "tood_dcn": ("tood/tood_r101-dconv-c3-c5_fpn_ms-2x_coco.py", {"model.backbone.depth": 50}),
    # A small model with detrex's position embedding, and without denoising noise, so that it is deterministic.
    "dino": (
        "dino/dino-4scale_r50_8xb2-12e_coco.py",
        {
            "model.num_queries": 30,
            "model.encoder.num_layers": 2,
            "model.decoder.num_layers": 3,
            "model.positional_encoding": {"temperature": 10000, "offset": -0.5},
            "model.dn_cfg": {"label_noise_scale": 1e-30, "box_noise_scale": 1e-30},
            "model.test_cfg.max_per_img": 30,
        },
    ),
}


def make_tensor_spec(name, shape, case):
    """Return [shape, mean, std, dtype], chosen so that activations stay near 1 and there are many detections."""
    if len(shape) > 1:
        gain = 1
        if "conv_offset" in name or "reg_branches" in name:
            gain = 0.3
        elif case == "fcos" and name == "backbone.conv1.weight":
            gain = 1 / 57
        return [shape, 0, round(gain / math.sqrt(math.prod(shape[1:])), 6), "float32"]
    mean = int(name.endswith(("weight", "scale")))
    if re.search(r"(_cls|cls_branches.\d).bias", name):
        mean = -4
    elif "conv_reg.bias" in name:
        mean = 2
    return [shape, mean, 0.1, "float32"]


def build_batch(model, samples):
    inputs, labels = [], []
    for image, boxes, classes in samples:
        data_sample = DetDataSample(metainfo={"img_shape": tuple(image.shape[1:]), "scale_factor": (1.0, 1.0)})
        data_sample.gt_instances = InstanceData(bboxes=boxes, labels=classes)
        inputs.append(image.flip(0))  # MMDetection's pipelines output BGR
        labels.append(data_sample)
    return model.data_preprocessor({"inputs": inputs, "data_samples": labels})


def generate_case(case, config, options):
    cfg = Config.fromfile(Path(mmdet.__file__).parent / ".mim/configs" / config)
    cfg.merge_from_dict(options)
    model = MODELS.build(cfg.model)
    manifest = {
        name: TOOD_TENSORS[name]
        if case == "tood_dcn" and name in TOOD_TENSORS
        else make_tensor_spec(name, list(t.shape), case)
        for name, t in model.state_dict().items()
        if name.startswith("bbox_head.") or name not in TOOD_TENSORS or name == "backbone.conv1.weight"
    }
    (GOLDEN_DIRECTORY / f"{case}.json").write_text(
        "{\n" + ",\n".join(f'"{k}": {json.dumps(v)}' for k, v in manifest.items()) + "\n}\n"
    )
    model.load_state_dict({name: tensor for name, tensor in build_weights(case).items() if name in model.state_dict()})

    values = {}
    with torch.no_grad():
        for i, sample in enumerate(load_samples()[:2]):
            detections = model.eval()(**build_batch(model, [sample]), mode="predict")[0].pred_instances
            values |= {
                f"det_boxes_{i}": detections.bboxes,
                f"det_scores_{i}": detections.scores,
                f"det_classes_{i}": detections.labels,
            }

    MessageHub.get_current_instance().update_info("epoch", 4)
    total, losses = model.parse_losses(model.train()(**build_batch(model, load_samples()), mode="loss"))
    total.backward()
    values |= {name: loss.detach() for name, loss in losses.items() if name != "loss"}
    gradients = {name: p.grad.norm() for name, p in model.named_parameters() if p.requires_grad}
    np.savez_compressed(
        GOLDEN_DIRECTORY / case, **values, grad_names=list(gradients), grad_norms=list(gradients.values())
    )


if __name__ == "__main__":
    register_all_modules()
    for case in sys.argv[1:] or CASES:
        generate_case(case, *CASES[case])
