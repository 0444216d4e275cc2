from .consistent_teacher_R50_10pct import dataloader, lr_multiplier, model, optimizer, train

dataloader.labeled_percent = 2
