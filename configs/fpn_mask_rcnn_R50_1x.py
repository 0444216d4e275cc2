"""The FPN baseline of augfpn_mask_rcnn_R50_1x."""

from .common.models.rcnn import add_masks
from .fpn_faster_rcnn_R50_1x import dataloader, lr_multiplier, model, optimizer, train

add_masks(model, dataloader)
