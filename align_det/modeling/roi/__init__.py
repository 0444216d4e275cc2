"""AugFPN's RoI modules: soft RoI selection and consistent supervision."""

from align_det.modeling.roi.heads import AugFPNROIHeads
from align_det.modeling.roi.supervision import ConsistentSupervision, ProposalSampler

__all__ = ["AugFPNROIHeads", "ConsistentSupervision", "ProposalSampler"]
