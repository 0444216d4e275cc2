"""OTA's CrowdHuman config was never released. This follows the paper, cvpods and the same group's LLA."""

from align_det.config import derivable

from .common.sgd import build_step_schedule
from .ota_fcos_R50_1x import dataloader, model, optimizer, train

dataloader.source = "${oc.env:DETECTRON2_DATASETS,datasets}/crowdhuman"
dataloader.train.augmentations[0].max_aspect = dataloader.test.augmentations[0].max_aspect = 1400 / 800

model.num_classes = derivable(1)
model.postprocessor.max_detections = derivable(300)

lr_multiplier = build_step_schedule(train, max_iter=28_125, milestones=(18_750, 24_375), warmup_iter=1000)
train.best_metric = "crowdhuman/AP"
