"""The FPN baseline of augfpn_faster_rcnn_R50_1x."""

from align_det.config import derivable

from .common.augfpn import dataloader, lr_multiplier, optimizer, train
from .common.models.rcnn import model

optimizer.lr = derivable(0.02)
