"""Optimal Transport Assignment (Ge et al., 2021, sections 3.2 and 3.3, and algorithm 1).

Shapes: B images, G ground-truth boxes, N locations, C candidates per box.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from align_det.assignment.base import Assigner
from align_det.assignment.candidates import Picks
from align_det.errors import UserError, check_choice
from align_det.ops import boxes as box_ops
from align_det.ops.boxes import get_covering_indices
from align_det.ops.focal import focal_cost
from align_det.ops.sinkhorn import TransportPlan, sparse_sinkhorn
from align_det.structures import Assignment, DensePredictions, Targets

_AMBIGUITY_THRESHOLD = 0.9  # the paper calls a location ambiguous if no supplier ships this fraction of its demand


@dataclass(frozen=True)
class OTAAssigner(Assigner, display_name="OTA"):
    """Assign by optimal transport: boxes and the background supply labels, and each location demands one.

    The paper's cost matrix is (G + 1, N), with a prohibitive cost outside each box's center prior. Only the (G, C)
    pairs inside the prior are computed here, which gives the same plan. Ties go to a box over the background, and
    then to the lowest box index.

    Args:
        radius: the center prior's radius in strides, half the paper's r. None admits the whole box.
        fixed_k: number of labels that every box supplies. None enables dynamic k estimation.
        hand_rule: the paper's ablation, which resolves ambiguous candidates before the transport by a hand-crafted
            rule: "min_area", "max_iou" or "min_loss".
        top_ious: the paper's q, the number of highest IoUs that are summed to estimate k.
        iou_cost_weight: the paper's alpha, the weight of the regression cost.
        focal_alpha, focal_gamma: parameters of the focal classification cost.
        epsilon: strength of the entropic regularization.
        rounds: number of Sinkhorn iterations. The plan has not converged after 50, so this changes the assignment.
    """

    radius: float | None = 2.5
    fixed_k: int | None = None
    hand_rule: str | None = None
    top_ious: int = 20
    iou_cost_weight: float = 1.5
    focal_alpha: float = 0.25
    focal_gamma: float = 2.0
    epsilon: float = 0.1
    rounds: int = 50

    def __post_init__(self) -> None:
        check_choice("OTA's hand_rule", self.hand_rule, [None, "min_area", "max_iou", "min_loss"])
        for name in ("radius", "fixed_k", "top_ious", "epsilon", "rounds"):
            value = getattr(self, name)
            if value is not None and value <= 0:
                raise UserError(f"OTA's {name} must be positive, got {value}.")

    @torch.no_grad()
    def __call__(self, predictions: DensePredictions, targets: Targets) -> Assignment:
        picks, iou, plan = self.solve_transport(predictions, targets)
        positives = self.decode_plan(picks, plan)
        matched = positives.matched()
        max_shipment = picks.per_location(plan.boxes.maximum(plan.background), fill=1)  # (B, N)
        return Assignment(
            matched=matched,
            ambiguous=max_shipment < _AMBIGUITY_THRESHOLD,
            quality=positives.per_location(iou),
            quality_name="iou",
            box_weights=(matched >= 0).float(),
        )

    def solve_transport(self, predictions: DensePredictions, targets: Targets) -> tuple[Picks, Tensor, TransportPlan]:
        """Build and solve the transport problem of eq. 1. Return its (box, location) pairs, their IoUs and the plan."""
        candidates = self.select_candidates(predictions, targets)
        picks = self._add_fallback_candidates(candidates, predictions, targets)
        iou = box_ops.iou(picks.take(predictions.boxes), targets.boxes.unsqueeze(2))  # (B, G, C)
        cost = self.compute_cost(picks.gather_class_logits(predictions.logits, targets), iou)
        if self.hand_rule:
            areas = box_ops.compute_box_areas(targets.boxes).unsqueeze(-1)
            picks = picks.resolve_conflicts(by={"min_area": -areas, "max_iou": iou, "min_loss": -cost}[self.hand_rule])
        candidate_iou = iou * (candidates.active & picks.active)
        plan = sparse_sinkhorn(
            cost=cost.masked_fill(~picks.active, torch.inf),
            locations=picks.locations,
            supply=self.compute_supply(candidate_iou),
            num_locations=len(predictions.grid),
            epsilon=self.epsilon,
            num_iters=self.rounds,
            delayed_rows=~candidates.active.any(-1),
        )
        return picks, iou, plan

    def select_candidates(self, predictions: DensePredictions, targets: Targets) -> Picks:
        """Apply the center prior (section 3.3): a square around each box's center on every level, within the box."""
        if self.radius is None:
            return Picks.from_all_locations(predictions.grid, targets).inside(targets.boxes)
        return Picks.near_centres(predictions.grid, targets, self.radius).inside(targets.boxes)

    def compute_cost(self, logits: Tensor, iou: Tensor) -> Tensor:
        """Compute c_fg - c_bg from each pair's ground-truth class logit and IoU.

        The paper has c_fg = L_cls + alpha * L_reg (eq. 2), and c_bg = L_cls against the background (eq. 3).
        Subtracting c_bg from a location's column does not change the plan. The background cost becomes 0, and the
        focal terms of all other classes cancel.
        """
        class_cost = focal_cost(logits, self.focal_alpha, self.focal_gamma)
        log_iou = iou.clamp(min=box_ops.EPSILON).log()  # L_reg is -ln IoU
        return class_cost - self.iou_cost_weight * log_iou

    def compute_supply(self, candidate_iou: Tensor) -> Tensor:
        """Compute each box's supply k (eq. 4) as (B, G), by dynamic k estimation (section 3.3): its top-q IoU sum."""
        if self.fixed_k is not None:
            return candidate_iou.new_full(candidate_iou.shape[:2], self.fixed_k)
        top_ious = candidate_iou.topk(min(self.top_ious, candidate_iou.shape[-1])).values
        return top_ious.sum(-1).floor().clamp(min=1)

    @staticmethod
    def decode_plan(picks: Picks, plan: TransportPlan) -> Picks:
        """Assign each location to the supplier that ships it the largest amount.

        Each row of the plan is first rescaled by its maximum, as in the official code but not in the paper.
        """
        box_plan = plan.boxes / plan.boxes.amax(-1, keepdim=True)  # (B, G, C)
        background_plan = plan.background / plan.background_peak
        return picks.where(box_plan >= background_plan).resolve_conflicts(by=box_plan)

    def _add_fallback_candidates(self, candidates: Picks, predictions: DensePredictions, targets: Targets) -> Picks:
        """Give each box without candidates the C lowest-cost locations of the whole image."""
        is_empty = targets.valid_mask & ~candidates.active.any(-1)  # (B, G)
        k = min(candidates.locations.shape[-1], len(predictions.grid))
        locations, active = candidates.locations.clone(), candidates.active.clone()
        for start, chunk in targets.iter_chunks(4 * len(predictions.grid)):  # each box copies the (N, 4) predictions
            image, box = get_covering_indices(is_empty[:, start : start + chunk.boxes.shape[1]])
            box = box + start
            iou = box_ops.iou(predictions.boxes[image], targets.boxes[image, box].unsqueeze(1))  # (boxes, N)
            cost = self.compute_cost(predictions.logits[image, :, targets.classes[image, box]], iou)
            topk_locations = cost.topk(k, largest=False, sorted=False).indices
            locations[image, box, :k] = topk_locations.where(is_empty[image, box, None], locations[image, box, :k])
        active[..., :k] |= is_empty.unsqueeze(-1)
        return Picks(candidates.grid, locations, active)
