"""Load, override and validate configs, and derive their dependent values."""

from align_det.config.auto_values import derivable
from align_det.config.compose import add_augfpn, add_teacher, get_detector_config
from align_det.config.loading import build_from_config, get_config, load_config, to_primitive_config
from align_det.config.overrides import Settings, apply_overrides, apply_overrides_with_teacher, check_config

__all__ = [
    "Settings",
    "add_augfpn",
    "add_teacher",
    "apply_overrides",
    "apply_overrides_with_teacher",
    "build_from_config",
    "check_config",
    "derivable",
    "get_config",
    "get_detector_config",
    "load_config",
    "to_primitive_config",
]
