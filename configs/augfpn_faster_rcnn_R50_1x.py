from .common.models.rcnn import use_augfpn_rcnn
from .fpn_faster_rcnn_R50_1x import dataloader, lr_multiplier, model, optimizer, train

use_augfpn_rcnn(model)
