"""A batched two-component Gaussian mixture fit that matches scikit-learn's GaussianMixture."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from align_det.ops.host import can_sync

_MAX_ITER, _TOLERANCE, _VARIANCE_FLOOR = 100, 1e-3, 1e-6


@dataclass(frozen=True)
class GaussianMixture:
    """Float64 parameters. Component 0 is initialized at each row's minimum, and component 1 at its maximum."""

    weights: Tensor  # (rows, 2, 1)
    means: Tensor  # (rows, 2, 1)
    variances: Tensor  # (rows, 2, 1)
    num_iters: Tensor  # (rows,)

    def compute_log_densities(self, values: Tensor) -> Tensor:
        """Return each component's weighted log density, (rows, 2, n), at (rows, n) `values`."""
        return _compute_log_densities(values.double().unsqueeze(1), self.weights, self.means, self.variances)


def fit_two_gaussians(values: Tensor, valid_mask: Tensor, *, allow_sync: bool = True) -> GaussianMixture:
    """Fit each row by expectation-maximization, starting from unit variances. Each row stops independently.

    Most rows stop after three iterations, before convergence, so the initialization and stopping rule affect results.

    Args:
        values: (rows, n).
        valid_mask: (rows, n), True for the values to fit.
        allow_sync: whether to sync with an accelerator to exit early. The result is the same either way.
    """
    x, mask = values.double().where(valid_mask, 0).unsqueeze(1), valid_mask.unsqueeze(1)
    powers = (torch.cat([torch.ones_like(x), x, x * x], dim=1) * mask).mT  # (rows, n, 3)
    mean_weights = powers[..., :1] / valid_mask.sum(1).clamp(min=1).view(-1, 1, 1)
    smallest = x.where(mask, torch.inf).amin(2, keepdim=True)
    largest = x.where(mask, -torch.inf).amax(2, keepdim=True)
    means = torch.cat([smallest, largest], dim=1).nan_to_num(posinf=0, neginf=0)
    # (rows, 2, 3): each component's weight, mean and variance
    state = torch.cat([torch.full_like(means, 0.5), means, torch.ones_like(means)], dim=2)

    is_active = valid_mask.any(1).view(-1, 1, 1)
    num_iters = torch.zeros_like(is_active, dtype=torch.int64)
    previous_likelihood = torch.full_like(means[:, :1], -torch.inf)
    for iteration in range(_MAX_ITER):
        # E-step: each component's responsibility for each value.
        log_densities = _compute_log_densities(x, *state.split(1, dim=2))  # (rows, 2, n)
        log_mixture = torch.logaddexp(log_densities[:, :1], log_densities[:, 1:])
        responsibilities = log_densities.sub_(log_mixture).exp_()

        # M-step: one matmul gives each component's sums of 1, x and x^2.
        counts, sums, squares = (responsibilities @ powers).split(1, dim=2)
        counts = counts + 10 * torch.finfo(torch.float64).eps
        means = sums / counts
        variances = squares / counts - means * means + _VARIANCE_FLOOR
        state = torch.cat([counts / counts.sum(1, keepdim=True), means, variances], dim=2).where(is_active, state)

        likelihood = log_mixture @ mean_weights  # the mean over the row
        num_iters += is_active
        is_active = is_active & ((likelihood - previous_likelihood).abs() >= _TOLERANCE)
        previous_likelihood = likelihood
        can_check = can_sync(x) or (allow_sync and iteration % 10 == 9)
        if can_check and not is_active.any():
            break
    weights, means, variances = state.split(1, dim=2)
    return GaussianMixture(weights, means, variances, num_iters.flatten())


def _compute_log_densities(x: Tensor, weights: Tensor, means: Tensor, variances: Tensor) -> Tensor:
    peaks = (weights * (2 * math.pi * variances).rsqrt()).log()
    return peaks.addcmul((x - means).square_(), -0.5 / variances)
