from align_det.config import add_teacher, derivable

from .common.mmdetection import dataloader, optimizer, train
from .common.models.fam3d import model
from .common.semi_supervised import (
    build_teacher_schedule,
    set_batch_sizes,
    use_paper_pseudo_labels,
    use_published_views,
)

add_teacher(model, dataloader, train)
use_paper_pseudo_labels(model)
model.update(unlabeled_weight=2.0, ignore_doubtful=False, clip_teacher_boxes=False)
model.pseudo_filter.update(policy="high", floor=0.0)

dataloader.labeled_percent = derivable(10)
use_published_views(dataloader, min_scale=400 / 800, max_scale=1200 / 800)
set_batch_sizes(dataloader, train, labeled=8, unlabeled=32)

lr_multiplier = build_teacher_schedule(model, train, max_iter=180_000, burn_in=10_000, momentum=0.9995)
train.max_gradient_norm = 20.0
train.eval_period = 4000
