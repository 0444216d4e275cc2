"""The generated data and random weights that all checks share."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import timm
import torch

from align_det.data.datasets.digits import write_digit_scenes
from benchmarks.side_by_side.ours import write_weights

# The networks of the default recipes, by the setting under `train` that names their weights.
DEFAULT_NETWORKS = {"init_checkpoint": "vit_small_patch14_dinov2", "init_detail": "mobilenetv4_conv_small"}


class CheckError(Exception):
    """A check ran, and its result is wrong."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise CheckError(message)


@dataclass(frozen=True)
class Workspace:
    directory: Path
    device: str

    @property
    def has_gpu(self) -> bool:
        return self.device == "cuda"

    @property
    def digits(self) -> Path:
        return self.directory / "digits"

    @property
    def resnet_weights(self) -> Path:
        return self.directory / "imagenet.pth"

    def make_directory(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.directory))

    def write_inputs(self) -> None:
        torch.manual_seed(0)
        resnet = timm.create_model("resnet50", zero_init_last=False)
        for name, parameter in resnet.named_parameters():
            if name.endswith("bn3.weight"):  # keeps the activations of random weights at an ordinary magnitude
                torch.nn.init.constant_(parameter, 0.2)
        write_weights(self.directory, resnet)
        for setting, name in DEFAULT_NETWORKS.items():
            torch.save(timm.create_model(name).state_dict(), self.directory / f"{setting}.pth")
        num_train, num_val = (200, 64) if self.has_gpu else (20, 2)
        write_digit_scenes(self.digits, train_images=num_train, val_images=num_val)

    def require_speedup(self, speedup: float, target: float, figures: str) -> str:
        """Return `figures` with the speedup. The target applies on a GPU only."""
        figures = f"{speedup:.2f}x (target {target:g}x): {figures}"
        require(speedup >= target or not self.has_gpu, figures)
        return figures
