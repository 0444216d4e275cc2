from align_det.config import derivable

from .consistent_teacher_R50_10pct import dataloader, lr_multiplier, model, optimizer, train

dataloader.labeled_percent = derivable(5)
