"""zoo://CONFIG, from a local HTTP server. The full-size files have the official formats and synthetic values."""

import hashlib
import io
import json
import pickle
import shutil
from dataclasses import replace

import pytest
import torch
from detectron2.data.datasets.pascal_voc import CLASS_NAMES
from omegaconf import DictConfig, ListConfig

from align_det import Detector
from align_det.checkpoint import ZOO, Checkpoint, read_checkpoint
from align_det.checkpoint.zoo import ZooModel
from align_det.cli import main
from align_det.config import check_config, get_config
from align_det.config.compose import inherit_architecture
from align_det.evaluation.evaluator import COCO_IDS
from tests.checkpoint import test_download
from tests.docs.test_manual import run_page
from tests.golden.mmdetection import cases
from tests.helpers import (
    assert_close,
    assert_same_detections,
    build_model,
    build_official_checkpoint,
    get_error_message,
    load_golden,
)
from tests.training.runs import load_run_checkpoint

publish = test_download.publish


def serialize_checkpoint(content, *, zipped=True):
    torch.save(content, stream := io.BytesIO(), _use_new_zipfile_serialization=zipped)
    return stream.getvalue()


def make_hashed_path(content):
    return f"/model-{hashlib.sha256(content).hexdigest()[:8]}.pth"


@pytest.fixture
def serve(publish, monkeypatch):
    """Empty the zoo, so that no test can reach a real host. Each call adds one model, served by the local server."""
    original_zoo = dict(ZOO)
    for name in original_zoo:
        monkeypatch.delitem(ZOO, name)

    def serve_model(name, content, path=None, length=None):
        url = publish(path or make_hashed_path(content), content, length)
        monkeypatch.setitem(ZOO, name, replace(original_zoo.get(name, ZooModel(name, 12.3, "")), url=url))
        return f"zoo://{name}"

    yield serve_model
    monkeypatch.undo()
    ZOO.clear()
    ZOO.update(original_zoo)  # restores the order


@pytest.fixture(scope="module")
def demo_weights():
    return serialize_checkpoint({"model": build_model("demo").state_dict()})


@pytest.fixture
def coco(digits, tmp_path, monkeypatch):
    """Return the digits dataset as COCO 2017, under ten of its names and ids."""
    root = tmp_path / "datasets/coco"
    (root / "annotations").mkdir(parents=True)
    for split in ("train", "val"):
        shutil.copytree(digits / split, root / f"{split}2017")
        labels = json.loads(next(digits.glob(f"*{split}*.json")).read_text())
        first = min(entry["id"] for entry in labels["categories"])
        labels["categories"] = [{"id": category_id, "name": name} for name, category_id in COCO_IDS.items()]
        for entry in labels["annotations"]:
            entry["category_id"] += 1 - first
        for entry in labels["images"]:
            entry["file_name"] = entry["file_name"].rpartition("/")[2]
        (root / f"annotations/instances_{split}2017.json").write_text(json.dumps(labels))
    monkeypatch.setenv("DETECTRON2_DATASETS", str(root.parent))
    return root


def copy_with_coco_names(digits, directory):
    """Copy the digits dataset, and rename its first three classes to COCO classes."""
    shutil.copytree(digits, directory)
    for file in directory.glob("*.json"):
        labels = json.loads(file.read_text())
        for entry, name in zip(labels["categories"], ["Dog", "traffic_light", "person"], strict=False):
            entry["name"] = name
        file.write_text(json.dumps(labels))
    return directory


def test_zoo_url_with_hash_has_digest():
    digests = {name: model.download.digest for name, model in ZOO.items()}
    assert len({model.url for model in ZOO.values()}) == 22
    assert [name for name, digest in digests.items() if not digest] == [name for name in ZOO if "detr" in name]
    assert digests["atss_R50_1x"].algorithm == "sha256"
    assert digests["atss_R50_1x"].prefix == "985f7bd0"
    assert digests["retinanet_R50_1x"].algorithm == "md5"
    assert digests["retinanet_R50_1x"].prefix == "bfca0b"


@pytest.mark.parametrize(
    "name", [name if name == "rank_detr_R50_12ep" else pytest.param(name, marks=pytest.mark.slow) for name in ZOO]
)
def test_inherit_architecture_zoo_model_keeps_fine_tuning_recipe(name):
    checkpoint, cfg = ZOO[name].attach_metadata(Checkpoint({})), get_config("finetune/tiny")
    inherit_architecture(cfg, checkpoint.config, f"zoo://{name}", trust=False)
    check_config(cfg)
    assert cfg.model.num_classes == 80
    assert checkpoint.config["model"]["num_classes"] == len(checkpoint.classes)
    expected_lr = (
        1.41421e-4 if "Adam" in checkpoint.config["optimizer"]["_target_"] else 1e-4
    )  # 2e-4 for twice the batch
    assert cfg.optimizer.lr == expected_lr
    assert cfg.train.max_iter == 1000
    assert cfg.dataloader.image_size == 512
    assert "detector" not in cfg.model


