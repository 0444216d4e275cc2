"""finetune/best with a teacher, for experiments that withhold labels with dataloader.labeled_percent."""

from align_det.config import add_teacher

from .best import dataloader, lr_multiplier, model, optimizer, train

add_teacher(model, dataloader, train)
