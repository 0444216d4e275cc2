"""Explicit config values are never derived, and have the same meaning with a teacher."""

import pytest
from omegaconf import OmegaConf

from align_det.config import build_from_config, load_config, to_primitive_config
from align_det.config.auto_values import set_derived_value
from align_det.config.loading import SHIPPED_CONFIGS
from align_det.config.resolve import derive_num_classes
from align_det.data import RandomErase, RandomFlip, Split
from tests.config.rules import apply_rules, resolve_schedule
from tests.helpers import get_error_message
from tests.training.runs import parse_job

BATCH = "dataloader.train.total_batch_size"
FLIP = "dataloader.train.augmentations.1.prob"


def resolve_settings(config, *arguments):
    settings = parse_job("--config-file", str(config), *arguments).load_settings()
    resolve_schedule(settings, steps_per_epoch=100)
    return settings


@pytest.fixture(params=["get_config", "import"])
def config_file(request, tmp_path):
    """Return a function that writes a config that extends a shipped one, in each of the two ways."""
    (tmp_path / "shipped").symlink_to(SHIPPED_CONFIGS)

    def write_config(base, *lines):
        import_line = (
            f"from .shipped.{base.replace('/', '.')} import dataloader, lr_multiplier, model, optimizer, train"
        )
        if request.param == "get_config":
            import_line = f"import align_det\nglobals().update(align_det.get_config({base!r}))"
        (tmp_path / "mine.py").write_text("\n".join([import_line, *lines]))
        return tmp_path / "mine.py"

    return write_config


@pytest.mark.parametrize(
    ("line", "lr", "max_iter"),
    [
        ("", 0.005, 180_000),
        ("optimizer.lr = 0.01", 0.01, 180_000),
        ("optimizer.lr *= 2", 0.02, 180_000),
        ("train.update(max_iter=90_000)", 0.005, 90_000),
        ("from align_det.config import derivable\noptimizer.lr = derivable(1e-5)", 5e-6, 180_000),
        ("optimizer.lr = train.recipe.lr = 0.04", 0.02, 180_000),
    ],
)
def test_scale_to_batch_size_explicit_value_is_kept(config_file, line, lr, max_iter):
    settings = resolve_settings(config_file("ota_fcos_R50_1x", line), "--batch-size", "8")
    assert settings["optimizer.lr"] == lr
    assert settings["train.max_iter"] == max_iter


def test_shorthands_explicit_values_are_kept(config_file):
    explicit_values = {
        "dataloader.train.keep_background": False,
        "dataloader.labeled_percent": 10,
        "train.ema.enabled": True,
    }
    file = config_file("finetune/tood_R18", *(f"{key} = {value}" for key, value in explicit_values.items()))
    settings = resolve_settings(file, "--data", "a", "--unlabeled", "b")
    assert {key: settings[key] for key in explicit_values} == explicit_values


def test_shorthands_derivable_values_are_changed():
    settings = resolve_settings("consistent_teacher_R50_10pct", "--data", "a", "--unlabeled", "b")
    assert settings["dataloader.train.keep_background"] is True
    assert settings["dataloader.labeled_percent"] == 100
    assert settings["train.ema.enabled"] is False


def test_is_explicit_default_argument_is_explicit_only_when_set(config_file):
    assert not resolve_settings(config_file("finetune/tood_R18")).is_explicit(FLIP)
    assert resolve_settings(config_file("finetune/tood_R18"), f"{FLIP}=0.5").is_explicit(FLIP)


def test_set_derived_value_explicit_key_is_unchanged(config_file):
    settings = resolve_settings(config_file("finetune/tood_R18", "dataloader.train.augmentations[1].prob = 0.5"))
    set_derived_value(settings.cfg, FLIP, 0.0, "a reason")
    assert settings[FLIP] == 0.5


def test_derive_num_classes_explicit_mismatch_raises_user_error(config_file):
    settings = resolve_settings(config_file("finetune/best", "dataloader.image_size = 288", "model.num_classes = 80"))
    assert settings.is_explicit("dataloader.image_size")
    message = get_error_message(
        lambda: apply_rules(settings, derive_num_classes, train_split=Split("set", tuple("abc"), []))
    )
    assert "model.num_classes is 80, but set has 3 classes" in message


