from .common.mmdetection import dataloader, lr_multiplier, optimizer, train
from .common.models.tood import model
