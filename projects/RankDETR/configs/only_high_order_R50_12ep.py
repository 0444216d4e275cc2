"""H-DETR with the high-order matching cost alone."""

from ....configs.h_detr_R50_12ep import dataloader, lr_multiplier, model, optimizer, train

model.matcher.high_order_from = 0.75
