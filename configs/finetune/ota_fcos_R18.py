from ..common.finetune import dataloader, lr_multiplier, optimizer, train
from ..common.finetune import model_overrides as _model_overrides
from ..common.models.ota_fcos import model

model.update(_model_overrides)
model.head.update(num_convs=2, norm_groups=8)
# Unlike the paper's ReLU, an exponential starts with boxes of a useful size, and reaches large ones in few iterations.
model.head.box_coder.activation = "exp"
