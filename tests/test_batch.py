from itertools import product

import pytest
import torch

from align_det.batch import Batch, IterationBatch, PaddingPolicy
from align_det.ops.phases import find_phase_switches
from benchmarks.canvases import count_shapes
from benchmarks.side_by_side.inputs import sample_coco_sizes
from tests.engine.helpers import MODELS, build_tiny_trainer, make_random_samples
from tests.helpers import assert_close


def get_padded_size(padding, height, width):
    return padding.get_padded_size([torch.empty(0, height, width)])


@pytest.mark.parametrize(("divisibility", "short_side"), list(product([1, 32, 128], [17, 64, 288, 500, 800])))
def test_padded_size_with_buckets_fits_image_and_is_idempotent(divisibility, short_side):
    padding = PaddingPolicy(divisibility, short_side)
    for image_side in range(1, 3 * short_side):
        side, _ = get_padded_size(padding, image_side, 1)
        assert image_side <= side <= image_side + short_side / 6 + max(32, divisibility)
        assert side % divisibility == 0
        assert get_padded_size(padding, side, 1)[0] == side


@pytest.mark.parametrize("size", [(800, 800), (800, 1067), (1200, 800), (800, 1333)])
def test_padded_size_for_common_aspect_ratios_equals_minimal_padding(size):
    assert get_padded_size(PaddingPolicy(32, 800), *size) == get_padded_size(PaddingPolicy(32), *size)


def test_num_box_slots_for_each_policy_matches_expected():
    counts = 0, 1, 16, 17, 65, 256, 257, 2000
    expected = [16, 16, 16, 64, 256, 256, 512, 2048]
    assert [PaddingPolicy(32, 800).get_num_box_slots(count) for count in counts] == expected
    assert [PaddingPolicy(32).get_num_box_slots(count) for count in counts] == [1, *counts[1:]]


def test_bucketing_on_coco_sizes_gives_few_shapes():
    minimal, bucketed = count_shapes(
        "retinanet_R50_1x", [(*size, 7) for size in sample_coco_sizes(500)], steps=150
    ).values()
    assert len(set(bucketed)) <= 16 < 40 < len(set(minimal))


@pytest.mark.parametrize("padding", [PaddingPolicy(), PaddingPolicy(32, 100)])
def test_batch_from_samples_round_trips(padding):
    torch.manual_seed(0)
    samples = make_random_samples(wide=True, num_unlabeled=3)
    batch = Batch.from_samples(samples, padding)
    assert len(batch) == 5
    assert batch.images.pixels.dtype == torch.uint8
    for actual, expected in zip(batch.to_labeled_samples(), samples[:2], strict=True):
        assert torch.equal(actual["image"], expected["image"])
        assert repr(actual["instances"]) == repr(expected["instances"])
    assert_close(batch.unlabeled.weak.unpad(), [sample["image"] for sample in samples[2:]])
    assert_close(batch.unlabeled.strong.unpad(), [sample["strong_image"] for sample in samples[2:]])


def test_micro_batches_with_unlabeled_images_split_both_kinds_evenly():
    iteration_batch = IterationBatch.from_samples(make_random_samples(wide=True, num_unlabeled=4), micro_batch_size=3)
    assert [(len(batch.images), len(batch.unlabeled.weak)) for batch in iteration_batch.micro_batches] == [
        (1, 2),
        (1, 2),
    ]


@pytest.mark.parametrize("name", MODELS)
def test_losses_with_padded_slots_and_static_shapes_are_unchanged(name, request):
    noiseless = ["model.denoiser.label_noise=0", "model.denoiser.box_noise=0"] if name == "rank_dino" else []
    losses = []
    for short_side in (None, 64):  # the padded size is 64 x 96 either way
        trainer = build_tiny_trainer(name, 0, *noiseless)
        for switch in find_phase_switches(trainer.model):
            switch.update_phase(9, max_iter=10)
        torch.manual_seed(3)
        samples = make_random_samples(wide=True, num_unlabeled=2 * (name == "consistent_teacher"))
        losses.append(trainer.model.losses(Batch.from_samples(samples, PaddingPolicy(32, short_side))))
        request.getfixturevalue("simulate_accelerator")
    assert_close(*losses, rtol=1e-5, atol=1e-7)
