"""TOOD on a trainable DINOv2-S. It is finetune/best on a GPU."""

from detectron2.config import LazyCall as L

from align_det.modeling import ViTBackbone

from .tiny import dataloader, lr_multiplier, optimizer, train
from .tood_R18 import model

model.backbone.update(
    bottom_up=L(ViTBackbone)(name="vit_small_patch14_dinov2", frozen=False, options={"drop_path_rate": 0.1}),
    out_channels=192,
)
model.head.score_map_bias = 0.0  # with the paper's prior, classification converges slowly
model.assigner.switch_at = 0.1
train.init_checkpoint = "timm://vit_small_patch14_dinov2.lvd142m"
train.recipe.update(small_object=20, max_image_size=640)
