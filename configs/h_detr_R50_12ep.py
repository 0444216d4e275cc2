from .common.models.rank_detr import remove_ranking
from .rank_detr_R50_12ep import dataloader, lr_multiplier, model, optimizer, train

remove_ranking(model)
