import json
from types import SimpleNamespace

import pytest
import torch
from detectron2.structures import Boxes, Instances
from torch import nn

from align_det.batch import ImageBatch, UnlabeledViews
from align_det.checkpoint.key_mapping import find_key_mapping
from align_det.engine.ema import TeacherHook
from align_det.modeling import ConsistentTeacher, FAM3DHead, MixtureThresholds
from align_det.modeling.heads import fam3d
from align_det.modeling.layers import flatten_levels
from align_det.utils.events import collect_scalars
from tests.golden.synthetic_checkpoint import build_synthetic_state
from tests.helpers import (
    GOLDEN,
    assert_close,
    assert_same_detections,
    build_loaded_model,
    build_official_checkpoint,
    load_golden,
    make_instances,
    make_pseudo_labeled_batch,
)

KEY_MAPPING = find_key_mapping(["bbox_head.pyramid_offset.weight"])
LEVELS = ["p3", "p4", "p5", "p6", "p7"]


def load_values(prefix=""):
    return load_golden("consistent_teacher/model", prefix, separator=".")


@pytest.fixture(scope="module")
def official():
    return build_official_checkpoint("consistent_teacher")


@pytest.fixture(scope="module")
def model(official, tmp_path_factory):
    return build_loaded_model("consistent_teacher_R50_10pct", official, tmp_path_factory.mktemp("weights"))


def make_labeled_batch():
    images, labels = load_values()["images"].permute(0, 3, 1, 2), [load_values(f"gt.{i}") for i in range(2)]
    return [
        {"image": image, "instances": make_instances(label["boxes"], label["classes"], image.shape[1:])}
        for image, label in zip(images, labels, strict=True)
    ]


def compute_gradient_norms(student, loss):
    parameters = dict(student.named_parameters())
    chosen = [parameters[name] for name in KEY_MAPPING.convert_weights(dict.fromkeys(load_values()["grad_names"]))]
    return torch.stack([gradient.norm() for gradient in torch.autograd.grad(loss, chosen)])


def build_teacher_model(detector, pseudo_filter, **options):
    model = ConsistentTeacher(
        detector=detector, pseudo_filter=pseudo_filter, num_classes=5, input_format="RGB", **options
    )
    model.burn_in.update_phase(1, max_iter=1)
    return model


def test_fam3d_head_outputs_and_gradients_match_official(monkeypatch):
    state = build_synthetic_state(json.loads((GOLDEN / "consistent_teacher/fam3d.json").read_text()))
    expected, head = load_golden("consistent_teacher/fam3d"), FAM3DHead(num_classes=5, channels=64)
    holder = nn.ModuleDict({"head": head})
    holder.load_state_dict({key: x for key, x in KEY_MAPPING.convert_weights(state).items() if key.startswith("head.")})
    heights, sampled, sample_channels = [], [], fam3d.sample_channels
    head.level_offset.register_forward_hook(lambda layer, inputs, output: heights.append(output))
    monkeypatch.setattr(fam3d, "sample_channels", lambda *inputs: sampled.append(inputs) or sample_channels(*inputs))

    levels = [state[f"input.{level}"] for level in LEVELS]
    predictions = head(levels, head.anchors.get_grid(levels))
    for level, height, (blended, offsets) in zip(LEVELS, heights, sampled, strict=True):
        assert_close([height, offsets], [expected[f"{level}.{x}_offset"] for x in ("level", "spatial")], atol=1e-4)
        assert_close(blended, expected[f"{level}.blended"], atol=2e-3)
    assert_close(predictions.logits.sigmoid(), flatten_levels([expected[f"{x}.scores"] for x in LEVELS], 5), atol=1e-4)
    assert_close(predictions.boxes, flatten_levels([expected[f"{x}.boxes"] for x in LEVELS], 4), atol=2e-3)

    (predictions.boxes * flatten_levels([state[f"probe.{level}"] for level in LEVELS], 4)).sum().backward()
    gradients = {key.replace("grad.", "bbox_head."): x for key, x in expected.items() if key.startswith("grad.")}
    for name, gradient in KEY_MAPPING.convert_weights(gradients).items():
        assert_close(holder.get_parameter(name).grad, gradient, atol=1e-3 * gradient.abs().max().item())


def test_student_parameter_count_matches_official(model):
    assert sum(parameter.numel() for parameter in model.student.parameters()) == 32_444_901


@pytest.mark.parametrize("copy", ["teacher", "student"])
def test_detections_of_each_copy_match_official(model, copy, monkeypatch):
    monkeypatch.setattr(model, "predict_with", copy)
    for i, detections in enumerate(model.eval().predict(make_labeled_batch())):
        assert_same_detections(
            detections, *(load_values(f"{copy}.{i}")[name] for name in ("boxes", "scores", "classes"))
        )


def test_single_detector_from_official_checkpoint_loads_teacher_weights(model, official, tmp_path):
    detector = build_loaded_model("fam3d_R50_1x", official, tmp_path)
    assert_close(detector.state_dict(), model.teacher.state_dict())


def test_supervised_losses_and_gradients_match_official(model):
    losses = model.student.train().loss(make_labeled_batch())
    assert_close(list(losses.values()), [load_values("sup")["loss_cls"], load_values("sup")["loss_bbox"]], rtol=1e-4)
    assert_close(
        compute_gradient_norms(model.student, sum(losses.values())), load_values("sup")["grad_norms"], rtol=2e-3
    )


