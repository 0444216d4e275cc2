import argparse
import collections
import os
import pickle
import re

import numpy as np
import pytest
import timm
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.modeling.backbone import BasicStem, ResNet
from detectron2.utils.file_io import PathManager
from safetensors.torch import save_file

from align_det.checkpoint import Checkpoint, load_weights, read_checkpoint
from align_det.errors import UserError
from align_det.utils.file_io import atomic_write
from tests.helpers import assert_close, build_model, get_error_message


def randomize_vectors(module):
    for name, tensor in module.state_dict().items():
        if tensor.ndim == 1:
            tensor.uniform_(*((0.2, 0.6) if name.endswith(("weight", "var")) else (-0.1, 0.1)))
    return module.eval()


@pytest.mark.parametrize(("name", "depth"), [("resnet18", 18), ("resnet50", 50)])
def test_load_weights_timm_resnet_matches_timm_features(name, depth, monkeypatch):
    source = randomize_vectors(timm.create_model(name))
    monkeypatch.setattr(timm, "create_model", lambda *args, **kwargs: source)
    model = build_model("finetune/ota_fcos_R18", f"model.backbone.bottom_up.depth={depth}").eval()
    load_weights(model, read_checkpoint(f"timm://{name}"), strict=False)
    images = torch.randn(1, 3, 64, 64)
    assert_close(model.backbone.bottom_up(images)["res5"], source.forward_features(images), atol=1e-4, rtol=1e-4)


def test_read_checkpoint_local_timm_file_maps_keys(tmp_path):
    weights = timm.create_model("resnet18").state_dict()
    save_file(weights, tmp_path / "model.safetensors")
    loaded = read_checkpoint(tmp_path / "model.safetensors").model
    assert torch.equal(loaded["backbone.bottom_up.res5.0.shortcut.weight"], weights["layer4.0.downsample.0.weight"])


def test_load_weights_caffe2_pickle_matches_detectron2(tmp_path):
    reference = ResNet(BasicStem(norm="FrozenBN"), ResNet.make_default_stages(50, norm="FrozenBN", stride_in_1x1=True))
    blobs = {"fc1000_w": np.ones((10, 2048), np.float32)}
    branches = {"conv1": "branch2a", "conv2": "branch2b", "conv3": "branch2c", "shortcut": "branch1"}
    for key, tensor in reference.state_dict().items():
        if "running" not in key:
            layer, kind = re.fullmatch(r"(.*?)\.(weight|norm\.weight|norm\.bias)", key).groups()
            stem = "conv1" if kind == "weight" else "res_conv1"
            name = stem if "stem" in layer else "_".join(branches.get(x, x) for x in layer.split("."))
            suffix = {"weight": "w", "norm.weight": "bn_s", "norm.bias": "bn_b"}[kind]
            blobs[f"{name}_{suffix}"] = torch.randn_like(tensor).numpy()
    (tmp_path / "R-50.pkl").write_bytes(pickle.dumps(blobs, protocol=2))

    DetectionCheckpointer(reference).load(str(tmp_path / "R-50.pkl"))
    model = build_model("ota_fcos_R50_1x")
    load_weights(model, read_checkpoint(tmp_path / "R-50.pkl"), strict=False)
    assert_close(model.backbone.bottom_up.state_dict(), reference.state_dict())


class MkdirOnUnpickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("name", ["weights.pkl", "weights.pth"])
def test_read_checkpoint_pickled_call_is_not_run(tmp_path, name):
    content = {"model": {"head.scales.0": MkdirOnUnpickle(tmp_path / "ran")}}
    if name.endswith("pkl"):
        (tmp_path / name).write_bytes(pickle.dumps(content))
    else:
        torch.save(content, tmp_path / name)
    message = get_error_message(read_checkpoint, tmp_path / name)
    assert f"{name}: contains a {os.mkdir.__module__}.mkdir" in message
    assert "train.trust_checkpoint=True" in message
    assert not (tmp_path / "ran").exists()


class History:
    rebuilt = False

    def __init__(self):
        self.values, self.summary = np.arange(3), History.__setstate__

    def __setstate__(self, state):
        History.rebuilt = True


@pytest.mark.parametrize("zipped", [True, False])
def test_read_checkpoint_metadata_objects_are_not_built(tmp_path, zipped):
    content = {
        "meta": {"seed": np.int64(3), "args": argparse.Namespace(a=1), "counts": collections.defaultdict(list, a=[1])},
        "state_dict": {"module.weight": torch.ones(2)},
        "optimizer": {"state": {0: {"momentum_buffer": torch.zeros(2)}}},
        "message_hub": {"loss": History()},
    }
    torch.save(content, tmp_path / "epoch_12.pth", _use_new_zipfile_serialization=zipped)
    assert_close(read_checkpoint(tmp_path / "epoch_12.pth").model, {"weight": torch.ones(2)})
    assert not History.rebuilt


