"""The docs' snippets and commands run as they are written, and their links resolve."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from align_det import Detector
from align_det.cli import main
from tests.helpers import ROOT, get_error_message, make_random_problem
from tests.training.runs import load_run_checkpoint, run_training

PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("projects/*/README.md"))]
SHORT_RUN = ["--image-size", "64", "train.max_iter=1", "train.init_checkpoint=", "train.device=cpu"]


@pytest.fixture
def workspace(digits, tmp_path, monkeypatch):
    """Change to a directory with the files that the docs refer to."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(digits, "my_set")
    shutil.copy(digits / "val/00000.jpg", "photo.jpg")
    run_training("my_set", "runs/a", "train.max_iter=1")
    return tmp_path


def run_page(name):
    """Run the snippets, or save those that start with a file name. Training runs for one iteration."""
    names = {}
    for language, text in re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs" / name).read_text(), re.DOTALL):
        if file := re.match(r"# (\w+\.py)\n", text):
            Path(file[1]).write_text(text)
        elif language == "python":
            exec(text, names)
        for line in text.splitlines() if language == "sh" else []:
            arguments = shlex.split(line.removeprefix("align-det "))
            main(arguments + SHORT_RUN * (arguments[0] in ("train", "compare")))
    return names


def test_data_page_commands_run(workspace):
    for split in ("train", "val"):
        file = next((workspace / "my_set").rglob(f"*{split}*.json"))
        shutil.move(workspace / "my_set" / split, workspace / "my_set" / f"{split}2014")
        file.rename(file.with_name(file.name.replace(split, f"{split}2014")))
    run_page("data.md")
    assert (workspace / "output/labels/labels_train.jpg").is_file()
    assert "TimmBackbone" in (workspace / "output/best/config.yaml").read_text()


@pytest.mark.slow
def test_configs_page_commands_apply_overrides(workspace):
    run_page("configs.md")
    ota, tood, own = (
        load_run_checkpoint(workspace / "output" / x)["config"] for x in ("ota_fcos_R18", "tood_R18", "my_tood")
    )
    assert ota["optimizer"]["lr"] == 5e-4
    assert ota["model"]["assigner"]["fixed_k"] == 10
    assert tood["model"]["assigner"] == {"_target_": "align_det.assignment.OTAAssigner"}
    assert own["model"]["backbone"]["bottom_up"]["name"] == "efficientnet_b0"
    best, vit = (
        load_run_checkpoint(workspace / "output" / x)["config"]["model"]["backbone"]["bottom_up"]
        for x in ("best", "vit")
    )
    assert best["options"] == {"drop_path_rate": 0.1}
    assert vit["frozen"] is True


@pytest.mark.slow
def test_semi_supervised_page_commands_add_teacher(workspace):
    shutil.copytree(workspace / "my_set/train", workspace / "more_images")
    run_page("semi_supervised.md")
    models = [
        load_run_checkpoint(workspace / "output" / name)["config"]["model"] for name in ("best", "tood_R18", "tiny")
    ]
    assert [model["predict_with"] for model in models] == ["teacher", "teacher", "student"]
    assert models[1]["detector"]["head"]["num_convs"] == 2


@pytest.mark.slow
def test_tutorial_commands_write_outputs(workspace):
    shutil.copytree(workspace / "my_set/train", workspace / "more_images")
    run_page("tutorial.md")
    outputs = (
        "predictions/labels/annotations/instances_train.json",
        "audit/suspects.html",
        "deployed/photo_detections.jpg",
    )
    assert all((workspace / "output" / name).is_file() for name in outputs)


@pytest.mark.slow
def test_analysis_page_commands_write_outputs(workspace):
    run_page("analysis.md")
    assert "PAAAssigner,2," in (workspace / "output/comparison/comparison.csv").read_text()
    assert (workspace / "output/inspection/00000_alignment.png").is_file()


@pytest.mark.slow
def test_extending_page_modules_train_resume_predict_and_export(workspace):
    run_page("extending.md")
    assert "my_detector.py,1," in (workspace / "output/comparison/comparison.csv").read_text()
    assert all((workspace / name).is_file() for name in ("mine.onnx", "output/predictions/detections.json"))
    again = ["--config-file", "my_detector.py", "--data", "my_set", "train.output_dir=runs/mine", "--resume"]
    main(["train", *again, *SHORT_RUN, "train.max_iter=2"])
    assert load_run_checkpoint(workspace / "runs/mine")["iteration"] == 2
    assert "--trust" in get_error_message(Detector.load, "runs/mine")


def test_extending_page_cost_assigner_matches_each_object_to_topk_anchors():
    names = {}
    exec(re.search(r"# cost_assigner.py\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)[1], names)
    predictions, targets = make_random_problem(seed=0, counts=[1, 0])
    assignment = names["TopKCostAssigner"](topk=5)(predictions, targets)
    assert assignment.positive.sum(1).tolist() == [5, 0]
    assert (assignment.quality[assignment.positive] > 0.1).all()
    assert not assignment.quality[~assignment.positive].any()


def test_inference_page_commands_write_outputs(workspace):
    run_page("inference.md")
    outputs = "drawn.jpg", "output/predictions/photo_detections.jpg", "runs/a/evaluation/val/coco_results.json"
    assert all((workspace / name).is_file() for name in outputs)


def test_detectron2_page_snippets_train_and_evaluate(workspace):
    names = run_page("detectron2.md")
    assert names["trainer"].iter == 3
    assert names["model"].assigner.switch.passed
    assert names["results"]["bbox"]["AP"] >= 0
    assert (workspace / "visualization.png").is_file()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_page_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]
