"""The detector of finetune/consistent_teacher_R18, for training on labeled images only."""

from align_det.config import derivable

from ..common.finetune import dataloader, lr_multiplier, optimizer, train
from ..common.finetune import model_overrides as _model_overrides
from ..common.models.fam3d import model

model.update(_model_overrides)
model.head.update(num_convs=2, norm_groups=8)
model.head.anchors.sizes = [4.0]  # the images are smaller than COCO's, and so are the objects
dataloader.train.total_batch_size = train.recipe.batch_size = 2
train.max_iter = derivable(1000)
