"""Soft labels: the student learns a low-confidence object's box and the teacher's per-class scores."""

from dataclasses import replace

import pytest
import torch

from align_det.batch import ImageBatch
from align_det.modeling.semi_supervised.pseudo_labels import PseudoLabels, TeacherDetections
from align_det.ops.focal import quality_focal_loss
from align_det.ops.phases import find_phase_switches
from align_det.structures import BACKGROUND, IGNORED, Assignment
from tests.helpers import assert_close, build_model, make_random_batch

BOXES = [[10.0, 12, 50, 44], [4.0, 4, 24, 30]]
SMALL = [f"model.backbone.{x}" for x in ("bottom_up.depth=10", "bottom_up.width=8", "out_channels=16")]


def build_detector_and_batch(config, *overrides):
    torch.manual_seed(0)
    model = build_model(config, "model.num_classes=3", *SMALL, *overrides)
    for switch in find_phase_switches(model):
        switch.set_phase(passed=True)
    return model, model.collate(make_random_batch([BOXES, BOXES[:1]]))


def test_soft_labels_are_one_if_confident_and_teacher_scores_otherwise():
    class_scores = torch.tensor([[[0.2, 0.7], [0.3, 0.25], [0.08, 0]]])
    scores, classes = class_scores.max(-1)
    detections = TeacherDetections(torch.tensor([[*BOXES, BOXES[0]]]), scores, classes, scores > 0.5, class_scores)
    images = ImageBatch(torch.zeros(1, 64, 64, 3), torch.tensor([[64, 64]]))
    labels = PseudoLabels.from_detections(detections, torch.full((2,), 0.4), images, torch.eye(2, 3)[None])
    batch = labels.to_batch(labels.valid_mask, 1, num_slots=10, ignore_low_confidence=True)
    assert batch.targets.boxes.tolist() == [BOXES[:1]]
    assert batch.ignored.boxes.tolist() == [BOXES[1:]]
    assert torch.equal(batch.class_scores, torch.tensor([[[0.2, 1], [0.3, 0.25]]]))


def test_apply_soft_labels_scales_targets_relative_to_best_location():
    targets = torch.tensor([[0.8, 0.4, 0.0, 0.0, 0.3]])
    matched = torch.tensor([[0, 0, BACKGROUND, IGNORED, 1]])
    assignment = Assignment(matched, matched > 9, targets, "iou", box_weights=targets, soft_targets=targets)
    softened = assignment.apply_soft_labels(torch.tensor([[[0.5, 0.2], [0.1, 0.6]]]), unfused=lambda scores: scores)
    expected = [[0.5, 0.2], [0.25, 0.1], [0, 0], [0, 0], [0.1, 0.3]]  # the last box's IoU caps its score below 0.6
    assert_close(softened.class_targets, torch.tensor([expected]), atol=1e-6)
    assert_close(softened.box_weights, targets * torch.tensor([0.25, 0.25, 0, 0, 0.36]), atol=1e-6)


@pytest.mark.parametrize("config", ["finetune/fam3d_R18", "finetune/ota_fcos_R18", "finetune/tood_R18"])
def test_one_hot_soft_labels_match_hard_label_losses(config):
    model, batch = build_detector_and_batch(config)
    ones = torch.nn.functional.one_hot(batch.targets.classes, 3).float()
    assert_close(model.losses(replace(batch, class_scores=ones)), model.losses(batch), rtol=1e-5)


def test_soft_label_loss_equals_quality_focal_loss():
    model, batch = build_detector_and_batch("finetune/tood_R18", "model.criterion.balance_objects=False")
    batch = replace(batch, class_scores=torch.rand(2, 2, 3))
    predictions = model.outputs(batch.images)
    assignment = model.assign(predictions, batch)
    reference = quality_focal_loss(predictions.logits, assignment.class_targets, 2.0)[
        assignment.matched != IGNORED
    ].sum()
    total = model.criterion.normalizer(assignment)[0]
    assert_close(model.losses(batch)["loss_cls"], reference / total, rtol=1e-5)


@pytest.mark.parametrize("config", ["finetune/ota_fcos_R18", "finetune/atss_R18", "finetune/fam3d_R18"])
def test_soft_targets_with_quality_branch_reproduce_teacher_scores(config):
    model, batch = build_detector_and_batch(config)
    batch = replace(batch, class_scores=torch.tensor([0.002, 0.004, 0.0]).expand(2, 2, 3))
    predictions = model.outputs(batch.images)
    learned = replace(predictions, logits=model.assign(predictions, batch).class_targets.logit())
    candidates = model.get_candidates(learned, batch.images.sizes)[0]
    best = [candidates.get_class_scores(torch.full((len(predictions.grid),), class_id)).max() for class_id in range(3)]
    assert_close(torch.stack(best), batch.class_scores[0, 0], rtol=1e-3)