def test_read_checkpoint_misspelled_zoo_name_suggests_nearest():
    assert "Did you mean zoo://tood_R50_2x?" in get_error_message(read_checkpoint, "zoo://tood_r50_2x")


def test_read_checkpoint_config_without_zoo_weights_raises_user_error():
    assert "no published weights" in get_error_message(read_checkpoint, "zoo://ota_fcos_R101_2x")


def test_read_checkpoint_zoo_model_is_downloaded_once_and_listed_as_cached(serve, demo_weights, capsys):
    source = serve("demo", demo_weights)
    main(["zoo"])
    assert capsys.readouterr().out.splitlines()[1].split() == [source, "12.3", "COCO", "val2017", "Apache-2.0", "no"]
    assert read_checkpoint(source).classes == list(COCO_IDS)
    assert "demo.pth" in capsys.readouterr().err  # the progress bar
    serve("demo", b"gone", make_hashed_path(demo_weights))
    assert read_checkpoint(source).category_ids["toothbrush"] == 90
    main(["zoo"])
    assert capsys.readouterr().out.endswith("yes\n")


@pytest.mark.parametrize("fault", ["truncated", "wrong file", "truncated, no hash", "HTML page, no hash"])
def test_read_checkpoint_corrupt_download_is_not_cached(fault, serve, demo_weights):
    path = "/f/1/?dl=1" if "no hash" in fault else make_hashed_path(demo_weights)
    content, length, message = {
        "truncated": (demo_weights[:999], len(demo_weights), "cannot be downloaded"),
        "wrong file": (serialize_checkpoint({"weight": torch.ones(1)}), None, "sha256 hash starts with"),
        "truncated, no hash": (demo_weights[:999], None, "the download is corrupt"),
        "HTML page, no hash": (b"<html>Please sign in</html>", None, "the download is corrupt"),
    }[fault]
    assert message in get_error_message(read_checkpoint, serve("demo", content, path, length))
    assert not ZOO["demo"].is_cached
    assert read_checkpoint(serve("demo", demo_weights, path)).model


def test_read_checkpoint_manually_cached_file_is_verified(serve, demo_weights):
    source = serve("demo", demo_weights[:9], make_hashed_path(demo_weights), len(demo_weights))
    file = ZOO["demo"].download.cache_path
    assert f"download {ZOO['demo'].url} manually and save it as {file}" in get_error_message(read_checkpoint, source)
    file.write_bytes(demo_weights)
    assert read_checkpoint(source).model
    file.write_bytes(serialize_checkpoint({"weight": torch.ones(1)}))
    assert "hash starts with" in get_error_message(read_checkpoint, source)


def test_read_checkpoint_stored_class_names_keep_order_with_coco_spelling(serve):
    names = [name.replace(" ", "_") for name in reversed(COCO_IDS)]
    content = {"meta": {"CLASSES": names}, "state_dict": {"bbox_head.atss_centerness.weight": torch.ones(1)}}
    assert read_checkpoint(serve("atss_R50_1x", serialize_checkpoint(content))).classes == list(reversed(COCO_IDS))


def test_attach_metadata_voc_model_keeps_published_class_order():
    classes = ZOO["consistent_teacher_R50_voc"].attach_metadata(Checkpoint({})).classes
    assert sorted(classes) == sorted(CLASS_NAMES)
    assert classes[:3] == ["train", "car", "cat"]


def test_evaluate_zoo_model_logs_published_ap(serve, demo_weights, coco, tmp_path, capsys):
    main(["evaluate", serve("demo", demo_weights), "--output", str(tmp_path), "--image-size", "64", "--device", "cpu"])
    measured = json.loads((tmp_path / "val/metrics.json").read_text())["bbox/AP"]
    output = "".join(capsys.readouterr())
    assert f"Measured AP: {measured:.1f} on these 5 images. Published AP: 12.3 on COCO val2017." in output


