"""The pseudo-label steps that have no official counterpart: mosaics, grouping, the burn-in and distillation."""

import torch

from align_det.batch import ImageBatch
from align_det.modeling.semi_supervised.burn_in import BurnIn, compute_label_quality, count_matches
from align_det.modeling.semi_supervised.distillation import FrozenTeacher
from align_det.modeling.semi_supervised.pseudo_labels import (
    PseudoLabels,
    TeacherDetections,
    get_padded_detections,
    group_by_object,
)
from align_det.structures import Targets
from tests.helpers import assert_close, build_model, make_instances

LEFT, RIGHT = [0.0, 0.0, 16.0, 16.0], [48.0, 0.0, 64.0, 16.0]


def make_detections(boxes, scores, classes):
    scores = torch.tensor(scores)
    return TeacherDetections(torch.tensor(boxes), scores, torch.tensor(classes), scores > 0)


def test_apply_mosaic_uses_every_pixel_once_with_its_label():
    """Image n has the value n, and contains one object of class n. The last image is not mixed."""
    pixels = torch.arange(5, dtype=torch.uint8).view(5, 1, 1, 1).expand(5, 40, 60, 3)
    detections = make_detections([[[0.0, 0.0, 60.0, 40.0]]] * 5, [[0.9]] * 5, [[n] for n in range(5)])
    images, identity = ImageBatch(pixels, torch.tensor([[60, 40]] * 5)), torch.eye(2, 3).expand(5, 2, 3)
    torch.manual_seed(0)
    labels = PseudoLabels.from_detections(detections, torch.zeros(5), images, identity).apply_mosaic(0.8)
    keep = labels.valid_mask & labels.compute_visibility_mask(0)
    batch = labels.to_batch(keep, 1, num_slots=10, ignore_low_confidence=False)
    assert batch.targets.valid_mask.sum(1).tolist() == [4, 4, 4, 4, 1]
    assert batch.images.pixels.flatten().bincount().tolist() == [40 * 60 * 3] * 5
    for image, objects in zip(batch.images.pixels, batch.targets.to_instances(), strict=True):
        assert objects.gt_boxes.area().sum() == 40 * 60
        for (left, top, right, bottom), class_id in zip(objects.gt_boxes.tensor.int(), objects.gt_classes, strict=True):
            assert (image[top:bottom, left:right] == class_id).all()
    assert (labels.valid_mask & labels.compute_visibility_mask(0.5)).sum(1).tolist() == [0, 0, 0, 0, 1]


def test_group_by_object_merges_overlapping_detections_into_class_scores():
    nearly_left, padding = [1.0, 0.0, 17.0, 16.0], [0.0] * 4
    detections = make_detections(
        [[LEFT, RIGHT, nearly_left, LEFT, padding]], [[0.5, 0.4, 0.3, 0.2, 0]], [[1, 1, 0, 0, 0]]
    )
    boxes, scores = group_by_object(detections.boxes, detections.scores, detections.classes, num_classes=2)
    assert boxes[0].tolist() == [LEFT, RIGHT, padding, padding, padding]
    assert torch.equal(scores[0], torch.tensor([[0.3, 0.5], [0, 0.4], [0, 0], [0, 0], [0, 0]]))


def test_label_quality_of_known_matches_equals_expected_metrics():
    elsewhere = [20.0, 20.0, 30.0, 30.0]
    detections = make_detections([[LEFT, RIGHT, elsewhere, RIGHT]], [[0.9, 0.8, 0.7, 0.0]], [[0, 0, 0, 1]])
    targets = Targets.from_instances(
        [make_instances([LEFT, RIGHT, [40, 40, 50, 50], [0, 40, 9, 50]], [0, 1, 0, 0], (64, 64))]
    )
    quality = compute_label_quality(count_matches(detections, detections.is_candidate, targets))
    expected = {"precision": 1 / 3, "recall": 1 / 4, "class_accuracy": 1 / 2, "F1": 2 / 7}
    assert_close({name: value.item() for name, value in quality.items()}, expected, atol=1e-6)


def has_passed(burn_in, iteration):
    burn_in.update_phase(iteration, max_iter=100)
    return burn_in.passed


def test_burn_in_ends_after_fraction_and_teacher_accuracy_also_on_resume():
    burn_in, poor, good = BurnIn(0.2, ready_at=0.6), torch.tensor([10.0, 10, 2, 10, 2]), torch.full((5,), 10.0)
    burn_in.update_teacher_quality(poor)
    assert not has_passed(burn_in, 50)
    for _ in range(2):
        burn_in.update_teacher_quality(good)
    assert not has_passed(burn_in, 19)
    assert has_passed(burn_in, 50)
    resumed = BurnIn(0.2, ready_at=0.6)
    resumed.load_state_dict(burn_in.state_dict())
    assert has_passed(resumed, 51)


def test_burn_in_with_low_recall_continues():
    burn_in = BurnIn(0.2, ready_at=0.6)
    burn_in.update_teacher_quality(torch.tensor([10.0, 1, 1, 10, 1]))
    assert not has_passed(burn_in, 50)


def test_burn_in_without_ready_at_has_empty_state_dict():
    assert not BurnIn(0.2).state_dict()  # as in the checkpoints of the paper's recipes


def test_frozen_teacher_converts_image_size_channel_order_and_class_ids():
    small = "backbone.bottom_up.depth=10", "backbone.out_channels=16", "postprocessor.score_threshold=0"
    model = build_model("finetune/ota_fcos_R18", "model.num_classes=2", *(f"model.{x}" for x in small)).eval()
    color = torch.tensor([250, 100, 0], dtype=torch.uint8)
    teacher_images = ImageBatch(color.expand(1, 64, 128, 3), torch.tensor([[128, 64]]))
    student_images = ImageBatch(color.flip(0).expand(1, 32, 64, 3), torch.tensor([[64, 32]]))
    with torch.no_grad():
        boxes, scores, classes = get_padded_detections(model, model.outputs(teacher_images), teacher_images.sizes)
        detections = FrozenTeacher(model, scale_factor=2, student_classes=[-1, 7])(student_images, "BGR")
    is_mapped, count = classes[0] == 1, int((classes == 1).sum())
    assert 0 < count < classes.numel()
    expected = boxes[0, is_mapped] / 2, scores[0, is_mapped], torch.full((count,), 7)
    assert_close([values[0, :count] for values in detections], expected, atol=1e-4)
    assert not detections[1][0, count:].any()
