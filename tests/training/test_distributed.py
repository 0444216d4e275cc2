"""Every method on two ranks. A single launch runs all jobs, since process startup dominates the time."""

import json
import shutil
from functools import partial

import pytest
from omegaconf import OmegaConf

import align_det
from align_det.cli import main
from align_det.config import to_primitive_config
from align_det.engine.launch import LaunchConfig, launch
from tests.helpers import assert_close
from tests.training import learning
from tests.training.runs import METHODS, build_method_args, load_run_checkpoint, parse_job, read_metrics

pytestmark = pytest.mark.slow

TWO_ITERS = "train.max_iter=2", "train.eval_period=0", "train.ema.enabled=False"
FROZEN = "model.backbone.bottom_up.norm=FrozenBN"
# AugFPN is absent: its official normalizers are per rank, and it samples regions at random.
COMPARABLE = {
    "ota": [FROZEN],
    "tood": [FROZEN],
    "rank_detr": [FROZEN, "model.denoiser=None"],
    "consistent_teacher": [
        FROZEN.replace("model.", "model.detector."),
        "model.pseudo_filter={_target_: align_det.modeling.FixedThreshold, num_classes: 10, threshold: 0.0}",
        # An untrained head's IoUs sum to so little that ASA's normalizer would be at its floor on one rank.
        "model.detector.assigner._target_=align_det.assignment.ATSSAssigner",
        "model.detector.postprocessor.max_detections=5",
        # One rank has no labeled image.
        *("--batch-size", "1", "dataloader.train.unlabeled_batch_size=3"),
    ],
}


def build_learning_args(directory):
    """Return the arguments of a run that is long enough for a nonzero AP."""
    learning.write_scenes(directory / "scenes")
    OmegaConf.save(to_primitive_config(learning.build_tood_config()), directory / "short.yaml")
    config, data = str(directory / "short.yaml"), str(directory / "scenes")
    return ["--config-file", config, "--data", data, "train.max_iter=80", f"train.output_dir={directory / 'learned'}"]


def run_jobs(jobs, device):
    for args in jobs:
        parse_job(*args).run_rank(device)


@pytest.fixture(scope="module")
def runs(digits, tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    sparse = shutil.copytree(digits, directory / "sparse")
    labels = json.loads((sparse / "train.json").read_text())
    labels["annotations"] = [x for x in labels["annotations"] if x["image_id"] in (2, 3)]
    (sparse / "train.json").write_text(json.dumps(labels))

    jobs = [build_method_args(x, digits, directory / x, *TWO_ITERS, *extra) for x, extra in COMPARABLE.items()]
    overrides = "--precision", "bf16", "train.micro_batch_size=1", "train.eval_period=0", "train.max_iter=4"
    jobs += [build_method_args(method, sparse, directory / f"sparse_{method}", *overrides) for method in METHODS]
    jobs.append(build_learning_args(directory))
    launch(partial(run_jobs, jobs), "cpu", LaunchConfig(2))
    return directory


@pytest.mark.parametrize("method", COMPARABLE)
def test_train_two_ranks_matches_single_rank_gradients_and_loss(method, runs, digits, tmp_path):
    main(["train", *build_method_args(method, digits, tmp_path, *TWO_ITERS, *COMPARABLE[method])])
    moments = [
        [x["exp_avg"] for x in load_run_checkpoint(f)["training"]["optimizer"].values()]
        for f in (runs / method, tmp_path)
    ]
    assert_close(*moments, atol=1e-5)
    assert read_metrics(runs / method)[-1]["total_loss"] == pytest.approx(
        read_metrics(tmp_path)[-1]["total_loss"], rel=1e-4
    )


def test_evaluation_two_ranks_matches_single_rank_metrics(runs):
    distributed = read_metrics(runs / "learned")[-1]
    single_rank = align_det.evaluate(runs / "learned", precision="fp32", device="cpu")
    assert distributed["bbox/AP50"] > 20
    for name in ("bbox/AP", "bbox/AP50", "bbox/AP75", "alignment/top10_iou"):
        assert distributed[name] == pytest.approx(single_rank[name], rel=1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_train_two_ranks_bf16_micro_batches_sparse_labels_skips_no_iteration(method, runs):
    last = read_metrics(runs / f"sparse_{method}")[-1]
    assert last["iteration"] == 3
    assert "bbox/AP" in last
    assert "skipped_steps" not in last
    assert last["total_loss"] > 0


def test_resume_different_world_size_continues(runs, digits, tmp_path):
    directory = shutil.copytree(runs / "tood", tmp_path / "run")
    main(["train", *build_method_args("tood", digits, directory, *TWO_ITERS, FROZEN, "--resume", "train.max_iter=3")])
    assert load_run_checkpoint(directory)["iteration"] == 3
