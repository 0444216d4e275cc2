"""finetune/vit on DINOv2-B, for the highest AP on a GPU."""

from .vit import dataloader, lr_multiplier, model, optimizer, train

model.backbone.bottom_up.name = "vit_base_patch14_dinov2"
train.init_checkpoint = "timm://vit_base_patch14_dinov2.lvd142m"
