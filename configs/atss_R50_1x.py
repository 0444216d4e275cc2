from .common.mmdetection import dataloader, lr_multiplier, optimizer, train
from .common.models.atss import model
