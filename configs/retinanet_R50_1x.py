from .common.models.retinanet import model
from .ota_fcos_R50_1x import dataloader, lr_multiplier, optimizer, train

dataloader.train.augmentations[0].update(min_scale=640 / 800, step=32)
