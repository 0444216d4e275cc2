"""finetune/best with AugFPN's residual feature augmentation and consistent supervision."""

from align_det.config import add_augfpn

from ....configs.finetune.augfpn_retinanet_R18 import model as _retinanet
from ....configs.finetune.best import dataloader, lr_multiplier, model, optimizer, train

add_augfpn(model)
model.update(auxiliary=_retinanet.auxiliary, proposal_sampler=_retinanet.proposal_sampler)
