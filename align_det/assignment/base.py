"""The interface of dense label assigners, and an assigner that switches strategy during training."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from torch import nn

from align_det.ops.phases import PhaseSwitch
from align_det.structures import Assignment, DensePredictions, HeadTraits, Targets


class Assigner(ABC):
    """Select each ground-truth box's positives among a dense head's locations. `Picks` implements the common steps."""

    display_name: ClassVar[str]  # for visualizations

    def __init_subclass__(cls, *, display_name: str | None = None, **kwargs: Any) -> None:
        """Set `display_name`, by default to the class name. It is not inherited, since a subclass has other rules."""
        super().__init_subclass__(**kwargs)
        cls.display_name = display_name or cls.__name__

    @abstractmethod
    def __call__(self, predictions: DensePredictions, targets: Targets) -> Assignment:
        """Assign every location in the batch, without a host-device sync. Gradients must not flow through the result.

        Args:
            predictions: the head's output for B images and N locations.
            targets: the ground truth, padded to G boxes per image.
        """

    def objection(self, head: HeadTraits) -> str | None:
        """Return an error message with the cause and the remedy if `head` is incompatible, or None."""
        return None


class PhasedAssigner(nn.Module, Assigner):
    """Switch assigners during training. TOOD warms up with ATSS, because an untrained head's predictions are noise.

    Args:
        first: the assigner before the switch.
        second: the assigner after the switch.
        switch_at: the switch iteration, as a fraction of `max_iter`.
    """

    def __init__(self, *, first: Assigner, second: Assigner, switch_at: float) -> None:
        super().__init__()
        self.first, self.second = first, second
        self.switch = PhaseSwitch(switch_at, f"from {type(first).__name__} to {type(second).__name__}")

    def forward(self, predictions: DensePredictions, targets: Targets) -> Assignment:
        assigner = self.second if self.switch.passed else self.first
        return assigner(predictions, targets)

    def objection(self, head: HeadTraits) -> str | None:
        return self.first.objection(head) or self.second.objection(head)

    def extra_repr(self) -> str:
        return f"{self.first}, {self.second}"
