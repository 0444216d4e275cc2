"""Training and `--eval-only` through the command line."""

import json
import re
import shutil
import sys

import pytest
import torch
from PIL import Image
from torchvision.ops import clip_boxes_to_image

from align_det.cli import main
from align_det.config.loading import list_shipped_configs
from align_det.data.datasets.digits import DIGIT_NAMES
from align_det.engine.launch import find_free_port
from align_det.evaluation import APEvaluator
from tests.data.writers import write_crowdhuman
from tests.helpers import assert_close, assert_same_detections, build_official_checkpoint, get_shared_data, load_golden
from tests.training.runs import (
    NO_BATCH_STATISTICS,
    build_train_args,
    get_train_error,
    load_run_checkpoint,
    read_metrics,
    run_training,
    start_train_script,
    wait_for_success,
)


@pytest.fixture(scope="module")
def run(digits, tmp_path_factory):
    return run_training(digits, tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="module")
def single_rank_run(digits, tmp_path_factory):
    return run_training(digits, tmp_path_factory.mktemp("single"), *NO_BATCH_STATISTICS)


def assert_same_training(directory, expected):
    """Compare the metrics and the optimizer's first moments, which are running means of the gradients."""
    moments = [
        [s["exp_avg"] for s in load_run_checkpoint(f)["training"]["optimizer"].values()] for f in (directory, expected)
    ]
    assert_close(*moments, atol=1e-5)
    for name in ("total_loss", "loss_box_reg", "bbox/AP50"):
        assert read_metrics(directory)[-1][name] == pytest.approx(read_metrics(expected)[-1][name], rel=1e-4)


def test_train_writes_expected_files(run):
    names = {file.name.partition(".tfevents")[0] for file in run.glob("[!.]*")}
    checkpoints = {"model_0000002.pth", "model_0000003.pth", "model_final.pth", "model_best.pth", "last_checkpoint"}
    assert names == checkpoints | {
        "config.yaml",
        "log.txt",
        "metrics.json",
        "events.out",
        "first_batch.jpg",
        "detections.jpg",
        "report.html",
        "analysis.json",
    }
    assert (run / "last_checkpoint").read_text() == "model_final.pth"
    assert Image.open(run / "first_batch.jpg").width > 900
    assert "Derived optimizer.lr" in (run / "log.txt").read_text()


def test_train_writes_metrics_at_log_and_eval_periods(run):
    lines = read_metrics(run)
    assert [line["iteration"] for line in lines] == [1, 2, 3, 5]
    assert lines[-1].keys() >= {"total_loss", "loss_iou", "lr", "bbox/AP50", "assignment/positives_per_object"}
    assert any(name.startswith("bbox/AP-") for name in lines[-1])


def test_train_best_checkpoint_has_metadata_and_highest_ap(run):
    best, lines = load_run_checkpoint(run, "model_best.pth"), read_metrics(run)
    assert best["format_version"] == 3
    assert best["classes"] == list(DIGIT_NAMES)
    assert best["config"]["model"]["num_classes"] == 10
    assert best["metrics"]["bbox/AP"] == max(line.get("bbox/AP", 0) for line in lines)


def test_finished_run_can_be_extended_but_not_overwritten(run, digits, tmp_path):
    directory = shutil.copytree(run, tmp_path / "run")
    before = {file.name: file.read_bytes() for file in directory.glob("[!.]*")}
    assert "already contains a run. Pass --resume" in get_train_error(*build_train_args(digits, directory))
    message = get_train_error(*build_train_args(digits, directory, "--resume", "model.assigner.radius=1.5"))
    assert "model.assigner.radius was 2.5 and is now 1.5" in message
    assert {file.name: file.read_bytes() for file in directory.glob("[!.]*")} == before

    main(["train", "--config-file", str(directory / "config.yaml"), "--resume", "train.max_iter=8"])
    assert load_run_checkpoint(directory)["iteration"] == 8


def test_train_existing_files_are_replaced_only_on_resume(run, digits, tmp_path):
    (tmp_path / "config.yaml").write_text("mine: 1")
    assert "config.yaml: a run in this directory would overwrite that file" in get_train_error(
        *build_train_args(digits, tmp_path)
    )
    for name in ("config.yaml", "metrics.json"):  # as after a failure before the first checkpoint
        shutil.copy(run / name, tmp_path)
    assert "already contains a run" in get_train_error(*build_train_args(digits, tmp_path))
    assert [
        line["iteration"] for line in read_metrics(run_training(digits, tmp_path, "train.max_iter=2", "--resume"))
    ] == [1]


