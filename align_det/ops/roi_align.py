"""RoIAlign (He et al., 2017). torchvision's CPU kernel is single-threaded and not vectorized over channels."""

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor


def roi_align(maps: Tensor, rois: Tensor, size: int, scale: float, samples: int) -> Tensor:
    """Pool (R, C, size, size) features from (B, C, H, W) `maps`.

    Args:
        rois: (R, 5) rows of (image index, x1, y1, x2, y2), in input pixels.
        size: the number of bins per side.
        scale: feature map cells per input pixel.
        samples: sampling points per bin and axis. If 0, it adapts to the bin size.
    """
    if torch.jit.is_tracing() or not maps.is_cpu or samples < 1:
        return torchvision.ops.roi_align(maps, rois, size, scale, samples, aligned=True)
    (height, width), corners = maps.shape[2:], rois[:, 1:] * scale - 0.5
    columns, x_weights = _compute_axis_taps(corners[:, 0], corners[:, 2], width, size, samples)
    rows, y_weights = _compute_axis_taps(corners[:, 1], corners[:, 3], height, size, samples)
    rows = (rows + rois[:, 0].int().view(-1, 1, 1) * height) * width
    index = (rows[:, :, None, :, None] + columns[:, None, :, None, :]).view(-1, 4 * samples**2)
    weights = (y_weights[:, :, None, :, None] * x_weights[:, None, :, None, :]).view(index.shape)
    pixels = maps.permute(0, 2, 3, 1).contiguous().flatten(0, 2)  # no copy if `maps` is channels-last
    bins = F.embedding_bag(index, pixels, mode="sum", per_sample_weights=weights)
    return bins.view(len(rois), size, size, maps.shape[1]).permute(0, 3, 1, 2)


def _compute_axis_taps(start: Tensor, end: Tensor, num_cells: int, size: int, samples: int) -> tuple[Tensor, Tensor]:
    """Return the (R, size, 2 * samples) cell indices and linear interpolation weights of each bin along one axis."""
    offsets = (torch.arange(size * samples) + 0.5) / (size * samples)
    points = start.unsqueeze(1) + offsets * (end - start).unsqueeze(1)
    point_weight = ((points >= -1) & (points <= num_cells)) / samples
    points = points.nan_to_num().clamp(0, num_cells - 1)
    floor, fraction = points.int(), points.frac()
    index = torch.stack([floor, (floor + 1).clamp(max=num_cells - 1)], dim=-1)
    weights = torch.stack([(1 - fraction) * point_weight, fraction * point_weight], dim=-1)
    return index.view(-1, size, 2 * samples), weights.view(-1, size, 2 * samples)
