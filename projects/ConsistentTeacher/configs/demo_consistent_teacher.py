from align_det.config import add_teacher

from .demo_fam3d import dataloader, lr_multiplier, model, optimizer, train

add_teacher(model, dataloader, train)