def test_eval_only_trained_run_reproduces_metrics(digits, tmp_path, capsys):
    # Long enough for a nonzero AP, without which the comparison is trivial.
    directory = run_training(
        digits, tmp_path / "a", "train.max_iter=40", "train.eval_period=0", "train.checkpointer.period=0"
    )
    expected = load_run_checkpoint(directory, "model_best.pth")["metrics"]
    assert expected["bbox/AP50"] > 0
    run_training(digits, directory, "--eval-only")
    run_training(digits, tmp_path / "b", "--eval-only", f"train.init_checkpoint={directory}")
    for output_directory in (directory, tmp_path / "b"):
        assert json.loads((output_directory / "evaluation/metrics.json").read_text()) == expected
    assert "iter 40/40  eta 0:00:00  total_loss" in capsys.readouterr().out


def test_eval_only_changed_model_config_raises_user_error(run, digits, tmp_path):
    extra = "--eval-only", f"train.init_checkpoint={run}", "model.head.box_coder.activation=relu"
    assert "model.head.box_coder.activation was exp and is now relu" in get_train_error(
        *build_train_args(digits, tmp_path, *extra)
    )


@pytest.mark.parametrize(("method", "config"), [("ota", "ota_fcos_R50_1x"), ("tood", "tood_R50_1x")])
def test_eval_only_official_checkpoint_matches_golden_detections(method, config, tmp_path, monkeypatch):
    values, images, labels = load_golden(f"{method}/model"), [], []
    for i, pixels in enumerate(values["images"]):
        Image.fromarray(pixels.numpy()).save(tmp_path / f"{i}.png")
        images.append({"id": i, "file_name": f"{i}.png"})
        labels.append({"image_id": i, "category_id": 0, "bbox": [0, 0, 9, 9]})
    categories = [{"id": class_id, "name": str(class_id)} for class_id in range(80)]
    (tmp_path / "val.json").write_text(json.dumps({"images": images, "annotations": labels, "categories": categories}))
    torch.save(build_official_checkpoint(method), tmp_path / "official.pth")

    outputs, process = [], APEvaluator.process
    monkeypatch.setattr(APEvaluator, "process", lambda *args: (outputs.extend(args[2]), process(*args)))
    monkeypatch.chdir(tmp_path)
    options = "--eval-only", "--data", ".", "--image-size", "160", "--precision", "fp32", "train.device=cpu"
    main(["train", "--config-file", config, *options, "train.init_checkpoint=official.pth"])
    assert len(outputs) == 2
    for i, output in enumerate(outputs):
        boxes = clip_boxes_to_image(values[f"det_boxes_{i}"], (160, 224))
        assert_same_detections(output["instances"], boxes, values[f"det_scores_{i}"], values[f"det_classes_{i}"])


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["--data", "absent"], "absent: no such file or directory"),
        (["train.device=auto", "--num-gpus", "64"], "needs 64 GPUs"),
        (["train.init_checkpoint=absent.pth"], "absent.pth: found no checkpoint"),
        (["train.max_itr=3"], "Did you mean train.max_iter?"),
        (["model.num_classes=80"], "train.json has 10 classes"),
        (["--eval-only"], "contains no checkpoint to evaluate"),
    ],
)
def test_train_invalid_arguments_write_no_files(digits, tmp_path, extra, message):
    assert message in get_train_error(*build_train_args(digits, tmp_path / "run", *extra))
    assert not (tmp_path / "run").exists()


def test_train_target_defined_in_config_file_is_stored_by_name(digits, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from align_det import data, get_config\nfrom detectron2.config import LazyCall\n"
        "globals().update(get_config('demo'))\ndef flip(prob):\n    return data.RandomFlip(prob=prob)\n"
        "dataloader.train.augmentations.append(LazyCall(flip)(prob=1.0))\n"
    )
    run = run_training(digits, tmp_path / "run", "--config-file", str(tmp_path / "mine.py"), "train.max_iter=1")
    stored = load_run_checkpoint(run)["config"]["dataloader"]["train"]["augmentations"][-1]
    assert stored == {"_target_": "config_file.flip", "prob": 1.0}
    assert "flip is defined in a config file" in get_train_error("--config-file", str(run / "config.yaml"), "--resume")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_train_reduced_precision_has_finite_loss(digits, tmp_path, precision):
    run_training(digits, tmp_path, "--precision", precision, "train.max_iter=2")
    assert f"in {precision}." in (tmp_path / "log.txt").read_text()
    assert 0 < read_metrics(tmp_path)[-1]["total_loss"] < 10


