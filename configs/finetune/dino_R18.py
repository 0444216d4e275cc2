"""The baseline of finetune/rank_detr_R18."""

from ..common.models.rank_detr import remove_ranking
from .rank_detr_R18 import dataloader, lr_multiplier, model, optimizer, train

remove_ranking(model)
