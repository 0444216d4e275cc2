from ....configs.common.models.fam3d import use_tower_head
from .demo_papers_labels import dataloader, lr_multiplier, model, optimizer, train

use_tower_head(model.detector)
