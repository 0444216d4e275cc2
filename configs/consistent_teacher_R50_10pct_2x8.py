"""One labeled and one unlabeled image on each of eight GPUs."""

from align_det.config import derivable

from .common.semi_supervised import build_teacher_schedule, set_batch_sizes
from .consistent_teacher_R50_10pct import dataloader, model, optimizer, train

set_batch_sizes(dataloader, train, labeled=8, unlabeled=8)
model.unlabeled_weight = 1.0
optimizer.lr = derivable(0.005)
lr_multiplier = build_teacher_schedule(model, train, max_iter=180_000, burn_in=10_000, momentum=0.9998)
