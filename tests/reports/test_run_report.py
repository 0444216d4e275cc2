import json
import re
import shutil
from base64 import b64decode
from html.parser import HTMLParser
from xml.etree import ElementTree

from align_det.cli import main
from align_det.evaluation.error_analysis import UNMATCHED, Analysis
from align_det.reports.run_report import write_report
from tests.training.runs import build_method_args, load_run_checkpoint


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.text, self.sources = set(), "", []
        self.feed(file.read_text())
        charts = [b64decode(source.partition(",")[2]) for source in self.sources if "svg" in source[:20]]
        self.charts = [" ".join(ElementTree.fromstring(chart).itertext()) for chart in charts]

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.text += text


def test_run_report_is_self_contained_and_describes_best_checkpoint(digits, tmp_path, capsys):
    arguments = build_method_args("tood", digits, tmp_path / "run")
    main(["train", *arguments])
    page, best = Page(tmp_path / "run/report.html"), load_run_checkpoint(tmp_path / "run", "model_best.pth")
    assert re.search(r"best_f1:  threshold 0\.\d\d .*Report: .*report\.html", capsys.readouterr().out, re.DOTALL)
    assert all(source.startswith("data:image/") for source in page.sources)
    assert any(source.startswith("data:image/jpeg") for source in page.sources)
    assert f"model_best.pth, after {best['iteration']} iterations, on 5 images" in page.text
    assert f"{best['metrics']['alignment/top10_iou']:.1f}mean IoU" in page.text
    assert all("from ATSSAssigner to TaskAlignedAssigner" in chart for chart in page.charts[:2])
    assert json.loads((tmp_path / "run/analysis.json").read_text())["metrics"] == best["metrics"]

    (tmp_path / "run/report.html").unlink()  # simulates a kill before the report was written
    main(["train", *arguments, "--resume"])
    assert Page(tmp_path / "run/report.html").text == page.text
    main(["evaluate", str(tmp_path / "run")])
    assert "Confusion matrix" in Page(tmp_path / "run/evaluation/val/report.html").text


def test_report_special_characters_are_escaped_and_classes_truncated(digits, tmp_path):
    classes = ["<script>alert(1)</script>", "$x^$ & _y", "_猫\x1b", *map(str, range(27))]
    file = shutil.copy(digits / "val/00000.jpg", tmp_path / "<img src=x>.jpg")
    image = {"width": 64, "height": 64, "labels": [[0, 1, 1, 9, 9]], "detections": [], "missed": 1, "false": 0}
    worst = [image | {"file_name": str(name)} for name in (file, tmp_path / "moved.jpg")]
    confusions = [(class_id, class_id, 2) for class_id in range(30)] + [(0, UNMATCHED, 1)]
    analysis = Analysis("<b>", 1, 0.3, classes, [3] * 30, [[0.5] * 101] * 30, confusions, worst)
    write_report(tmp_path / "report.html", "<i>", "{{ 7 * 7 }}", analysis, {})
    page = Page(tmp_path / "report.html")
    assert not page.tags & {"script", "i"}
    assert all(
        text in page.text for text in (*classes[:2], "_猫\\x1b", "{{ 7 * 7 }}", "<img src=x>.jpg", "(10 others)")
    )
    assert "moved.jpg" not in page.text
    assert all(text in page.charts[0] for text in ("$x^$ & _y", "_猫"))


STORED_ANALYSIS = {
    "origin": "val",
    "images": 2,
    "threshold": 0.3,
    "classes": ["cat", "dog"],
    "objects": [3, 4],
    "curves": [[0.5] * 101] * 2,
    "confusions": [[0, 1, 3]],
    "worst": [],
}


def test_analysis_stored_keys_round_trip():
    content = STORED_ANALYSIS | {"own_thresholds": {"dog": 0.6}, "by_threshold": {"dog": {"recall": [50.0]}}}
    assert Analysis.from_json(content).to_json() == content


def test_analysis_without_class_thresholds_uses_shared_threshold():
    assert Analysis.from_json(STORED_ANALYSIS).class_thresholds == [0.3, 0.3]
