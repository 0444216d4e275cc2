from align_det.config import add_augfpn

from .fpn_fcos_R50_1x import dataloader, lr_multiplier, model, optimizer, train

add_augfpn(model)
