"""Small checkpoints of every model family, with random weights that give varied detections."""

import torch

from align_det.checkpoint import Checkpoint
from align_det.config import apply_overrides, build_from_config, get_config, to_primitive_config
from align_det.data.datasets.digits import DIGIT_NAMES

RESNET = [f"backbone.bottom_up.{x}" for x in ("depth=10", "width=8", "norm=BN", "freeze_at=0")]
NARROW = ["backbone.out_channels=32"]
TRANSFORMER = [
    *NARROW,
    *("backbone.norm_groups=4", "decoder.num_queries=30", "postprocessor.max_detections=40"),
    *(f"{stack}.{x}" for stack in ("encoder", "decoder") for x in ("num_layers=2", "hidden_size=32", "heads=2")),
]
RCNN = [*RESNET, *NARROW, "roi_heads.box_head.fc_dims=[32,32]", "proposal_generator.post_nms_topk=[50,50]"]
RESNEXT = [f"backbone.bottom_up.{x}" for x in ("depth=50", "groups=2", "width_per_group=32")]
METHODS = {
    "ota": ("ota_fcos_R50_1x", [*RESNET, *NARROW, "head.norm_groups=4", "head.box_coder.activation=exp"]),
    "tood": ("finetune/tood_R18", [*RESNET, *NARROW]),
    "augfpn": ("finetune/augfpn_retinanet_R18", [*RESNET, *NARROW]),
    "rank_detr": ("rank_detr_R50_12ep", [*RESNET, *TRANSFORMER]),
    "consistent_teacher": ("finetune/consistent_teacher_R18", [f"detector.{x}" for x in (*RESNET, *NARROW)]),
}
OTHERS = {
    "atss": ("atss_R50_1x", [*RESNET, *NARROW, "head.norm_groups=4"]),
    "tood_dcn": ("tood_R101_dcn_2x", [*RESNET, *NARROW, "head.norm_groups=4", "head.num_convs=2"]),
    "resnext_dcn": ("ota_fcos_X101_dcn_2x", [*RESNET, *NARROW, "head.norm_groups=4", *RESNEXT]),
    "augfpn_faster_rcnn": ("augfpn_faster_rcnn_R50_1x", RCNN),
    "mask_rcnn": ("fpn_mask_rcnn_R50_1x", RCNN),
    "swin_dino": (
        "rank_dino_SwinL_12ep",
        [*TRANSFORMER, *(f"backbone.bottom_up.{x}" for x in ("width=8", "depths=[2,2,2,2]", "heads=[1,1,2,2]"))],
    ),
}
MODELS = METHODS | OTHERS


def write_checkpoint(name, file):
    config, overrides = MODELS[name]
    cfg = get_config(config)
    apply_overrides(cfg, [*(f"model.{x}" for x in overrides), "model.num_classes=10", "dataloader.image_size=96"])
    torch.manual_seed(0)
    model = build_from_config(cfg.model)
    for key, tensor in model.state_dict().items():
        if tensor.dim() > 1:
            tensor.normal_(std=(0.2 if "offset" in key or "bbox_pred" in key else 0.8) / tensor[0].numel() ** 0.5)
        elif key.endswith(("class_output.bias", "score_map_output.bias")):
            tensor.normal_(-2, 0.2)
        elif tensor.is_floating_point():
            tensor += 0.1 * torch.rand_like(tensor)
    if cfg.model.input_format == "BGR":  # BGR inputs are not divided by the pixel standard deviation
        model.backbone.bottom_up.stem.conv1.weight.data /= 57
    Checkpoint(model.state_dict(), to_primitive_config(cfg), list(DIGIT_NAMES)).save(file)
    return file
