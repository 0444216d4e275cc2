import csv
import json
import shutil
import statistics

import pytest

from align_det.cli import main
from align_det.training.hooks import EvalHook
from tests.training.runs import SMALL_RUN_ARGS, assert_same_run, load_run_checkpoint, read_metrics

pytestmark = pytest.mark.slow

SHARED_ARGS = [x for x in SMALL_RUN_ARGS[2:] if not x.startswith("train.max_iter")]
ATSS = "demo model.assigner._target_=align_det.assignment.ATSSAssigner"


def run_compare(data, output, *extra):
    main(["compare", "--data", str(data), "--output", str(output), *SHARED_ARGS, *extra])
    return list(csv.DictReader((output / "comparison.csv").open()))


@pytest.fixture(scope="module")
def finished(digits, tmp_path_factory):
    output = tmp_path_factory.mktemp("compare")
    return output, run_compare(digits, output, "demo train.max_iter=6", ATSS, "--seeds", "2")


def test_compare_two_seeds_reports_mean_and_standard_deviation(finished):
    output, rows = finished
    assert [(row["Config"], row["Seeds"]) for row in rows] == [("demo train.max_iter=6", "2"), (ATSS, "2")]
    runs = sorted(output.glob("*/seed_*"))
    assert [load_run_checkpoint(run)["iteration"] for run in runs] == [6] * 4  # the first config's budget
    atss_runs = [run for run in runs if "ATSS" in load_run_checkpoint(run)["config"]["model"]["assigner"]["_target_"]]
    values = [read_metrics(run)[-1]["alignment/top10_iou"] for run in atss_runs]
    assert values[0] != values[1]
    reported = [float(rows[1][name]) for name in ("Top-10 IoU", "Top-10 IoU SD")]
    assert reported == pytest.approx([statistics.mean(values), statistics.stdev(values)], abs=1e-3)
    assert all(float(rows[0][name]) > 0 for name in ("Training min", "Latency ms", "Parameters M"))
    assert f'href="{atss_runs[1].relative_to(output)}/report.html"' in (output / "comparison.html").read_text()


def test_compare_after_interrupt_resumes(finished, digits, tmp_path, monkeypatch):
    evaluate, arguments = EvalHook.evaluate, ["demo train.max_iter=6", "--seeds", "2"]

    def evaluate_or_interrupt(hook, num_iterations):
        if hook.trainer.cfg.train.seed == 1:
            raise KeyboardInterrupt
        evaluate(hook, num_iterations)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(EvalHook, "evaluate", evaluate_or_interrupt)
        run_compare(digits, tmp_path, *arguments)
    (first,) = tmp_path.glob("*/seed_0/log.txt")
    log = first.read_text()
    assert run_compare(digits, tmp_path, *arguments)[0]["Top-10 IoU"] == finished[1][0]["Top-10 IoU"]
    assert first.read_text() == log
    second = first.parent.with_name("seed_1")
    assert "Resuming from" in (second / "log.txt").read_text()
    assert_same_run(second, finished[0] / second.relative_to(tmp_path))


def test_compare_changed_settings_or_labels_raises_user_error(digits, tmp_path):
    data, output = shutil.copytree(digits, tmp_path / "data"), tmp_path / "output"
    run_compare(data, output, "demo", "--epochs", "0.25")
    with pytest.raises(SystemExit, match=r"another comparison: train\.epochs was 0\.25 and is now 1"):
        run_compare(data, output, "demo", "--epochs", "1")
    file = next(data.rglob("*train*.json"))
    file.write_text(json.dumps((content := json.loads(file.read_text())) | {"annotations": content["annotations"][1:]}))
    with pytest.raises(SystemExit, match="labels have changed"):
        run_compare(data, output, "demo", "--epochs", "0.25")


def test_compare_failed_run_keeps_other_rows(digits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "=1+1.py").write_text("from align_det import get_config\nglobals().update(get_config('demo'))\n")
    with pytest.raises(SystemExit, match="1 of the runs failed"):
        run_compare(digits, tmp_path / "out", "demo train.init_checkpoint=absent.pth", "=1+1.py", "--epochs", "0.25")
    rows = list(csv.DictReader((tmp_path / "out/comparison.csv").open()))
    assert [(row["Seeds"], row["AP SD"]) for row in rows] == [("0", ""), ("1", "")]
    assert rows[1]["Config"] == "'=1+1.py"


def test_compare_recipe_scaled_to_dataset_trains_as_long_as_train(digits, tmp_path):
    """The recipe's 2 iterations are for 56 images, so the 14 images here get 1, which is rounded up to 50."""
    recipe = "train.max_iter=${derivable:2}", "train.recipe={dataset_size: 56, device: cpu, batch_size: 4}"
    (tmp_path / "scaled.py").write_text(
        "from align_det import get_config\n"
        "from align_det.config import apply_overrides\n"
        "_cfg = get_config('demo')\n"
        f"apply_overrides(_cfg, {recipe!r})\n"
        "globals().update(_cfg)\n"
    )
    config, no_periodic_hooks = str(tmp_path / "scaled.py"), ("train.eval_period=0", "train.checkpointer.period=0")
    main(
        [
            "train",
            "--config-file",
            config,
            "--data",
            str(digits),
            *SHARED_ARGS,
            *no_periodic_hooks,
            f"train.output_dir={tmp_path}/a",
        ]
    )
    run_compare(digits, tmp_path / "compared", config, *no_periodic_hooks)
    (compared,) = (tmp_path / "compared").glob("*/seed_0")
    assert load_run_checkpoint(compared)["iteration"] == load_run_checkpoint(tmp_path / "a")["iteration"] == 50


def test_compare_unversioned_request_keeps_finished_runs(finished, digits, tmp_path):
    output = shutil.copytree(finished[0], tmp_path / "output")
    for file in output.glob("*/request.json"):
        request = json.loads(file.read_text())
        assert request["config"].pop("format_version") == 3
        file.write_text(json.dumps(request))
    assert run_compare(digits, output, "demo train.max_iter=6", "--seeds", "2")[0]["AP"] == finished[1][0]["AP"]


def test_compare_misspelled_config_fails_before_training(digits, tmp_path):
    with pytest.raises(SystemExit, match="Did you mean finetune/tood_R18"):
        run_compare(digits, tmp_path / "out", "demo", "finetune/tod_R18")
    assert not (tmp_path / "out").exists()
