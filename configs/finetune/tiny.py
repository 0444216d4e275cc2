"""A convolutional detector for small devices. The larger recipes take their data pipeline from it."""

from detectron2.config import LazyCall as L

from align_det.config import derivable
from align_det.data import Canvas, ColorJitter
from align_det.modeling import TimmBackbone

from .ota_fcos_R18 import dataloader, lr_multiplier, model, optimizer, train

model.backbone.bottom_up = L(TimmBackbone)(name="mobilenetv4_conv_small", freeze_at=2, tokens=True)
model.backbone.out_channels = 64
train.init_checkpoint = "timm://mobilenetv4_conv_small.e2400_r224_in1k"

dataloader.image_size = derivable(dataloader.image_size)  # increased for a dataset of small objects
dataloader.train.augmentations[2:] = [L(ColorJitter)(brightness=0.3, contrast=0.3, saturation=0.4)]
dataloader.train.update(canvas=L(Canvas)(max_zoom=1.6, min_scale=derivable(0.0)), max_iter="${train.max_iter}")
dataloader.train.total_batch_size = train.recipe.batch_size = 8
train.max_iter = derivable(1000)
train.recipe.update(dataset_size=448, device="cpu")
