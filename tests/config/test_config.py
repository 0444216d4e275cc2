import pytest
import torch
from omegaconf import OmegaConf

from align_det import get_config
from align_det.assignment import OTAAssigner
from align_det.cli import main
from align_det.config import (
    Settings,
    apply_overrides,
    build_from_config,
    check_config,
    load_config,
    to_primitive_config,
)
from align_det.config.loading import list_shipped_configs
from align_det.config.resolve import derive_image_size
from align_det.data.datasets.split import Split, make_annotation, make_record
from align_det.training.job import Job
from tests.config.rules import apply_rules, resolve_schedule
from tests.helpers import ROOT, get_error_message
from tests.training.runs import parse_job

PROJECT_CONFIGS = sorted(str(file.relative_to(ROOT)) for file in ROOT.glob("projects/*/configs/*.py"))
BATCH = "dataloader.train.total_batch_size"


def resolve_overrides(*overrides, cfg=None):
    cfg = cfg or get_config("ota_fcos_R50_1x")
    resolve_schedule(Settings(cfg, apply_overrides(cfg, overrides)), steps_per_epoch=100)
    return cfg


def compute_learning_rates(cfg, iterations):
    multiplier = build_from_config(cfg.lr_multiplier)
    return [cfg.optimizer.lr * multiplier(iteration / cfg.train.max_iter) for iteration in iterations]


@pytest.mark.parametrize("name", list_shipped_configs() + PROJECT_CONFIGS)
def test_shipped_config_builds_and_round_trips_with_nothing_derived(name, tmp_path):
    cfg = load_config(str(ROOT / name) if name in PROJECT_CONFIGS else name)
    check_config(cfg)
    expected = to_primitive_config(cfg, resolve=True)
    settings = Settings(cfg, set())
    assert not any(map(settings.is_explicit, ["optimizer.lr", "train.max_iter", "model.num_classes"]))
    resolve_schedule(settings, steps_per_epoch=7330)

    OmegaConf.save(to_primitive_config(cfg), tmp_path / "config.yaml")
    loaded = load_config(str(tmp_path / "config.yaml"))
    assert to_primitive_config(loaded, resolve=True) == expected
    with torch.device("meta"):
        assert build_from_config(loaded.model).num_classes == {"voc": 20, "crowdhuman": 1}.get(
            name.rpartition("_")[2], 80
        )


def test_schedule_ota_matches_published():
    cfg = resolve_overrides()
    assert cfg.train.max_iter == 90_000
    assert cfg.dataloader.train.total_batch_size == 16
    rates = compute_learning_rates(cfg, [0, 500, 1000, 59_999, 60_000, 79_999, 80_000, 89_999])
    assert rates == pytest.approx([1e-5, 0.005005, 0.01, 0.01, 1e-3, 1e-3, 1e-4, 1e-4])


@pytest.mark.parametrize("override", ["train.max_iter=900", "train.epochs=9"])
def test_schedule_new_duration_scales_warmup_and_milestones(override):
    cfg = resolve_overrides(override)
    assert cfg.train.max_iter == 900
    assert compute_learning_rates(cfg, [5, 10, 599, 600, 800]) == pytest.approx([0.005005, 0.01, 0.01, 1e-3, 1e-4])


@pytest.mark.parametrize(
    ("overrides", "lr", "max_iter"),
    [([], 0.0025, 360_000), (["optimizer.lr=0.01"], 0.01, 360_000), (["train.max_iter=90000"], 0.0025, 90_000)],
)
def test_scale_to_batch_size_changes_only_derivable_values(overrides, lr, max_iter):
    cfg = resolve_overrides(f"{BATCH}=4", *overrides)
    assert cfg.optimizer.lr == lr
    assert cfg.train.max_iter == max_iter
    assert to_primitive_config(cfg) == to_primitive_config(resolve_overrides(cfg=cfg.copy()))  # idempotent


def test_scale_to_batch_size_assigned_lr_is_kept():
    cfg = get_config("ota_fcos_R50_1x")
    cfg.dataloader.train.total_batch_size, cfg.optimizer.lr = 8, 0.02
    assert resolve_overrides(cfg=cfg).optimizer.lr == 0.02
    assert cfg.train.max_iter == 180_000
    assert get_config("ota_fcos_R50_1x").optimizer.lr == 0.01


@pytest.mark.parametrize(
    ("config", "overrides", "max_iter", "switch"),
    [
        ("tood_R50_1x", [], 87_960, 29_320),
        ("tood_R50_2x", [], 175_920, 29_320),
        ("tood_R50_1x", ["dataloader.source=mine"], 1200, 400),
        ("tood_R50_2x", ["dataloader.source=mine"], 2400, 400),
        ("tood_R50_1x", ["dataloader.source=mine", "train.max_iter=90"], 90, 30),
        ("tood_R50_1x", ["train.epochs=6"], 600, 200),
    ],
)
def test_schedule_tood_scales_max_iter_and_assigner_switch(config, overrides, max_iter, switch):
    cfg = resolve_overrides(*overrides, cfg=get_config(config))
    assert cfg.train.max_iter == max_iter
    assert build_from_config(cfg.model.assigner).switch.get_switch_iter(max_iter) == switch
    assert to_primitive_config(cfg) == to_primitive_config(resolve_overrides(cfg=cfg.copy()))


