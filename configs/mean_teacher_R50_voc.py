from .common.semi_supervised import use_mean_teacher
from .consistent_teacher_R50_voc import dataloader, lr_multiplier, model, optimizer, train

use_mean_teacher(model)
model.burn_in = 0.0
model.detector.backbone.bottom_up.norm = "FixedStatsBN"
