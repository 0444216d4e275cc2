"""The FPN baseline of augfpn_fcos_R50_1x."""

from .fcos_R50_1x import dataloader, lr_multiplier, model, optimizer, train

lr_multiplier.warmup_method = "constant"