def test_semi_supervised_iteration_matches_official(model, official, cpu_and_accelerator):
    expected, batch = load_values("semi"), make_labeled_batch()
    flip = torch.tensor([[-1.0, 0, 224], [0, 1, 0]])
    views = [{"image": x["image"], "strong_image": x["image"].flip(-1), "weak_to_strong": flip} for x in batch]
    model.pseudo_filter.queues.copy_(official["state_dict"]["scores"])  # loading for evaluation skips them
    TeacherHook(model)
    model.burn_in.update_phase(10_000, 180_000)
    with collect_scalars() as scalars:
        losses = model.train()([batch[0], *views])

    for i, sample in enumerate(make_pseudo_labeled_batch(model, views).to_labeled_samples()):
        left, top, right, bottom = expected[f"{i}.pseudo_boxes"].T
        boxes = Boxes(torch.stack([224 - right, top, 224 - left, bottom], dim=1))
        boxes.clip((160, 224))
        assert_close(sample["instances"].gt_boxes.tensor, boxes.tensor, atol=2e-2)
        assert torch.equal(sample["instances"].gt_classes, expected[f"{i}.pseudo_classes"])
    assert scalars["pseudo/boxes_per_image"] == expected["unsup_num_gts"]
    assert_close(losses, {name: expected[name.replace("box_reg", "bbox")] for name in losses}, rtol=1e-4)
    assert_close(sum(losses.values()), expected["loss"], rtol=1e-4)
    assert_close(compute_gradient_norms(model.student, sum(losses.values())), expected["grad_norms"], rtol=2e-3)


class StubDetector(nn.Module):
    """A detector that returns preset detections."""

    num_classes, input_format = 5, "RGB"

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 1, bias=False)

    def predict(self, samples):
        return self.preset_detections


def compute_pseudo_labels(model, images, matrix, size=(10_000, 10_000)):
    """Return one iteration's pseudo-labels, given each image's boxes, scores and classes."""
    model.teacher.model.preset_detections = [
        Instances(size, pred_boxes=Boxes(boxes), scores=scores, pred_classes=classes.long())
        for boxes, scores, classes in images
    ]
    blank = ImageBatch(torch.empty(len(images), 0, 0, 3), torch.tensor([size[::-1]] * len(images)))
    detections = model.run_teacher(blank)
    model.pseudo_filter.update_score_queue(detections.scores, detections.classes, detections.is_candidate)
    views = UnlabeledViews(blank, blank, matrix.expand(len(images), 2, 3))
    return model.build_pseudo_batch(views, detections).targets.to_instances()


@pytest.mark.parametrize("policy", ["high", "middle"])
def test_pseudo_labels_over_ten_iterations_match_official(policy):
    rows = load_golden("consistent_teacher/pseudo_labels")
    model = build_teacher_model(
        StubDetector(), MixtureThresholds(num_classes=5, policy=policy), keep_collapsed_boxes=True
    )
    shift = torch.tensor([[1.0, 0, 1000], [0, 1, 1000]])  # clear of the border, so that nothing is clipped
    for iteration in range(10):
        images = [(rows["step"] == iteration) & (rows["image"] == image) for image in range(4)]
        detections = [[rows[key][x] for key in ("boxes", "scores", "classes")] for x in images]
        for image, labels in zip(images, compute_pseudo_labels(model, detections, shift), strict=True):
            keep = image & rows[f"{policy}.keep"]
            assert_close(labels.gt_boxes.tensor - 1000, rows["boxes"][keep], atol=1e-3)
            assert torch.equal(labels.gt_classes, rows["classes"][keep].long())
        assert torch.equal(model.pseudo_filter.queues, rows["queue"][iteration])
        expected = rows[f"{policy}.threshold"][iteration]
        assert torch.equal(model.pseudo_filter.compute_thresholds()[~expected.isnan()], expected[~expected.isnan()])


@pytest.mark.parametrize("keep_collapsed", [True, False])
def test_weak_to_strong_box_transform_matches_official(keep_collapsed):
    draws, collapsed = load_golden("consistent_teacher/views", "transfer", separator="."), 0
    for teacher, student, size, boxes, expected in zip(
        *(draws[key] for key in ("teacher_matrix", "student_matrix", "student_size", "boxes", "result")), strict=True
    ):
        model = build_teacher_model(
            StubDetector(), MixtureThresholds(num_classes=6), keep_collapsed_boxes=keep_collapsed
        )
        matrix = (student @ teacher.inverse())[:2]
        (labels,) = compute_pseudo_labels(model, [(boxes, torch.ones(6), torch.arange(6))], matrix, size.tolist())
        is_nonempty = Boxes(expected).nonempty()
        collapsed += (~is_nonempty).sum()
        assert_close(labels.gt_boxes.tensor, expected[is_nonempty | keep_collapsed], atol=1e-2)
    assert collapsed == 12


def test_teacher_ema_matches_official():
    expected = load_golden("consistent_teacher/ema")
    model = build_teacher_model(StubDetector(), MixtureThresholds(num_classes=5))
    hook, history = TeacherHook(model), []
    for iteration, weights in enumerate(expected["student"]):
        model.student.layer.weight.data.copy_(weights)
        hook.trainer = SimpleNamespace(iter=iteration, max_iter=180_000)
        hook.before_step()
        history.append(model.teacher.layer.weight[0].clone())
    assert_close(torch.stack(history)[expected["steps"]], expected["teacher"], atol=2e-4)
    assert [hook.get_momentum(iteration) for iteration in expected["steps"].tolist()] == pytest.approx(
        expected["momentum"].tolist(), abs=1e-12
    )
