"""A small OTA-FCOS that learns the digit scenes from random weights. `make demo` runs it."""

from align_det.config import derivable

from .finetune.ota_fcos_R18 import dataloader, lr_multiplier, model, optimizer, train

model.backbone.bottom_up.update(depth=10, width=24, freeze_at=0)
model.backbone.out_channels = 48
model.head.num_convs = 1
model.criterion.update(box_weight=0.5, quality_weight=0.25)  # classification is harder than localization here
train.init_checkpoint = ""

dataloader.image_size = 128
del dataloader.train.augmentations[1:]  # digits are not flip-invariant, and the scenes vary enough
dataloader.train.total_batch_size = train.recipe.batch_size = 16

optimizer.params.backbone_lr_factor = 1.0
optimizer.lr = derivable(4e-3)
train.max_iter = derivable(800)
train.log_period = 50
train.eval_period = 400
