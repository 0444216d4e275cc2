"""TOOD's prediction alignment: the aligned score (eq. 5) and offset sampling (eq. 6)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from align_det.ops.tracing import sample_bilinear


def geometric_mean_logit(a: Tensor, b: Tensor) -> Tensor:
    """Compute the logit of sqrt(sigmoid(a) * sigmoid(b)), in log space because sqrt's gradient is infinite at 0."""
    log_p = ((F.logsigmoid(a) + F.logsigmoid(b)) / 2).clamp(max=-1e-30)
    return log_p - (-log_p.expm1()).log()


def sample_channels(maps: Tensor, offsets: Tensor) -> Tensor:
    """Sample each channel bilinearly at its own offset from every cell (TOOD's eq. 6; FAM-3D within a level).

    Args:
        maps: (B, C, H, W). Samples outside the map are 0.
        offsets: (B, 2C, H, W), in cells: dy and then dx for each channel.
    """
    height, width = maps.shape[-2:]
    dy, dx = offsets.reshape(-1, 2, height, width).unbind(1)
    y = dy + torch.arange(height, device=maps.device).unsqueeze(1)
    x = dx + torch.arange(width, device=maps.device)
    return sample_bilinear(maps.reshape(-1, 1, height, width), x, y).view(maps.shape)