def test_read_checkpoint_unsupported_container_requires_trust(tmp_path):
    torch.save({"model": {"weight": torch.ones(2)}, "window": collections.deque([1, 2])}, tmp_path / "model.pth")
    assert "pass train.trust_checkpoint=True" in get_error_message(read_checkpoint, tmp_path / "model.pth")
    assert list(read_checkpoint(tmp_path / "model.pth", trust=True).model) == ["weight"]


def test_read_checkpoint_mmdetection_metadata_sets_classes_and_box_coding(tmp_path):
    meta = {"CLASSES": ("dog", "cat"), "config": "model = dict(bbox_head=dict(anchor_type='anchor_based'))"}
    weights = {"bbox_head.cls_decomp.layer_attention.0.weight": torch.ones(32, 1536, 1, 1)}
    torch.save({"meta": meta, "state_dict": weights}, tmp_path / "tood.pth")
    checkpoint = read_checkpoint(tmp_path / "tood.pth")
    assert checkpoint.classes == ["dog", "cat"]
    message = get_error_message(load_weights, build_model("finetune/tood_R18"), checkpoint, strict=False)
    assert "need model.head.anchor_based to be True" in message


def test_load_weights_different_class_count_reinitializes_only_class_layer(caplog):
    source, model = randomize_vectors(build_model("demo")), build_model("demo", "model.num_classes=3")
    with caplog.at_level("INFO"):
        load_weights(model, Checkpoint(source.state_dict()), strict=False)
    source_state = source.state_dict()
    changed = [key for key, tensor in model.state_dict().items() if not torch.equal(tensor, source_state[key])]
    assert changed == ["head.class_output.weight", "head.class_output.bias"]
    assert "class count or another size differs: head.class_output." in caplog.text


@pytest.mark.parametrize(
    ("saved_overrides", "overrides", "strict", "message"),
    [
        ([], ["model.num_classes=3"], True, "head.class_output.weight has shape [80,"),
        (["model.head.quality_branch=False"], [], True, "has no weights for head.quality_output"),
        ([], ["model.head.quality_branch=False"], True, "has unexpected weights for head.quality_output"),
        ([], ["model.backbone.bottom_up.width=8"], False, "backbone.bottom_up.stem.conv1.weight has shape"),
        ([], ["model.input_format=BGR"], False, "need model.input_format to be RGB"),
    ],
)
def test_load_weights_mismatched_checkpoint_raises_user_error(saved_overrides, overrides, strict, message):
    checkpoint = Checkpoint(
        build_model("demo", *saved_overrides).state_dict(), required_attributes={"input_format": "RGB"}
    )
    assert message in get_error_message(load_weights, build_model("demo", *overrides), checkpoint, strict=strict)


@pytest.mark.parametrize("name", ["model.pth", "."])
def test_read_checkpoint_missing_file_raises_user_error(name, tmp_path):
    assert "found no checkpoint" in get_error_message(read_checkpoint, tmp_path / name)


def test_read_checkpoint_newer_format_raises_user_error(tmp_path):
    torch.save({"format_version": 4}, tmp_path / "model.pth")
    assert "Upgrade align_det" in get_error_message(read_checkpoint, tmp_path / "model.pth")


def test_read_checkpoint_truncated_file_raises_user_error(tmp_path):
    torch.save({"format_version": 4}, file := tmp_path / "model.pth")
    file.write_bytes(file.read_bytes()[:100])
    assert "model.pth: cannot be read as a checkpoint" in get_error_message(read_checkpoint, file)


def test_read_checkpoint_unknown_timm_model_raises_user_error():
    assert "timm has no such model" in get_error_message(read_checkpoint, "timm://resnet19")


@pytest.mark.parametrize("source", ["detectron2://ImageNetPretrained/MSRA/R-50.pkl", "timm://resnet18.a1_in1k"])
def test_read_checkpoint_offline_raises_user_error(source, monkeypatch):
    def raise_os_error(*args, **kwargs):
        raise OSError("no route")

    monkeypatch.setattr(PathManager, "get_local_path", raise_os_error)
    monkeypatch.setattr(timm, "create_model", raise_os_error)
    assert f"{source}: cannot be downloaded (no route). Download the file" in get_error_message(read_checkpoint, source)


def test_atomic_write_failure_keeps_old_file(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(UserError, match=r"cannot be written \(full\)"), atomic_write(tmp_path / "file") as stream:
        stream.write(b"new")
        raise OSError("full")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
