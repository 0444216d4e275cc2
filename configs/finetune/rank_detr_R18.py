from align_det.config import derivable

from ..common.finetune import dataloader, lr_multiplier, optimizer, train
from ..common.finetune import model_overrides as _model_overrides
from ..common.models.rank_detr import model, use_dino_variant

use_dino_variant(model)  # denoising converges in fewer iterations than H-DETR's one-to-many queries
model.criterion.class_weight = 2.0
model.backbone.update(bottom_up=_model_overrides["backbone"].bottom_up, out_channels=128)
model.encoder.update(num_layers=2, hidden_size=256, heads=4)
model.decoder.update(num_layers=3, hidden_size=512, heads=4, num_queries=derivable(100))
model.postprocessor.max_detections = derivable(100)

train.max_iter = derivable(800)
train.max_gradient_norm = 0.1
