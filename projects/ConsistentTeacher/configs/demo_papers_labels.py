"""The paper's three components, with hard labels and a fixed burn-in. Each demo_without_* milestones one."""

from ....configs.common.semi_supervised import use_paper_pseudo_labels
from .demo_consistent_teacher import dataloader, lr_multiplier, model, optimizer, train

use_paper_pseudo_labels(model)
