"""Runs trained by the released commits in this repository's history predict and resume with the current code."""

import json
import shutil
import subprocess
import sys
from functools import cache

import pytest
import timm
import torch

from align_det.cli import main
from tests.helpers import ROOT, assert_close
from tests.training.runs import METHODS, SMALL_RUN_ARGS, build_method_args, build_train_args, load_run_checkpoint

pytestmark = pytest.mark.slow

FORMAT_1, FORMAT_2 = "03b1976", "df17595"
OVERRIDES = {
    (FORMAT_1, "tood"): ["model.backbone._target_=align_det.modeling.fpn.FeaturePyramid"],  # a module that has moved
    (FORMAT_1, "ota"): ["--precision", "fp16", "optimizer.lr=1e-4"],  # with a loss scale to restore
}
CASES = {FORMAT_1: list(METHODS), FORMAT_2: [*METHODS, "default", "distilled"]}
RUNS = [(commit, case) for commit, cases in CASES.items() for case in cases]
EXPORTS = {"dynamic.onnx": [], "static.onnx": ["--size", "64x64"]}
PREDICT = ["--score-threshold", "0", "--precision", "fp32", "--device", "cpu", "--no-draw", "--output"]
SMALL_VIT = {"depth": 4, "embed_dim": 32, "num_heads": 2}


def make_train_arguments(commit, case, data, directory):
    run = directory / case
    if case == "distilled":
        return build_train_args(data, run, "--teacher", str(directory / "ota"))
    if case != "default":
        # These two score every box below their default threshold after so few iterations.
        threshold = ["model.postprocessor.score_threshold=0"] if case in ("tood", "augfpn") else []
        return build_method_args(case, data, run, *threshold, *OVERRIDES.get((commit, case), []))
    torch.manual_seed(0)
    torch.save(timm.create_model("vit_small_patch14_dinov2", **SMALL_VIT).state_dict(), directory / "vit.pth")
    torch.save(timm.create_model("mobilenetv3_small_050").state_dict(), directory / "detail.pth")
    return [
        *(x for x in SMALL_RUN_ARGS[2:] if not x.startswith("model.")),
        *("--data", str(data), f"train.output_dir={run}"),
        *(f"model.backbone.bottom_up.{x}" for x in (f"options={SMALL_VIT}", "detail.name=mobilenetv3_small_050")),
        *(f"train.init_checkpoint={directory / 'vit.pth'}", f"train.init_detail={directory / 'detail.pth'}"),
    ]


def run_release(commit, data, directory):
    """Train, predict and export with the code of `commit`, in `directory`."""
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this checkout lacks the release's history")
    subprocess.run(["tar", "-x", "-C", directory], input=archive.stdout, check=True)
    commands, models = [], list(CASES[commit])
    for case in CASES[commit]:
        train_arguments = make_train_arguments(commit, case, data, directory)
        commands.append(["train", *train_arguments, "train.checkpointer.max_to_keep=9"])
    if commit == FORMAT_2:
        commands += [["export", "ota", "--output", name, *options] for name, options in EXPORTS.items()]
        models += EXPORTS
    commands += [["predict", model, str(data / "val"), *PREDICT, f"{model}_detections"] for model in models]
    program = f"from align_det.cli import main\nfor command in {commands!r}: main(command)"
    result = subprocess.run([sys.executable, "-c", program], cwd=directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return directory


@pytest.fixture(scope="module")
def get_release_directory(digits, tmp_path_factory):
    return cache(lambda commit: run_release(commit, digits, tmp_path_factory.mktemp(commit)))


@pytest.mark.parametrize(("commit", "model"), [*RUNS, *((FORMAT_2, name) for name in EXPORTS)])
def test_predict_released_model_gives_same_boxes(commit, model, get_release_directory, digits, tmp_path):
    directory = get_release_directory(commit)
    main(["predict", str(directory / model), str(digits / "val"), *PREDICT, str(tmp_path)])
    outputs = tmp_path, directory / f"{model}_detections"
    actual, expected = (json.loads((x / "detections.json").read_text()) for x in outputs)
    assert expected
    assert [x["category_id"] for x in actual] == [x["category_id"] for x in expected]
    assert_close(*([[*x["bbox"], 100 * x["score"]] for x in entries] for entries in (actual, expected)), atol=1e-2)


@pytest.mark.parametrize(("commit", "case"), RUNS)
def test_resume_released_run_reaches_same_weights(commit, case, get_release_directory, tmp_path):
    released = get_release_directory(commit) / case
    run = shutil.copytree(released, tmp_path / "run")
    (run / "model_final.pth").unlink()
    (run / "last_checkpoint").write_text("model_0000003.pth")
    main(["train", "--config-file", str(run / "config.yaml"), "--resume"])
    log = (run / "log.txt").read_text()
    assert "after 4 iterations" in log
    assert "Changed since the checkpoint" not in log
    resumed, expected = load_run_checkpoint(run), load_run_checkpoint(released)
    assert_close(resumed["model"], expected["model"], atol=1e-4)
    assert resumed["training"]["skipped_steps"] == expected["training"]["skipped_steps"]
