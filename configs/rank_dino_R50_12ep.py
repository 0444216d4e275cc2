from align_det.config import derivable

from .common.models.rank_detr import use_dino_variant
from .rank_detr_R50_12ep import dataloader, lr_multiplier, model, optimizer, train

use_dino_variant(model)
optimizer.lr = derivable(1e-4)
optimizer.params.update(decay_norms=False, offsets_lr_factor=1.0)