def test_settings_command_line_duration_overrides_config(config_file):
    file = config_file("finetune/tood_R18", "train.max_iter = 50")
    assert resolve_settings(file, "--epochs", "2")["train.max_iter"] == 200


def test_settings_two_durations_in_config_raises_user_error(config_file):
    file = config_file("finetune/tood_R18", "train.max_iter = 50", "train.epochs = 2")
    assert "Set only one of them" in get_error_message(resolve_settings, file)


@pytest.mark.parametrize(
    ("overrides", "edited", "lr"), [([], None, 0.0025), (["optimizer.lr=0.005"], None, 0.005), ([], 0.03, 0.03)]
)
def test_load_config_stored_run_keeps_explicit_values(tmp_path, overrides, edited, lr):
    stored = to_primitive_config(resolve_settings("ota_fcos_R50_1x", "--batch-size", "8", *overrides).cfg)
    assert stored["optimizer"]["lr"] == 0.005
    stored["optimizer"]["lr"] = edited or 0.005
    OmegaConf.save(stored, tmp_path / "config.yaml")
    assert resolve_settings(tmp_path / "config.yaml", "--batch-size", "4")["optimizer.lr"] == lr


@pytest.mark.parametrize("config", ["finetune/tood_R18", "finetune/consistent_teacher_R18"])
def test_overrides_with_teacher_apply_to_detector_and_views(config):
    overrides = "model.burn_in=0.5", f"{FLIP}=0", "model.head.num_convs=1", "model.input_format=BGR"
    cfg = resolve_settings(config, "--unlabeled", "b", *overrides, "dataloader.test.augmentations.0.max_aspect=3").cfg
    assert cfg.model.burn_in == 0.5
    assert cfg.model.detector.head.num_convs == 1
    assert cfg.model.detector.input_format == cfg.dataloader.train.image_format == "BGR"
    labeled_view, erasing = map(build_from_config, cfg.dataloader.train.strong_augmentations)
    assert [x.prob for x in labeled_view.augs if isinstance(x, RandomFlip)] == [0]
    assert isinstance(erasing, RandomErase)
    assert build_from_config(cfg.dataloader.train.weak_augmentations[0]).max_aspect == 3


def test_overrides_published_recipe_apply_to_all_views():
    loader = resolve_settings("consistent_teacher_R50_10pct", f"{FLIP}=0").cfg.dataloader.train
    assert loader.weak_augmentations[1].prob == 0
    assert loader.strong_augmentations[1].prob == 0


def test_overrides_removed_interpolation_target_raises_user_error():
    message = get_error_message(resolve_settings, "consistent_teacher_R50_10pct", "dataloader.train.augmentations=[]")
    assert "weak_augmentations[0]: invalid interpolation" in message


def test_load_config_format_1_strong_view_becomes_interpolation(tmp_path):
    stored = to_primitive_config(current := resolve_settings("finetune/consistent_teacher_R18").cfg)
    loader = stored["dataloader"]["train"]
    loader["strong_augmentations"][:1] = loader["augmentations"]
    OmegaConf.save(stored | {"format_version": 1}, tmp_path / "config.yaml")
    assert to_primitive_config(load_config(str(tmp_path / "config.yaml"))) == to_primitive_config(current)


def test_overrides_target_with_teacher_replaces_detector_and_keeps_batch_ratio(config_file):
    target = "align_det.modeling.DenseDetector"
    file = config_file("finetune/ota_fcos_R18", f"{BATCH} = 8")
    settings = resolve_settings(file, "--unlabeled", "b", f"model._target_={target}")
    assert settings["model.detector._target_"] == target
    assert settings["dataloader.train.unlabeled_batch_size"] == 8


@pytest.mark.parametrize("empty_value", ["null", "None", ""])
def test_overrides_empty_unlabeled_adds_no_teacher(config_file, empty_value):
    file = config_file("finetune/tood_R18", "dataloader.unlabeled = 'b'")
    assert "detector" in resolve_settings(file).cfg.model
    assert "detector" not in resolve_settings(file, f"dataloader.unlabeled={empty_value}").cfg.model
