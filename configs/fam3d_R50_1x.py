"""Consistent-Teacher's detector, trained on labeled images only with MMDetection's 1x recipe."""

from .common.mmdetection import dataloader, lr_multiplier, optimizer, train
from .common.models.fam3d import model