@pytest.mark.slow
def test_train_two_ranks_matches_single_rank(single_rank_run, digits, tmp_path):
    output = wait_for_success(
        start_train_script(*build_train_args(digits, tmp_path, *NO_BATCH_STATISTICS, "--num-gpus", "2"))
    )
    assert output.count("on 2 cpu processes") == 1
    assert_same_training(tmp_path, single_rank_run)


@pytest.mark.slow
def test_train_two_ranks_metrics_match_saved_checkpoint(digits, tmp_path):
    long_enough = "train.max_iter=40", "train.eval_period=0", "train.checkpointer.period=0"
    wait_for_success(start_train_script(*build_train_args(digits, tmp_path, *long_enough, "--num-gpus", "2")))
    run_training(digits, tmp_path, "--eval-only")
    reported = load_run_checkpoint(tmp_path, "model_best.pth")["metrics"]
    assert reported["bbox/AP50"] > 0
    assert json.loads((tmp_path / "evaluation/metrics.json").read_text()) == pytest.approx(reported)


@pytest.mark.slow
def test_train_two_ranks_user_error_prints_once_without_traceback(digits, tmp_path):
    process = start_train_script(*build_train_args(digits, tmp_path, "--num-gpus", "2", "--batch-size", "3"))
    _, err = process.communicate(timeout=300)
    assert process.returncode == 1
    assert err == "error: Batch size 3 is not divisible by 2 ranks. Change --batch-size or --num-gpus.\n"


@pytest.mark.slow
def test_train_two_machines_matches_single_rank(single_rank_run, digits, tmp_path):
    args = build_train_args(
        digits, tmp_path, *NO_BATCH_STATISTICS, "--num-machines", "2", f"--dist-url=tcp://127.0.0.1:{find_free_port()}"
    )
    for machine in [start_train_script(*args, "--machine-rank", rank) for rank in "01"]:
        wait_for_success(machine)
    assert_same_training(tmp_path, single_rank_run)


@pytest.mark.slow
def test_train_under_torchrun_matches_single_rank(single_rank_run, digits, tmp_path):
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={find_free_port()}"
    wait_for_success(start_train_script(*build_train_args(digits, tmp_path, *NO_BATCH_STATISTICS), python=torchrun))
    assert_same_training(tmp_path, single_rank_run)


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [
        name
        for name in list_shipped_configs()
        if re.fullmatch("(?!fpn).*R50_1x|rank.*R50_12ep", name) or "X101_dcn" in name
    ],
)
def test_published_recipe_coco_sample_trains(config, tmp_path, monkeypatch):
    (tmp_path / "coco").symlink_to(get_shared_data("coco_sample"))
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path))
    small = "--image-size", "64", "--batch-size", "2", "train.max_iter=2", "train.init_checkpoint="
    # Random weights have no BatchNorm statistics to freeze.
    small += "model.backbone.bottom_up.norm=BN", "model.backbone.bottom_up.freeze_at=0", "train.eval_period=0"
    main(["train", "--config-file", config, *small, f"train.output_dir={tmp_path / 'run'}"])
    assert read_metrics(tmp_path / "run")[-1].keys() >= {"total_loss", "bbox/AP", "bbox/AP-person"}
    assert ("segm/AP" in read_metrics(tmp_path / "run")[-1]) == ("mask" in config)


@pytest.mark.slow
def test_crowdhuman_recipe_reports_miss_rate(tmp_path, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path))
    boxes = [
        {"tag": "person", "fbox": [2, 2, 14, 40]},
        {"tag": "mask", "fbox": [20, 4, 18, 24], "extra": {"ignore": 1}},
    ]
    data = write_crowdhuman(tmp_path / "crowdhuman", [json.dumps({"ID": "a", "gtboxes": boxes})])
    (data / "annotation_val.odgt").write_text(json.dumps({"ID": "c", "gtboxes": boxes}))
    small = [f"model.backbone.bottom_up.{x}" for x in ("depth=10", "norm=BN", "freeze_at=0")]
    short = "--image-size", "64", "--batch-size", "2", "train.max_iter=2", "train.init_checkpoint="
    main(["train", "--config-file", "ota_fcos_R50_crowdhuman", *small, *short, f"train.output_dir={tmp_path / 'run'}"])
    assert "crowdhuman/MR" in load_run_checkpoint(tmp_path / "run", "model_best.pth")["metrics"]
