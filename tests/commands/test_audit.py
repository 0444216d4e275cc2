"""`align-det audit` on a tiny run: its files, its page, the labels that it reads, and its folds."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import align_det
from align_det.commands import audit as auditing
from align_det.data import load_split
from align_det.evaluation.label_issues import KINDS, LabeledBox, Suspect
from align_det.reports.audit import write_audit_page
from benchmarks.corrupt_labels import corrupt
from tests.commands.helpers import get_cli_error, read_json, run_cli
from tests.reports.test_run_report import Page
from tests.training.runs import load_run_checkpoint, run_training

NAMES = ["<script>alert(1)</script>", "</style>{{ 7 * 7 }}", '"><b>\x1b']


@pytest.fixture(scope="module")
def run(digits, tmp_path_factory):
    return run_training(digits, tmp_path_factory.mktemp("audit") / "run", "train.max_iter=2")


@pytest.fixture
def get_audited_files(monkeypatch):
    """Return a function that lists the images of the latest audit."""
    splits, find = [], auditing.find_suspects
    monkeypatch.setattr(
        auditing, "find_suspects", lambda split, detections: splits.append(split) or find(split, detections)
    )
    return lambda: sorted(Path(*Path(record["file_name"]).parts[-2:]) for record in splits.pop().records)


def list_images(directory):
    return sorted(file.relative_to(directory.parent) for file in directory.iterdir())


def test_audit_corrupted_labels_writes_sorted_suspects_and_page(run, digits, tmp_path):
    data = shutil.copytree(digits, tmp_path / "data")
    labels, mistakes = corrupt(read_json(data / "train.json"), seed=0, fraction=0.12)
    (data / "train.json").write_text(json.dumps(labels))
    run_cli("audit", run, "--data", data, "--output", tmp_path / "out")

    suspects = read_json(tmp_path / "out/suspects.json")
    assert [x["score"] for x in suspects] == sorted((x["score"] for x in suspects), reverse=True)
    # Only a duplicate can be detected with an untrained model.
    (duplicate,), (suspect,) = ([x for x in listed if x["kind"] == "duplicate"] for listed in (mistakes, suspects))
    assert suspect.keys() == {"file_name", "kind", "score", "category_name", "bbox", "suggestion"}
    assert suspect["file_name"] == str(data / "train" / duplicate["file_name"])
    assert suspect["suggestion"] is None
    assert suspect["bbox"] in (pytest.approx(duplicate[key]["bbox"]) for key in ("label", "truth"))
    page = Page(tmp_path / "out/suspects.html")
    assert "Duplicate (1)" in page.text
    assert [source[:15] for source in page.sources] == ["data:image/jpeg"] * len(suspects)


def test_audit_split_option_or_default_selects_images(run, digits, get_audited_files, tmp_path):
    align_det.audit(run, output=tmp_path)
    assert get_audited_files() == list_images(digits / "train")
    align_det.audit(run, output=tmp_path, split="val")
    assert get_audited_files() == list_images(digits / "val")
    for name, other in [("train", "val"), ("val", "train")]:
        single_split = shutil.copytree(digits, tmp_path / f"only_{name}", ignore=shutil.ignore_patterns(f"{other}*"))
        align_det.audit(run, single_split, output=tmp_path)
        assert get_audited_files() == list_images(digits / name)

    (single_split / "val.json").write_text(json.dumps(read_json(single_split / "val.json") | {"annotations": []}))
    assert "no labels to audit" in get_cli_error("audit", run, "--data", single_split, "--output", tmp_path / "none")


def test_audit_folds_predict_only_on_holdout_and_are_reused(run, digits, tmp_path, monkeypatch, capsys):
    files_by_run, detect = {}, auditing._predict_split

    def record_and_predict(split, detector):
        files_by_run[Path(detector.trained.origin).parent] = {record["file_name"] for record in split.records}
        return detect(split, detector)

    monkeypatch.setattr(auditing, "_predict_split", record_and_predict)
    run_cli("audit", run, "--folds", 2, "--output", tmp_path)
    all_files = {str(file) for file in (digits / "train").iterdir()}
    assert len(files_by_run) == 2
    assert set.union(*files_by_run.values()) == all_files
    for directory, files in files_by_run.items():
        checkpoint = load_run_checkpoint(directory)
        trained_on = load_split(checkpoint["config"]["dataloader"]["source"], "train").records
        assert {record["file_name"] for record in trained_on} == all_files - files
        assert checkpoint["iteration"] == 1

    capsys.readouterr()
    run_cli("audit", run, "--folds", 2, "--output", tmp_path)
    assert "Training" not in capsys.readouterr().out


def test_audit_one_fold_raises_user_error(run, tmp_path):
    assert "--folds is 1" in get_cli_error("audit", run, "--folds", 1, "--output", tmp_path)


@pytest.mark.parametrize("node", [{"_target_": "builtins.dict"}, "${oc.create:{}}"])
def test_audit_folds_untrusted_target_raises_user_error(node, run, tmp_path):
    content = load_run_checkpoint(run)
    content["config"]["lr_multiplier"] = node
    torch.save(content, tmp_path / "model.pth")
    assert "pass --trust" in get_cli_error("audit", tmp_path / "model.pth", "--folds", 2, "--output", tmp_path)


@pytest.fixture
def page_file(digits, tmp_path):
    """Write a page with two suspects of each kind in classes 0 and 1. A wrong_class suspect suggests class 2."""
    split, box = load_split(str(digits), "val"), [0, 2, 30, 40]
    split.records[0]["file_name"] = str(shutil.copy(split.records[0]["file_name"], tmp_path / '<i>".jpg'))
    split = type(split)("<b>", (*NAMES, *split.classes[3:]), split.records)
    suspects = []
    for kind, class_id in ((kind, class_id) for kind in KINDS for class_id in (0, 1)):
        label = None if kind == "missing" else LabeledBox(class_id, box)
        suggestion = LabeledBox(2 if kind == "wrong_class" else class_id, box)
        suspects.append(Suspect(0, kind, 0.5, label, None if kind in ("spurious", "duplicate") else suggestion))
    write_audit_page(tmp_path / "suspects.html", suspects, split, "<i>")
    return tmp_path / "suspects.html"


def test_audit_page_markup_in_names_is_escaped(page_file):
    page = Page(page_file)
    assert not page.tags & {"script", "i"}
    assert all(text in page.text for text in (*NAMES[:2], '"><b>\\x1b', '<i>".jpg'))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_audit_page_filters_in_browser_hide_cards(page_file, tmp_path):
    """The page forbids scripts, so a copy without its content security policy sets the filters and counts cards."""
    choices = [[], ["missing"], ["class1"], ["class2"], ["spurious", "class0"], ["spurious", "class2"]]
    script = f"""<script>document.title = {json.dumps(choices)}.map(names => {{
        document.forms[0].reset();
        for (const name of names) document.getElementById("only-" + name).selected = true;
        return [...document.querySelectorAll(".card")].filter(card => card.offsetHeight).length;
    }})</script>"""
    (tmp_path / "copy.html").write_text(page_file.read_text().replace("Content-Security-Policy", "none") + script)
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-background-networking",
        "--disable-component-update",
        "--dump-dom",
    ]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    arguments = ["chromium", *flags, f"--user-data-dir={tmp_path / 'profile'}", (tmp_path / "copy.html").as_uri()]
    assert "<title>10,2,5,2,1,0</title>" in subprocess.run(arguments, capture_output=True, text=True, timeout=60).stdout
