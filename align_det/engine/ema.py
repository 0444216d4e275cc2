"""Exponential moving averages (EMA) of a model's weights, for evaluation and for the teacher."""

import logging

import torch
from detectron2.engine import HookBase
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from align_det.modeling import DetectionModel
from align_det.modeling.roles import STUDENT, TEACHER
from align_det.ops.conv import BatchNorm
from align_det.ops.host import can_sync

logger = logging.getLogger(__name__)


class TeacherHook(HookBase):
    """Updates the teacher as an EMA of the student before each iteration. It also works with Detectron2's trainers."""

    def __init__(self, model: DetectionModel) -> None:
        self.span = model.ema_span
        self._ema = ModelEMA(model.copies()[STUDENT], model.copies()[TEACHER])
        model.needs_teacher_hook = False

    def get_momentum(self, iteration: int) -> float:
        """Return the momentum of a cumulative mean, which starts at 0 and is capped at `ema_span * max_iter` terms."""
        return 1 - 1 / max(1, min(iteration + 1, self.span * self.trainer.max_iter))

    def before_train(self) -> None:
        logger.info("The teacher's momentum is %.6g, derived from max_iter.", self.get_momentum(self.trainer.max_iter))

    def before_step(self) -> None:
        self._ema.update(1 - self.get_momentum(self.trainer.iter))


def build_teacher_hooks(model: nn.Module) -> list[HookBase]:
    return [TeacherHook(model)] if isinstance(model, DetectionModel) and model.needs_teacher_hook else []


class ModelEMA:
    """A fused EMA update of the trainable parameters and of the running statistics of unfrozen BatchNorm layers."""

    def __init__(self, source: nn.Module, target: nn.Module) -> None:
        names = [name for name, parameter in source.named_parameters() if parameter.requires_grad]
        for path, module in source.named_modules():
            if isinstance(module, BatchNorm):
                names += [f"{path}.running_{name}".lstrip(".") for name in ("mean", "var")]
        self.sources, self.targets = ([state[n] for n in names] for state in (source.state_dict(), target.state_dict()))

    def update(self, weight: Tensor | float) -> None:
        """Apply `target += weight * (source - target)`."""
        if not isinstance(weight, Tensor) or can_sync(weight):
            get_ema_multi_avg_fn(1 - float(weight))(self.targets, self.sources, None)
            return
        # PyTorch's foreach `lerp` does not accept a scalar weight on the device.
        deltas = torch._foreach_sub(self.sources, self.targets)
        torch._foreach_mul_(deltas, weight)
        torch._foreach_add_(self.targets, deltas)
