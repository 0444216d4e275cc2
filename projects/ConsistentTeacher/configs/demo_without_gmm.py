"""Mean-Teacher's fixed threshold, on Consistent-Teacher's own detector."""

from ....configs.common.semi_supervised import use_fixed_threshold
from .demo_papers_labels import dataloader, lr_multiplier, model, optimizer, train

use_fixed_threshold(model)
