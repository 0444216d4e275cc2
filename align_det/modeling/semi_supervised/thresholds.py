"""Pseudo-label filters, which select the teacher's detections that become labels.

`select_candidates` masks (B, D) scores, which are sorted in descending order and padded with 0. `update_score_queue`
records the candidates' scores. `compute_thresholds` returns the (K,) per-class scores that a candidate must exceed.
"""

from typing import ClassVar

import torch
from torch import Tensor, nn

from align_det.errors import check_choice
from align_det.modeling.roles import ClassRows
from align_det.ops.gmm import fit_two_gaussians
from align_det.ops.host import on_host

_MIN_SCORES = 4  # required to fit a mixture


class FixedThreshold(nn.Module):
    """Mean-Teacher's filter: one constant threshold for all classes."""

    values: Tensor

    def __init__(self, *, num_classes: int, threshold: float = 0.5) -> None:
        super().__init__()
        self.register_buffer("values", torch.full((num_classes,), threshold), persistent=False)

    def select_candidates(self, scores: Tensor) -> Tensor:
        return torch.ones_like(scores, dtype=torch.bool)

    def update_score_queue(self, scores: Tensor, classes: Tensor, keep: Tensor) -> None:
        pass

    def compute_thresholds(self) -> Tensor:
        return self.values


class MixtureThresholds(nn.Module):
    """Consistent-Teacher's filter: per-class thresholds from a two-component GMM of the class's recent scores."""

    queues: Tensor  # (K, queue_length), newest first; 0 is an empty slot. Each rank has its own
    class_layers: ClassVar = {"queues": ClassRows()}

    def __init__(
        self,
        *,
        num_classes: int,
        policy: str = "high",  # "high": the positive score with the highest density; "middle": the lowest one
        queue_length: int = 100,
        count_ratio: float = 1.0,  # estimated number of objects in an image per unit of its summed scores
        fallback: float = 0.0,  # threshold of a class whose scores are too few, or all equal
        floor: float = 0.0,  # minimum threshold: the GMM alone accepts the upper component, however low it is
    ) -> None:
        super().__init__()
        check_choice("The thresholds' policy", policy, ["high", "middle"])
        self.policy, self.count_ratio, self.fallback, self.floor = policy, count_ratio, fallback, floor
        self.register_buffer("queues", torch.zeros(num_classes, queue_length))

    def select_candidates(self, scores: Tensor) -> Tensor:
        # The official rule keeps one more detection than its estimate, and therefore at least one.
        estimate = (self.count_ratio * scores.sum(1, keepdim=True) + 0.5).long()
        last = estimate.minimum((scores > 0).sum(1, keepdim=True) - 1).clamp(min=0)
        return scores > scores.gather(1, last) - 1e-5

    @on_host  # the fit's convergence test synchronizes with the host
    def compute_thresholds(self) -> Tensor:
        queues = self.queues.cpu()  # launching the fit's few hundred small kernels on a GPU is slower than the CPU
        valid_mask = queues != 0
        valid_mask &= valid_mask.sum(1, keepdim=True) >= _MIN_SCORES
        negative, positive = fit_two_gaussians(queues, valid_mask).compute_log_densities(queues).unbind(1)
        is_positive = valid_mask & (positive > negative)
        preference = torch.logaddexp(negative, positive) if self.policy == "high" else -queues
        chosen = preference.where(is_positive, -torch.inf).argmax(1, keepdim=True)
        thresholds = queues.gather(1, chosen).squeeze(1).where(is_positive.any(1), self.fallback)
        return thresholds.clamp(min=self.floor).to(self.queues.device)

    def update_score_queue(self, scores: Tensor, classes: Tensor, keep: Tensor) -> None:
        scores, classes, keep = scores.flatten(), classes.flatten(), keep.flatten()
        num_classes, length = self.queues.shape
        counts = ((classes == torch.arange(num_classes, device=classes.device).unsqueeze(1)) & keep).cumsum(1)
        slots = counts.gather(0, classes.unsqueeze(0)).squeeze(0) - 1
        sources = (torch.arange(length + 1, device=counts.device) - counts[:, -1:]).clamp(0, length - 1)
        shifted = self.queues.gather(1, sources)  # the extra column receives masked and overflowing scores
        shifted[classes, slots.where(keep, length).clamp(max=length)] = scores
        self.queues.copy_(shifted[:, :length])
