import pytest
import torch

from align_det.ops import focal
from tests.helpers import assert_close


@pytest.mark.parametrize("gamma", [0.0, 1.5, 2.0])
def test_background_focal_loss_in_chunks_matches_reference(gamma, monkeypatch):
    monkeypatch.setattr(focal, "_CHUNK_NUMEL", 40)
    torch.manual_seed(0)
    logits, weights = (8 * torch.randn(2, 19, 7, dtype=torch.float64)).requires_grad_(), torch.rand(2, 19).double()
    fused, reference = focal.background_focal_loss(logits, gamma), focal.focal_negative(logits, gamma).sum(-1)
    assert_close(fused, reference, atol=1e-12)
    assert_close(*(torch.autograd.grad(loss, logits, weights) for loss in (fused, reference)), atol=1e-8)
