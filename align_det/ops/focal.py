"""Element-wise focal loss terms (Lin et al., 2017), for losses and matching costs.

Throughout, p = sigmoid(logit), gamma is the focusing parameter, and alpha is the weight of positive labels.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_CHUNK_NUMEL = 2**18  # keeps a chunk's intermediate tensors in the CPU cache


def focal_negative(logits: Tensor, gamma: float) -> Tensor:
    """Compute p^gamma * -ln(1 - p), the loss for label 0, without alpha."""
    return logits.sigmoid() ** gamma * F.softplus(logits)


def focal_positive(logits: Tensor, gamma: float) -> Tensor:
    """Compute (1 - p)^gamma * -ln p, the loss for label 1, without alpha."""
    return focal_negative(-logits, gamma)


def focal_cost(logits: Tensor, alpha: float, gamma: float) -> Tensor:
    """Compute the loss for label 1 minus the loss for label 0."""
    return alpha * focal_positive(logits, gamma) - (1 - alpha) * focal_negative(logits, gamma)


def quality_focal_loss(logits: Tensor, targets: Tensor, gamma: float) -> Tensor:
    """Compute |y - p|^gamma * BCE(p, y) for targets y in [0, 1] (Li et al., 2020; the first sum of TOOD's eq. 11)."""
    cross_entropy = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return (targets - logits.sigmoid()).abs() ** gamma * cross_entropy


def background_focal_loss(logits: Tensor, gamma: float) -> Tensor:
    """Sum `focal_negative` over the last axis, saving one tensor for the backward pass instead of four."""
    if torch.compiler.is_compiling():  # the compiler fuses the reference expression
        return focal_negative(logits, gamma).sum(-1)
    return _BackgroundFocalLoss.apply(logits, gamma, logits.requires_grad and torch.is_grad_enabled())


class _BackgroundFocalLoss(torch.autograd.Function):
    """Computes each logit's derivative in the forward pass, and saves only that."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, gamma: float, needs_gradient: bool) -> Tensor:
        rows = logits.flatten(0, -2)
        sums = torch.empty_like(rows[:, 0])
        derivatives = torch.empty_like(rows) if needs_gradient else None
        chunk_size = max(1, _CHUNK_NUMEL // rows.shape[1] if rows.is_cpu else len(rows))
        for start in range(0, len(rows), chunk_size):
            chunk = slice(start, start + chunk_size)
            p, cross_entropy = rows[chunk].sigmoid(), F.softplus(rows[chunk])
            modulating_factor = p**gamma
            losses = cross_entropy.mul_(modulating_factor)
            torch.sum(losses, 1, out=sums[chunk])
            if derivatives is not None:  # gamma * (1 - p) * loss + p^(gamma + 1)
                torch.lerp(losses.mul_(gamma), modulating_factor, p, out=derivatives[chunk])
        ctx.save_for_backward(derivatives)
        return sums.view(logits.shape[:-1])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.saved_tensors[0].view(*gradient.shape, -1) * gradient.unsqueeze(-1), None, None
