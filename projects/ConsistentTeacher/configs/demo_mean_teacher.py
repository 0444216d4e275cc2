from ....configs.common.semi_supervised import use_mean_teacher
from .demo_consistent_teacher import dataloader, lr_multiplier, model, optimizer, train

use_mean_teacher(model)
model.detector.head.anchors.sizes = [2.5, 3.2, 4.0]
