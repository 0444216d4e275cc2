from ....configs.common.models.fam3d import use_static_assignment
from .demo_papers_labels import dataloader, lr_multiplier, model, optimizer, train

use_static_assignment(model.detector)
