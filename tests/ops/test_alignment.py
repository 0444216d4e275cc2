import torch

from align_det.ops.alignment import geometric_mean_logit, sample_channels
from tests.helpers import assert_close, load_golden


def test_sample_channels_matches_golden():
    values = load_golden("tood/head_ops", "sample")
    leaves = [values[name].clone().requires_grad_() for name in ("input", "offset")]
    output = sample_channels(*leaves)
    assert_close(output, values["output"], atol=1e-4)
    gradients = torch.autograd.grad(output, leaves, values["grad_output"])
    assert_close(gradients, (values["grad_input"], values["grad_offset"]), atol=1e-4)


def test_geometric_mean_logit_matches_golden():
    values = load_golden("tood/head_ops", "score")
    leaves = [values[name].clone().requires_grad_() for name in ("cls_logit", "prob_logit")]
    score = geometric_mean_logit(*leaves).sigmoid()
    assert_close(score, values["output"], atol=1e-6)
    assert_close(
        torch.autograd.grad(score.sum(), leaves), (values["grad_cls_logit"], values["grad_prob_logit"]), atol=1e-6
    )


def test_geometric_mean_logit_with_saturated_inputs_stays_finite():
    extremes = torch.tensor([-1e4, -120, -30, 0, 30, 60, 85, 120, 1e4], requires_grad=True)
    logits = geometric_mean_logit(extremes[:, None], extremes)
    assert logits.isfinite().all()
    assert torch.autograd.grad(logits.sum(), extremes)[0].isfinite().all()
    assert_close(logits.diagonal()[:6], extremes[:6], atol=1e-5)
