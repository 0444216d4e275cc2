import pytest
import torch
from torchvision.ops import nms

from align_det.ops.nms import class_aware_nms, parallel_nms
from tests.helpers import make_random_boxes


@pytest.mark.parametrize(("count", "limit"), [(0, 10), (50, 100), (3000, 20), (3000, 5000)])
def test_class_aware_nms_on_crowded_boxes_matches_per_class_nms(count, limit):
    torch.manual_seed(0)
    # Dense enough that the initial top-k has too few survivors, and partly at negative coordinates.
    boxes = make_random_boxes(count, (60, 60), (25, 60)) - 40
    scores, classes = torch.rand(count), torch.randint(3, (count,))
    class_indices = [(classes == class_id).nonzero().squeeze(1) for class_id in range(3)]
    kept = torch.cat([indices[nms(boxes[indices], scores[indices], 0.3)] for indices in class_indices])
    expected = kept[scores[kept].argsort(descending=True)][:limit]
    assert torch.equal(class_aware_nms(boxes, scores, classes, 3, 0.3, limit), expected)


def test_parallel_nms_with_long_chain_reports_no_convergence():
    # Each box overlaps only its neighbors, so every second one is kept, and each iteration resolves one more.
    boxes = (torch.tensor([0.0, 0, 10, 10]) + torch.arange(40.0).outer(torch.tensor([3.0, 0, 3, 0]))).expand(2, -1, -1)
    valid_mask = torch.arange(40) < torch.tensor([[9], [40]])
    keep, has_converged = parallel_nms(boxes, torch.zeros(2, 40), valid_mask, 0.5)
    assert keep[0].nonzero().flatten().tolist() == [0, 2, 4, 6, 8]
    assert has_converged.tolist() == [True, False]
