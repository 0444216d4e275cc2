from align_det.config import add_teacher

from ..common.semi_supervised import use_paper_pseudo_labels
from .fam3d_R18 import dataloader, lr_multiplier, model, optimizer, train

add_teacher(model, dataloader, train)
use_paper_pseudo_labels(model)
model.burn_in = 0.25
