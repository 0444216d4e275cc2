from .common.detr import build_detr_schedule, dataloader, optimizer, train
from .common.models.rank_detr import model

lr_multiplier = build_detr_schedule(train, epochs=12)
