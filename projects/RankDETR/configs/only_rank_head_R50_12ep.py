"""H-DETR with the rank-adaptive class head alone."""

from ....configs.h_detr_R50_12ep import dataloader, lr_multiplier, model, optimizer, train

model.decoder.rank_adaptive_head = True
