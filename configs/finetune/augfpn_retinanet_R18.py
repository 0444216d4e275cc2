from align_det.config import add_augfpn
from align_det.modeling import AugFPNRetinaNet

from .retinanet_R18 import dataloader, lr_multiplier, model, optimizer, train

model._target_ = AugFPNRetinaNet
add_augfpn(model)
model.auxiliary.hidden_size = 256
model.proposal_sampler.update(locations_per_level=300, max_proposals=100, rois_per_image=64)
