from .common.detr import build_detr_schedule
from .rank_detr_R50_12ep import dataloader, model, optimizer, train

lr_multiplier = build_detr_schedule(train, epochs=36)
