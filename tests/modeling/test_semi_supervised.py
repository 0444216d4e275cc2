import pytest
import torch
from detectron2.utils.events import EventStorage

from align_det.config import add_teacher, apply_overrides, build_from_config, check_config, get_config
from align_det.engine.ema import TeacherHook
from align_det.losses import DenseCriterion
from align_det.ops.phases import find_phase_switches
from align_det.utils.events import collect_scalars
from tests.helpers import assert_close, make_pseudo_labeled_batch, make_random_batch

BOX = [10, 12, 50, 44]
NO_FLOOR = "model.pseudo_filter.floor=0"  # an untrained teacher's scores are below the default floor
PAPER_SETTINGS = NO_FLOOR, "model.ready_at=0", "model.soft_labels=False"
DETECTOR_OVERRIDES = {
    "finetune/tood_R18": "postprocessor.score_threshold=0",
    "finetune/ota_fcos_R18": "postprocessor.score_threshold=0",
    "finetune/augfpn_retinanet_R18": "postprocessor.score_threshold=0",
    "finetune/fam3d_R18": "postprocessor.score_threshold=0",
    "augfpn_faster_rcnn_R50_1x": "roi_heads.batch_size_per_image=16",
    "finetune/rank_detr_R18": "backbone.norm_groups=4",
}


def build_teacher_model(config="finetune/fam3d_R18", *overrides, progress=1):
    cfg = get_config(config)
    add_teacher(cfg.model, cfg.dataloader, cfg.train)
    small = [f"backbone.bottom_up.{x}" for x in ("depth=10", "width=8", "norm=BN", "freeze_at=0")]
    small += ["backbone.out_channels=16", DETECTOR_OVERRIDES[config]]
    apply_overrides(cfg, [*(f"model.detector.{x}" for x in small), "model.num_classes=3", *PAPER_SETTINGS, *overrides])
    check_config(cfg)
    torch.manual_seed(0)
    model = build_from_config(cfg.model)
    TeacherHook(model)
    for switch in find_phase_switches(model):
        switch.update_phase(progress * 10, max_iter=10)
    return model


def make_unlabeled_samples(count):
    views = zip(make_random_batch([[]] * count), make_random_batch([[]] * count), strict=True)
    return [{"image": a["image"], "strong_image": b["image"], "weak_to_strong": torch.eye(2, 3)} for a, b in views]


@pytest.mark.parametrize("soft_labels", [False, True])
@pytest.mark.parametrize("config", DETECTOR_OVERRIDES)
def test_consistent_teacher_with_any_detector_trains_only_student(config, soft_labels):
    model = build_teacher_model(config, f"model.soft_labels={soft_labels}")
    with EventStorage(), collect_scalars() as scalars:
        losses = model(make_random_batch([[BOX]]) + make_unlabeled_samples(2))
    assert scalars["pseudo/boxes_per_image"] > 0
    assert {name.partition("_")[0] for name in losses} == {"sup", "unsup"}
    sum(loss for name, loss in losses.items() if name.startswith("unsup")).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.student.parameters())
    assert all(parameter.grad is None for parameter in model.teacher.parameters())
    assert not any(module.training for module in model.teacher.modules())


def test_burn_in_fills_queues_and_trains_on_labeled_images_only():
    model, batch_sizes = build_teacher_model(progress=0), []
    model.student.backbone.register_forward_pre_hook(lambda module, inputs: batch_sizes.append(len(inputs[0])))
    losses = model(make_random_batch([[BOX]]) + [{"image": sample["image"]} for sample in make_unlabeled_samples(3)])
    assert list(losses) == ["sup_loss_cls", "sup_loss_box_reg"]
    assert batch_sizes == [1]
    assert model.pseudo_filter.queues.any()


def test_unsupervised_loss_of_sparse_batch_is_scaled_by_one_hundredth():
    model = build_teacher_model("finetune/fam3d_R18", "model.pseudo_filter.fallback=0.99", "model.unlabeled_weight=2")
    batch = make_unlabeled_samples(1)
    loss = model(make_random_batch([[BOX]]) + batch)["unsup_loss_cls"]
    pseudo_batch = make_pseudo_labeled_batch(model, batch)
    assert not pseudo_batch.targets.valid_mask.any()
    assert_close(loss, 2 * 0.01 * model.student.losses(pseudo_batch)["loss_cls"], rtol=1e-5)


@pytest.mark.parametrize("absent", ["sup", "unsup"])
def test_loss_term_without_images_is_zero(absent):
    losses = build_teacher_model()(make_unlabeled_samples(2) if absent == "sup" else make_random_batch([[BOX]]))
    assert {name: bool(loss > 0) for name, loss in losses.items()} == {
        f"{kind}_loss_{name}": kind != absent for kind in ("sup", "unsup") for name in ("cls", "box_reg")
    }


def test_training_without_teacher_hook_warns():
    model = build_teacher_model()
    model.needs_teacher_hook = True
    with pytest.warns(UserWarning, match="without a TeacherHook"):
        model(make_random_batch([[BOX]]))


def test_candidates_below_threshold_become_ignore_regions():
    batch, counts = make_unlabeled_samples(1), []
    for fallback in (0.0, 0.99):
        model = build_teacher_model("finetune/fam3d_R18", f"model.pseudo_filter.fallback={fallback}")
        pseudo_batch = make_pseudo_labeled_batch(model, batch)
        counts.append((int(pseudo_batch.targets.valid_mask.sum()), int(pseudo_batch.ignored.valid_mask.sum())))
    assert counts[0] == counts[1][::-1] != (0, 0)


def test_pseudo_batch_without_ignore_doubtful_has_no_ignore_regions():
    model = build_teacher_model("finetune/fam3d_R18", "model.ignore_doubtful=False")
    assert make_pseudo_labeled_batch(model, make_unlabeled_samples(1)).ignored is None


def test_untrained_teacher_with_default_floor_yields_no_pseudo_labels():
    floor = get_config("finetune/consistent_teacher_R18").model.pseudo_filter.floor
    model = build_teacher_model("finetune/fam3d_R18", f"model.pseudo_filter.floor={floor}")
    assert not make_pseudo_labeled_batch(model, make_unlabeled_samples(4)).targets.valid_mask.any()


def test_untrained_teacher_is_evaluated_late_in_burn_in_and_stays_unready():
    model, batch_sizes = build_teacher_model("finetune/fam3d_R18", "model.ready_at=0.9", "model.burn_in=0.5"), []
    model.teacher.backbone.register_forward_pre_hook(lambda module, inputs: batch_sizes.append(len(inputs[0])))
    for iteration, expected in [(44, []), (45, [3]), (99, [3, 3])]:
        for switch in find_phase_switches(model):
            switch.update_phase(iteration, max_iter=100)
        losses = model(make_random_batch([[[30, 30, 33, 33]]] * 3) + make_unlabeled_samples(2))
        assert list(losses) == ["sup_loss_cls", "sup_loss_box_reg"]
        assert batch_sizes == expected


def test_soft_labels_with_custom_criterion_are_disabled():
    class CustomCriterion(DenseCriterion):
        def forward(self, predictions, targets, assignment):
            return {}

    cfg = get_config("finetune/fam3d_R18")
    add_teacher(cfg.model, cfg.dataloader, cfg.train)
    assert build_from_config(cfg.model).soft_labels
    cfg.model.detector.criterion._target_ = CustomCriterion
    assert not build_from_config(cfg.model).soft_labels
