"""TOOD on MobileNetV4-small, with a parallel, frozen DINOv2-S. It is finetune/best on a CPU."""

from detectron2.config import LazyCall as L

from align_det.config import derivable
from align_det.modeling import TimmBackbone

from .vit import dataloader, lr_multiplier, model, optimizer, train

model.backbone.bottom_up.update(
    frozen=True,
    channels=128,
    token_stride=derivable(16),
    detail=L(TimmBackbone)(name="mobilenetv4_conv_small", freeze_at=2),
)
model.backbone.out_channels = 96
model.head.num_convs = 2
train.init_detail = "timm://mobilenetv4_conv_small.e2400_r224_in1k"
train.recipe.max_image_size = 512
