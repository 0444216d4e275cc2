"""The checkpoint format, run directories, the model zoo, and other projects' weights."""

from align_det.checkpoint.format import Checkpoint
from align_det.checkpoint.readers import read_checkpoint
from align_det.checkpoint.run_directory import RunDirectory
from align_det.checkpoint.weight_loading import load_weights
from align_det.checkpoint.zoo import ZOO

__all__ = ["ZOO", "Checkpoint", "RunDirectory", "load_weights", "read_checkpoint"]
