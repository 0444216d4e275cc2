import json

import pytest
from omegaconf import OmegaConf

from align_det.config import get_config, load_config, migration, to_primitive_config
from align_det.config.loading import serialize_config
from align_det.config.migration import migrate_config
from align_det.config.overrides import check_config
from tests.helpers import ROOT, get_error_message

# Each `_target_` in the shipped configs of commit df17595 and in runs made from them, with the arguments it is given.
FORMAT_2_CALLS = json.loads((ROOT / "tests/config/format_2_calls.json").read_text())


def test_migrate_config_format_1_rank_detr_gets_current_names():
    model = to_primitive_config(get_config("rank_detr_SwinT_12ep"))["model"]
    text = OmegaConf.to_yaml(model)
    stored = text.replace("TopKSelector", "BestPairs").replace("activation_checkpointing", "recompute")
    assert stored.count("BestPairs") == 1
    assert stored.count("recompute") == 2
    assert migrate_config({"model": OmegaConf.to_container(OmegaConf.create(stored))}, 1) == {"model": model}


def test_migrate_config_format_1_teacher_gets_published_defaults():
    model = to_primitive_config(get_config("consistent_teacher_R50_10pct"))["model"]
    stored = {key: value for key, value in model.items() if key not in ("soft_labels", "ready_at")}
    assert migrate_config({"model": stored}, 1) == {"model": model}


@pytest.mark.parametrize("target", FORMAT_2_CALLS)
def test_migrate_config_format_2_target_imports_and_accepts_its_arguments(target):
    call = migrate_config({"call": {"_target_": target} | dict.fromkeys(FORMAT_2_CALLS[target])}, 2)["call"]
    cfg = get_config("demo")
    cfg.call = call
    check_config(cfg)  # raises for a target that does not import, or an argument that it does not take
    assert len(call) == 1 + len(FORMAT_2_CALLS[target])


@pytest.fixture
def format_3_moves(monkeypatch):
    moved = {"align_det.old": "align_det.new", "align_det.old.Head": "align_det.heads.NewHead"}
    monkeypatch.setattr(migration, "_MOVED_IN_FORMAT_3", moved)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("align_det.old.Layer", "align_det.new.Layer"),
        ("align_det.old.Head", "align_det.heads.NewHead"),
        ("align_det.old.HeadV2", "align_det.new.HeadV2"),
        ("align_det.older.Layer", "align_det.older.Layer"),
    ],
)
def test_migrate_config_moved_target_takes_longest_whole_prefix(format_3_moves, old, new):
    assert migrate_config({"hooks": [{"_target_": old}]}, 2) == {"hooks": [{"_target_": new}]}


def test_migrate_config_external_class_of_same_name_keeps_its_arguments():
    config = {"decoder": {"_target_": "my_modules.RankDecoder", "recompute": True}}
    assert migrate_config(config, 1) == config


def test_migrate_config_current_version_is_unchanged(format_3_moves):
    assert migrate_config({"head": {"_target_": "align_det.old.Head"}}, 3) == {
        "head": {"_target_": "align_det.old.Head"}
    }


def test_load_config_unversioned_file_without_white_level_is_format_1(tmp_path):
    stored = to_primitive_config(get_config("demo"))
    del stored["dataloader"]["white_level"]
    OmegaConf.save(stored, tmp_path / "config.yaml")
    assert load_config(str(tmp_path / "config.yaml")).dataloader.white_level == "legacy"


def test_load_config_serialized_config_round_trips(tmp_path):
    cfg = load_config("demo")
    OmegaConf.save(serialize_config(cfg), tmp_path / "config.yaml")
    assert to_primitive_config(load_config(str(tmp_path / "config.yaml"))) == to_primitive_config(cfg)


def test_load_config_newer_version_raises_user_error(tmp_path):
    OmegaConf.save(serialize_config(load_config("demo")) | {"format_version": 4}, tmp_path / "config.yaml")
    assert "has format version 4" in get_error_message(load_config, str(tmp_path / "config.yaml"))
