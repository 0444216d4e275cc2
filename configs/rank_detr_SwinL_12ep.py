from .common.models.rank_detr import use_swin
from .rank_detr_R50_12ep import dataloader, lr_multiplier, model, optimizer, train

use_swin(model, train, "large")
