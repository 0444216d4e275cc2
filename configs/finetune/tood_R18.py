from ..common.finetune import dataloader, lr_multiplier, optimizer, train
from ..common.finetune import model_overrides as _model_overrides
from ..common.models.tood import model

model.update(_model_overrides)
model.head.update(num_convs=3, norm_groups=8)
