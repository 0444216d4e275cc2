"""The FPN baseline of augfpn_retinanet_R50_1x: an early MMDetection's RetinaNet."""

from align_det.modeling import DenseDetector

from .augfpn_retinanet_R50_1x import dataloader, lr_multiplier, model, optimizer, train

model._target_ = DenseDetector
del model.backbone.residual_augmentation, model.auxiliary, model.proposal_sampler
