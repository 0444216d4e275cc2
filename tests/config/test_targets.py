import sys

import pytest
import torch

from align_det.config.allowlist import builds_adam, builds_subclass, find_target_class
from align_det.data import RandomFlip


class CustomFlip(RandomFlip):
    pass


def test_find_target_class_unimported_module_is_not_imported(tmp_path, monkeypatch):
    (tmp_path / "unimported_module.py").write_text("class RandomFlip: pass")
    monkeypatch.syspath_prepend(tmp_path)
    assert find_target_class({"_target_": "unimported_module.RandomFlip"}) is None
    assert "unimported_module" not in sys.modules


@pytest.mark.parametrize(
    "target", [RandomFlip, CustomFlip, "align_det.data.RandomFlip", f"{RandomFlip.__module__}.RandomFlip"]
)
def test_builds_subclass_class_or_path_matches(target):
    assert builds_subclass({"_target_": target}, RandomFlip)


@pytest.mark.parametrize(
    ("target", "expected"),
    [(torch.optim.AdamW, True), ("torch.optim.NAdam", True), (torch.optim.SGD, False), ("builtins.dict", False)],
)
def test_builds_adam_only_adam_variants_match(target, expected):
    assert builds_adam({"_target_": target}) == expected
