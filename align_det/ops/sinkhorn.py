"""Sinkhorn's iteration for OTA's transport problem, restricted to the candidate pairs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from align_det.ops.boxes import batched_gather

# An upper bound on the scaling factors, so that sums of thousands of them fit in float64.
_LOG_LIMIT = 660.0
_LIMIT = torch.e**_LOG_LIMIT


@dataclass(frozen=True)
class TransportPlan:
    """The plan's entries at each (B, G, C) pair, and the background row's entry in that pair's column."""

    boxes: Tensor
    background: Tensor
    background_peak: Tensor  # (B, 1, 1): the largest entry of the background row, over all locations


def sparse_sinkhorn(
    cost: Tensor,
    locations: Tensor,
    supply: Tensor,
    *,
    delayed_rows: Tensor,
    num_locations: int,
    epsilon: float,
    num_iters: int,
) -> TransportPlan:
    """Transport one label to each location: `supply[b, g]` from each box, and the remainder from the background.

    This solves OTA's eq. 1 with entropic regularization. In the dense form, with the kernel W = exp(-cost / epsilon)
    over all (G + 1, N) pairs and a = 1 initially, each iteration is

        b_j = demand_j / sum_i a_i W_ij
        a_i = supply_i / sum_j W_ij b_j

    and the plan is a_i W_ij b_j. Here a box reaches only its own C locations, and the background reaches all at no
    cost. Locations that no box reaches are identical columns, so they are merged into one whose demand is their
    count. The iterates are unchanged. They need float64: a pair with no overlap has a kernel entry near e^-250.

    Args:
        cost: (B, G, C), infinite in an unused slot.
        locations: (B, G, C): the location of each slot.
        supply: (B, G): each box's k.
        delayed_rows: (B, G): boxes excluded from the first update of b, like dense rows of only prohibitive costs.
        num_locations: N.
        epsilon: the regularization strength.
        num_iters: the fixed number of iterations.
    """
    valid_mask = cost < torch.inf
    columns, demand = _pool_columns(locations, valid_mask, num_locations)  # (B, G * C), (B, M)

    # Each row's minimum cost moves from its kernel to its initial scale, so that no entire row underflows.
    unused_row = ~valid_mask.any(-1, keepdim=True)  # (B, G, 1)
    log_kernel = cost.double() / -epsilon
    log_peak = log_kernel.amax(-1, keepdim=True).masked_fill(unused_row, 0)
    kernel = (log_kernel - log_peak).exp()
    row_scale = log_peak.clamp(max=_LOG_LIMIT).exp()  # a, relative to the background's, which is held at 1
    row_scale = row_scale.masked_fill(delayed_rows.unsqueeze(-1), 0)

    supply = supply.double().unsqueeze(-1).masked_fill(unused_row, 0)
    total = supply.sum(1, keepdim=True)
    supply = supply * ((num_locations - 0.5) / total.clamp(min=num_locations - 0.5))  # keeps background supply > 0
    background_supply = num_locations - supply.sum(1, keepdim=True)  # (B, 1, 1)
    relative_supply = supply / background_supply

    background_kernel = torch.ones_like(demand)
    empty_row_sum = unused_row.double()  # avoids 0 / 0 in padded rows
    for _ in range(num_iters):
        column_sum = background_kernel.scatter_add(1, columns, (row_scale * kernel).flatten(1))
        column_scale = demand / column_sum  # b: (B, M)
        pair_scale = column_scale.gather(1, columns).view_as(kernel)  # b at each slot
        row_sum = (kernel * pair_scale).sum(-1, keepdim=True).add_(empty_row_sum)
        background_sum = column_scale.sum(1).view(-1, 1, 1)
        row_scale = (relative_supply * background_sum).div_(row_sum).clamp_(max=_LIMIT)

    background_scale = background_supply / background_sum
    per_location = column_scale / demand.clamp(min=1)
    return TransportPlan(
        boxes=kernel * pair_scale / row_sum * supply,
        background=pair_scale * background_scale,
        background_peak=per_location.amax(1).view(-1, 1, 1) * background_scale,
    )


def _pool_columns(locations: Tensor, valid_mask: Tensor, num_locations: int) -> tuple[Tensor, Tensor]:
    """Return each pair's column and each column's demand. Column 0 merges the locations that no box reaches."""
    locations, valid_mask = locations.flatten(1), valid_mask.flatten(1)
    reached = locations.new_zeros(len(locations), num_locations).scatter_add_(1, locations, valid_mask.long()) > 0
    column_ids = reached.cumsum(1)
    num_reached = column_ids[:, -1:]
    # Allocate the upper bound on the number of columns, since reading `num_reached` would need a sync.
    allocated_ids = torch.arange(1, min(locations.shape[1], num_locations) + 1, device=locations.device)
    demand = torch.cat([num_locations - num_reached, allocated_ids <= num_reached], dim=1)
    return batched_gather(column_ids, locations) * valid_mask, demand.double()
