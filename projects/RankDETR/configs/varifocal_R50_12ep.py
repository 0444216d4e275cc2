"""Rank-DETR with the varifocal loss instead of the GIoU-aware one."""

from ....configs.rank_detr_R50_12ep import dataloader, lr_multiplier, model, optimizer, train

model.criterion.class_loss = "varifocal"