@pytest.mark.slow
def test_model_zoo_page_commands_write_outputs(serve, demo_weights, coco, digits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(digits, "my_set")
    shutil.copytree(digits / "val", "photos")
    serve("demo", demo_weights)
    for name in ("tood_R50_2x", "rank_detr_R50_12ep"):
        monkeypatch.setitem(ZOO, name, ZOO["demo"])
    run_page("model_zoo.md")
    output_files = (
        "predictions/detections.json",
        "output/rank_detr_R50_12ep/evaluation/val/metrics.json",
        "output/best/model_final.pth",
    )
    assert all((tmp_path / name).is_file() for name in output_files)


def make_mmdetection_file(state, classes, config="", *, zipped=True):
    meta = {"mmdet_version": "2.19.0", "CLASSES": tuple(classes), "config": config, "epoch": 12}
    return serialize_checkpoint({"meta": meta, "state_dict": state}, zipped=zipped)


def make_tood_file():
    config = "model = dict(bbox_head=dict(anchor_type='anchor_free'))"
    return make_mmdetection_file(build_official_checkpoint("tood")["state_dict"], COCO_IDS, config)


def make_atss_file():
    return make_mmdetection_file(
        cases.build_weights("atss"), [name.replace(" ", "_") for name in COCO_IDS], zipped=False
    )


def make_teacher_file():
    """Mimic the authors' publishing script, which drops the metadata and writes PyTorch's legacy format."""
    return serialize_checkpoint(build_official_checkpoint("consistent_teacher"), zipped=False)


def make_detr_file():
    """Mimic Detectron2, which also saves the trainer, with OmegaConf containers in the optimizer's settings."""
    groups = [{"lr": 2e-5, "betas": ListConfig([0.9, 0.999], parent=DictConfig({"lr": 2e-4})), "params": [0]}]
    optimizer = {"state": {0: {"exp_avg": torch.zeros(3)}}, "param_groups": groups}
    trainer = {"iteration": 89_999, "hooks": {"LRScheduler": {"last_epoch": 90_000}}, "optimizer": optimizer}
    return serialize_checkpoint(build_official_checkpoint("rank_detr") | {"trainer": trainer, "iteration": 89_999})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "make_file", "path", "values", "key"),
    [
        ("atss_R50_1x", make_atss_file, None, "mmdetection/atss", "det_{}_0"),
        ("rank_detr_R50_12ep", make_detr_file, "/f/1/?dl=1", "rank_detr/model", "det_{}_0"),
        ("consistent_teacher_R50_10pct", make_teacher_file, None, "consistent_teacher/model", "teacher.0.{}"),
    ],
)
def test_detector_load_full_size_zoo_file_matches_official_detections(name, make_file, path, values, key, serve):
    values = load_golden(values)
    image = values["image_0"] if "image_0" in values else values.get("images", load_golden("tood/model")["images"])[0]
    height, width = image.shape[:2]
    options = {"image_size": height, "score_threshold": 0.0, "device": "cpu", "precision": "fp32"}
    detector = Detector.load(serve(name, make_file(), path), **options)
    boxes, scores, classes = (values[key.format(field)] for field in ("boxes", "scores", "classes"))
    boxes = boxes.clamp(min=0).minimum(torch.tensor([width, height] * 2))
    assert_same_detections(detector(image.numpy()), boxes, scores, classes)
    assert detector.classes == list(COCO_IDS)
    assert detector.trained.category_ids == list(COCO_IDS.values())


@pytest.mark.slow
def test_predict_detectron2_zoo_pickle_reports_coco_category(serve, digits, tmp_path):
    names = {"class_tower": "cls_subnet", "box_tower": "bbox_subnet"}
    state = {"anchor_generator.cell_anchors.0": torch.zeros(9, 4).numpy()}
    for key, tensor in build_model("retinanet_R50_1x").state_dict().items():
        components = key.replace("class_output", "cls_score").replace("box_output", "bbox_pred").split(".")
        if components[0] == "head" and components[1] in names:
            components[1:3] = names[components[1]], str(2 * int(components[2]))
        if components[0] in ("backbone", "head"):
            state[".".join(components)] = torch.zeros_like(tensor).numpy()
    state["head.cls_score.bias"] -= 9
    state["head.cls_score.bias"][list(COCO_IDS).index("toothbrush")] = 2
    content = pickle.dumps({"model": state, "__author__": "Detectron2 Model Zoo"}, protocol=2)
    source = serve("retinanet_R50_1x", content, f"/model_final_{hashlib.md5(content).hexdigest()[:6]}.pkl")
    main(["predict", source, str(digits / "val/00000.jpg"), "--output", str(tmp_path / "found"), "--image-size", "64"])
    detections = json.loads((tmp_path / "found/detections.json").read_text())
    assert {(entry["category_name"], entry["category_id"]) for entry in detections} == {("toothbrush", 90)}


@pytest.mark.slow
def test_train_zoo_model_keeps_rows_of_known_classes_and_resumes(serve, digits, tmp_path):
    source, run = serve("tood_R50_2x", make_tood_file()), tmp_path / "run"
    command = [
        "train",
        "--data",
        str(copy_with_coco_names(digits, tmp_path / "pets")),
        f"train.init_checkpoint={source}",
    ]
    command += ["--image-size", "64", "--batch-size", "2", "train.device=cpu", f"train.output_dir={run}"]
    main([*command, "train.max_iter=1"])
    config, rows = load_run_checkpoint(run)["config"], load_run_checkpoint(run)["model"]["head.class_output.weight"]
    assert config["model"]["backbone"]["bottom_up"]["depth"] == 50
    assert config["model"]["assigner"]["switch_at"] == 0
    assert "AdamW" in config["optimizer"]["_target_"]
    assert config["optimizer"]["lr"] == pytest.approx(1e-4 * (2 / 8) ** 0.5)
    known = [list(COCO_IDS).index(name) for name in ("dog", "traffic light", "person")]
    assert len(rows) == 10
    assert_close(rows[:3], read_checkpoint(source).model["head.class_output.weight"][known], atol=1e-4)  # one iteration

    main([*command, "train.max_iter=2", "--resume"])
    assert load_run_checkpoint(run)["config"]["optimizer"]["lr"] == config["optimizer"]["lr"]
