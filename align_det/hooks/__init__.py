"""Hooks and writers for `train.hooks` and `train.writers`."""

from align_det.hooks.early_stopping import EarlyStopping
from align_det.hooks.mlflow_writer import MLflowWriter
from align_det.hooks.validation_loss import ValidationLoss

__all__ = ["EarlyStopping", "MLflowWriter", "ValidationLoss"]
