"""H-DETR with the query rank layer alone."""

from ....configs.h_detr_R50_12ep import dataloader, lr_multiplier, model, optimizer, train

model.decoder.query_rank_layer = True
