"""The inputs and weights of this directory's golden values, shared by the generator and the tests."""

import json
from pathlib import Path

import numpy as np
import torch

from tests.golden.synthetic_checkpoint import build_synthetic_state

GOLDEN_DIRECTORY = Path(__file__).parent
TOOD_TENSORS = json.loads((GOLDEN_DIRECTORY.parent / "tood/checkpoint.json").read_text())["tensors"]


def load_samples():
    """Return (RGB image, boxes, classes) for a full-size image, a smaller one that is padded, and an empty one."""
    values = np.load(GOLDEN_DIRECTORY.parent / "tood/model.npz")
    images = torch.from_numpy(values["images"]).permute(0, 3, 1, 2)
    small_boxes = torch.tensor([[3.3, 5.1, 120.7, 88.4], [20.2, 30.9, 61.3, 70.6], [90.4, 60.3, 104.9, 85.2]])
    return [
        (images[0], torch.from_numpy(values["gt_boxes_0"]), torch.from_numpy(values["gt_classes_0"])),
        (images[1, :, :90, :125], small_boxes, torch.tensor([3, 17, 79])),
        (images[1], torch.zeros(0, 4), torch.zeros(0, dtype=torch.int64)),
    ]


def build_weights(case):
    """Build TOOD's synthetic backbone and FPN weights, with the tensors that `case` adds or overrides."""
    shared = {name: tensor for name, tensor in TOOD_TENSORS.items() if not name.startswith("bbox_head.")}
    return build_synthetic_state({"tensors": shared | json.loads((GOLDEN_DIRECTORY / f"{case}.json").read_text())})