def test_schedule_tood_matches_published():
    rates = compute_learning_rates(
        resolve_overrides(cfg=get_config("tood_R50_1x")), [0, 500, 58_639, 58_640, 80_629, 80_630]
    )
    assert rates == pytest.approx([1e-5, 0.01, 0.01, 1e-3, 1e-3, 1e-4])


def test_apply_overrides_new_target_replaces_module():
    cfg = resolve_overrides("model.assigner._target_=align_det.assignment.OTAAssigner", cfg=get_config("tood_R50_1x"))
    assert build_from_config(cfg.model.assigner) == OTAAssigner()


def test_scale_to_batch_size_adam_uses_square_root():
    base = get_config("finetune/ota_fcos_R18")
    larger = resolve_overrides(f"{BATCH}={4 * base.dataloader.train.total_batch_size}", cfg=base.copy())
    assert larger.optimizer.lr == pytest.approx(2 * base.optimizer.lr)


def test_apply_overrides_values_parse_by_current_type():
    cfg = get_config("ota_fcos_R50_1x")
    overrides = ["optimizer.lr=1e-3", "train.output_dir=2024", "train.init_checkpoint=my runs/é=1.pth"]
    apply_overrides(cfg, [*overrides, "dataloader.train.augmentations.0.min_scale=0.5", "dataloader.image_size=320"])
    assert cfg.optimizer.lr == 1e-3
    assert cfg.train.output_dir == "2024"
    assert cfg.train.init_checkpoint == "my runs/é=1.pth"
    assert (
        vars(build_from_config(cfg.dataloader.train.augmentations[0])).items()
        >= {"short_side": 320, "min_scale": 0.5}.items()
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.max_itr=5"], "Did you mean train.max_iter?"),
        (["modle.num_classes=5"], "Did you mean model.num_classes?"),
        (["train.lr=0.1"], "Did you mean optimizer.lr?"),
        (["model.assigner.fixedk=5"], "Did you mean model.assigner.fixed_k?"),
        (["model.clases=5"], "Did you mean model.num_classes?"),
        (["train.max_iter.x=5"], "has no nested keys"),
        (["SOLVER.BASE_LR"], "KEY=VALUE"),
        (["optimizer.lr=0,01"], "expected a number"),
        (["train.ema.enabled=maybe"], "expected True or False"),
        (["train.max_iter=0"], "at least 1"),
        (["train.max_iter=5", "train.epochs=2"], "Set only one of them"),
    ],
)
def test_apply_overrides_invalid_override_raises_user_error(overrides, message):
    assert message in get_error_message(resolve_overrides, *overrides)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train.amp.enable = False", "Did you mean train.amp.enabled?"),
        ("model.head.num_conv = 2", "Did you mean model.head.num_convs?"),
        ("model.clases = 2", "Did you mean model.num_classes?"),
        ("dataloader.imagesize = 2", "Did you mean dataloader.image_size?"),
        ("modle.head = 1", "mine.py, line 3: NameError"),
        ("model = (", "SyntaxError"),
        ("del optimizer", "defines no optimizer"),
    ],
)
def test_check_config_invalid_file_raises_user_error(tmp_path, line, message):
    (tmp_path / "mine.py").write_text(f"import align_det\nglobals().update(align_det.get_config('demo'))\n{line}\n")
    assert message in get_error_message(lambda: check_config(load_config(str(tmp_path / "mine.py"))))


def test_load_config_unknown_name_suggests_nearest():
    assert "Did you mean ota_fcos_R50_1x?" in get_error_message(load_config, "configs/ota_fcos_r50_1x.py")


@pytest.mark.parametrize(
    ("config", "overrides", "image_side", "object_side", "expected"),
    [
        ("finetune/best", [], 1000, 100, 288),
        ("finetune/best", [], 1000, 52, 384),
        ("finetune/best", [], 1000, 5, 512),
        ("finetune/best", [], 352, 5, 352),
        ("finetune/best", [], 64, 2, 288),
        ("finetune/best", ["dataloader.image_size=288"], 1000, 5, 288),
        ("finetune/tood_R18", [], 1000, 5, 288),
    ],
)
def test_derive_image_size_small_objects_increase_size(config, overrides, image_side, object_side, expected):
    record = make_record("a.jpg", 0, 2 * image_side, image_side)
    record["annotations"] = [make_annotation([0, 0, object_side, object_side], 0)]
    settings = Job(config, overrides).load_settings()
    apply_rules(settings, derive_image_size, train_split=Split("set", ("thing",), [record]))
    assert settings["dataloader.image_size"] == expected


def test_job_dataset_without_config_uses_default_recipe():
    assert parse_job("--data", "my_set").load_settings().cfg.train.output_dir == "output/best"


def test_train_without_dataset_or_config_exits_with_hint(capsys):
    with pytest.raises(SystemExit):
        main(["train"])
    assert "give your dataset as --data PATH" in capsys.readouterr().err
