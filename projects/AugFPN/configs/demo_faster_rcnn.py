"""A small Faster R-CNN with all of AugFPN, which learns the demo's digit scenes from random weights."""

from align_det.config import derivable

from ....configs.augfpn_faster_rcnn_R50_1x import model
from ....configs.demo import dataloader, lr_multiplier, optimizer, train

model.backbone.bottom_up.update(depth=10, width=24, norm="BN", freeze_at=0)
model.backbone.out_channels = 32
model.proposal_generator.anchor_generator.sizes = [[20], [32], [48], [96], [192]]
model.proposal_generator.update(batch_size_per_image=64, pre_nms_topk=[100, 100], post_nms_topk=[50, 50])
model.roi_heads.update(batch_size_per_image=16, positive_fraction=0.5)
model.roi_heads.box_head.fc_dims = [128, 128]
model.roi_heads.auxiliary.hidden_size = 128

dataloader.train.total_batch_size = train.recipe.batch_size = 8
optimizer.lr = derivable(2e-3)
