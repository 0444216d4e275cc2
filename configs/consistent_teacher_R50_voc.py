"""VOC07 trainval with its labels and VOC12 trainval without, evaluated on VOC07 test."""

from align_det.config import derivable

from .common.semi_supervised import DATASETS as _DATASETS
from .common.semi_supervised import build_teacher_schedule, use_published_views
from .consistent_teacher_R50_10pct import dataloader, model, optimizer, train

dataloader.update(source=f"{_DATASETS}/VOC2007", unlabeled=f"{_DATASETS}/VOC2012/ImageSets/Main/trainval.txt")
dataloader.update(labeled_percent=100, image_size=600)
dataloader.train.dataset.name, dataloader.test.dataset.name = "trainval", "test"
dataloader.train.random_mix = True
use_published_views(dataloader, min_scale=480 / 600, max_scale=800 / 600, max_aspect=1000 / 600)
dataloader.test.augmentations[0].max_aspect = 1000 / 600

model.num_classes = derivable(20)
model.detector.backbone.bottom_up.norm = "FrozenBN"
lr_multiplier = build_teacher_schedule(model, train, max_iter=72_000, burn_in=1000, momentum=0.9995)
