import pytest
import torch

from align_det.modeling import MixtureThresholds
from align_det.ops.gmm import fit_two_gaussians
from tests.helpers import assert_close, load_golden
from tests.reference.gmm import reference_threshold


def compute_thresholds(queues, policy):
    module = MixtureThresholds(num_classes=len(queues), policy=policy)
    module.queues.copy_(queues)
    return module.compute_thresholds()


def test_fit_two_gaussians_matches_golden():
    values = load_golden("consistent_teacher/gmm")
    fitted = values["length"] >= 4
    mixture = fit_two_gaussians(values["scores"][fitted], values["scores"][fitted] != 0)
    assert torch.equal(mixture.num_iters, values["n_iter"][fitted])
    for name in ("weights", "means", "variances"):
        assert_close(getattr(mixture, name)[..., 0], values[name][fitted], atol=1e-6)


@pytest.mark.parametrize("policy", ["high", "middle"])
def test_mixture_thresholds_match_golden(policy):
    values = load_golden("consistent_teacher/gmm")
    actual = compute_thresholds(values["scores"], policy)
    assert torch.equal(actual, values[f"{policy}_f64"])
    assert torch.equal(actual[values["stable"]], values[policy][values["stable"]])


@pytest.mark.parametrize("policy", ["high", "middle"])
def test_mixture_thresholds_on_random_queues_match_scikit_learn(policy):
    torch.manual_seed(0)
    queues = (torch.randn(40, 100) * torch.rand(40, 1) * 3 + 2 * (torch.rand(40, 100) < 0.3) - 2).sigmoid()
    queues *= torch.arange(100) < torch.randint(101, (40, 1))
    assert compute_thresholds(queues, policy).tolist() == [reference_threshold(queue, policy) for queue in queues]
