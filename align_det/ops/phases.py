"""Switches that change a component's behavior at a given point in training."""

import warnings

from torch import nn

from align_det.errors import UserError


class PhaseSwitch(nn.Module):
    """A flag, `passed`, that PhaseHook derives from the iteration. It saves no state, so a resume restores the phase.

    Args:
        fraction: the length of the first phase, as a fraction of `max_iter`.
        description: completes the log line "Switching ...".
    """

    can_delay = False  # whether `is_ready` can extend the first phase

    def __init__(self, fraction: float, description: str) -> None:
        super().__init__()
        if not 0 <= fraction <= 1:
            raise UserError(f"The switch {description} is set at {fraction}. Give a fraction of max_iter, from 0 to 1.")
        self.fraction, self.description = fraction, description
        self._passed: bool | None = None

    def get_switch_iter(self, max_iter: int) -> int:
        return round(self.fraction * max_iter)

    def update_phase(self, iteration: int, max_iter: int) -> None:
        self._passed = iteration >= self.get_switch_iter(max_iter) and (self._passed or self.is_ready())

    def set_phase(self, *, passed: bool) -> None:
        self._passed = passed

    def is_ready(self) -> bool:
        """Return whether the first phase may end. A subclass that sets `can_delay` computes this from its buffers."""
        return True

    @property
    def is_initialized(self) -> bool:
        return self._passed is not None

    @property
    def passed(self) -> bool:
        if not self.is_initialized:
            warnings.warn(
                f"This model is training without a PhaseHook, so it will never switch {self.description}. "
                "Register align_det.engine.hooks.PhaseHook(model) with the trainer.",
                stacklevel=2,
            )
        return bool(self._passed)

    def extra_repr(self) -> str:
        return f"{self.description} at {self.fraction:.4g}"


def find_phase_switches(model: nn.Module) -> list[PhaseSwitch]:
    return [module for module in model.modules() if isinstance(module, PhaseSwitch)]
