"""OTA on MobileNetV3, for 1,000 iterations on whole images: fast, and enough for simple scenes such as cell slides."""

from detectron2.config import LazyCall as L

from align_det.config import derivable
from align_det.modeling import TimmBackbone

from .ota_fcos_R18 import dataloader, lr_multiplier, model, optimizer, train

model.backbone.bottom_up = L(TimmBackbone)(name="mobilenetv3_large_100")
train.init_checkpoint = "timm://mobilenetv3_large_100.ra_in1k"
train.max_iter = derivable(1000)
dataloader.image_size = derivable(dataloader.image_size)  # increased for a dataset of small objects
