from .common.detr import build_detr_schedule
from .rank_detr_SwinL_12ep import dataloader, model, optimizer, train

lr_multiplier = build_detr_schedule(train, epochs=36)
model.backbone.bottom_up.drop_path = 0.5
