"""Modules of a two-stage deformable transformer. Boxes are (cx, cy, w, h), normalized by the unpadded image size."""

from align_det.modeling.transformer.decoder import RankDecoder
from align_det.modeling.transformer.encoder import DeformableEncoder
from align_det.modeling.transformer.queries import Denoiser, Proposer

__all__ = ["DeformableEncoder", "Denoiser", "Proposer", "RankDecoder"]
