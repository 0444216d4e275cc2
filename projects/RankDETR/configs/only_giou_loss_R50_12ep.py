"""H-DETR with the GIoU-aware class loss alone."""

from ....configs.h_detr_R50_12ep import dataloader, lr_multiplier, model, optimizer, train

model.criterion.class_loss = "giou_aware"
