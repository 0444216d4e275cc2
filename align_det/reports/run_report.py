"""The report of a run or an evaluation, as a self-contained HTML page without scripts or network access."""

import io
import json
import time
from base64 import b64encode
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from align_det.checkpoint import RunDirectory
from align_det.data.image_io import ImageReadError, read_record
from align_det.evaluation import error_analysis
from align_det.evaluation.error_analysis import RECALLS, THRESHOLDS, UNMATCHED, Analysis, ErrorAnalysis
from align_det.utils.file_io import write_text
from align_det.utils.logger import is_minor_metric
from align_det.utils.text import escape_control_chars
from align_det.visualization.boxes import OUTCOME_COLORS, MatchOverlays, draw_overlays
from align_det.visualization.charts import Curve, draw_line_chart

_MAX_PR_CURVES, _MAX_THRESHOLD_PLOTS, _MAX_MATRIX_CLASSES = 10, 24, 20
_REFRESH_INTERVAL_SECONDS = 60


@dataclass
class RunReport:
    """Report on a run's best checkpoint. The analysis is saved in the run directory, so that it survives a resume."""

    run: RunDirectory
    evaluator: ErrorAnalysis
    phase_changes: Sequence[tuple[int, str]]
    written_at: float = field(default_factory=time.monotonic)

    def save_analysis(self, num_iters: int, metrics: dict[str, float]) -> None:
        assert self.evaluator.result is not None
        content = {"steps": num_iters, "metrics": metrics} | self.evaluator.result.to_json()
        write_text(self.run.analysis_file, json.dumps(content))

    def refresh(self) -> None:
        if time.monotonic() > self.written_at + _REFRESH_INTERVAL_SECONDS:
            self.write()

    def write(self) -> None:
        analysis, metrics, weights = None, {}, ""
        with suppress(FileNotFoundError, ValueError):  # without an analysis, the page has only the training curves
            stored = json.loads(self.run.analysis_file.read_text())
            metrics, weights = stored["metrics"], f"{self.run.best_checkpoint.name}, after {stored['steps']} iterations"
            analysis = Analysis.from_json(stored)
        charts = _draw_training_charts(self.run.read_metrics(), self.phase_changes)
        title = "/".join(self.run.path.resolve().parts[1:][-2:])
        write_report(self.run.report_file, title, weights, analysis, metrics, charts)
        self.written_at = time.monotonic()


def write_report(
    file: Path, title: str, weights: str, analysis: Analysis | None, metrics: dict[str, float], charts: Sequence = ()
) -> None:
    """Write the report on the checkpoint that `weights` describes.

    `analysis` and `metrics` come from one evaluation, if there was any. `charts` are (title, SVG bytes) pairs.
    """
    context = {} if analysis is None else _build_analysis_context(analysis)
    write_page(
        file, "run.html", title=title, weights=weights, analysis=analysis, metrics=metrics, charts=charts, **context
    )


def write_page(file: Path, template: str, **context: Any) -> None:
    """Render `template`, a file name in templates/, to `file`. Strings in `context` are escaped."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: escape_control_chars(value) if type(value) is str else value,
        trim_blocks=True,
    )
    environment.filters["data_uri"] = lambda data, subtype: f"data:image/{subtype};base64,{b64encode(data).decode()}"
    write_text(file, environment.get_template(template).render(context))


def encode_jpeg(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=80, subsampling=0)  # chroma subsampling would fade thin box outlines
    return buffer.getvalue()


def _get_curve(rows: Sequence[dict[str, float]], name: str) -> Curve:
    return [row["iteration"] + 1 for row in rows if name in row], [row[name] for row in rows if name in row]


def _draw_training_charts(rows: list[dict[str, float]], vlines: Sequence[tuple[int, str]]) -> list[tuple[str, bytes]]:
    names = dict.fromkeys(name for row in rows for name in row)
    losses = [name for name in names if "loss" in name and not is_minor_metric(name) and "_level" not in name]
    aps = [name for name in names if name.endswith(("/AP", "bbox/AP50", "bbox/AP75"))]
    axes = {"xlabel": "Iteration", "xlim": (0, None), "ylim": (0, None)}
    return [
        (title, draw_line_chart({key.removeprefix("bbox/"): _get_curve(rows, key) for key in keys}, vlines, **axes))
        for title, keys in [("Loss", sorted(losses, key=lambda x: x != "total_loss")), ("Validation AP", aps)]
    ]


def _build_analysis_context(analysis: Analysis) -> dict[str, Any]:
    def sort_by_frequency(class_ids: Iterable[int]) -> list[int]:
        return sorted(class_ids, key=lambda class_id: (-analysis.num_gt_per_class[class_id], class_id))

    class_ids = sort_by_frequency(class_id for class_id, num_gt in enumerate(analysis.num_gt_per_class) if num_gt)
    pr_curves = {analysis.classes[i]: (list(RECALLS), analysis.pr_curves[i]) for i in class_ids[:_MAX_PR_CURVES]}
    tp_counts, pred_counts = Counter[int](), Counter[int]()
    for gt_class, pred_class, count in analysis.confusions:
        if pred_class != UNMATCHED:
            pred_counts[pred_class] += count
        if pred_class == gt_class:
            tp_counts[pred_class] += count
    plotted_ids = class_ids[:_MAX_THRESHOLD_PLOTS] if analysis.threshold_curves else []
    worst_images = [_draw_errors(image, analysis.classes) for image in analysis.worst_images]
    return {
        "pr_chart": draw_line_chart(pr_curves, xlabel="Recall", ylabel="Precision", xlim=(0, 1), ylim=(0, 1.02)),
        "class_ids": class_ids,
        "tp_counts": tp_counts,
        "pred_counts": pred_counts,
        "thresholds": analysis.class_thresholds,
        "min_objects": error_analysis.MIN_OBJECTS,
        "plots": {class_id: _build_threshold_plot(analysis, class_id) for class_id in plotted_ids},
        "matrix": _build_confusion_matrix(analysis, sort_by_frequency({*class_ids, *pred_counts})),
        "colors": OUTCOME_COLORS,
        "worst_images": [image for image in worst_images if image],
    }


def _build_threshold_plot(analysis: Analysis, class_id: int) -> dict[str, str]:
    """Return a class's precision and recall as SVG polyline points in a 100 x 100 square, with y pointing down."""
    curves = analysis.threshold_curves[analysis.classes[class_id]]
    # Above the highest true positive's score there may be no detections, and then precision is undefined.
    lengths = {"precision": sum(recall > 0 for recall in curves["recall"]), "recall": len(THRESHOLDS)}
    return {
        name: " ".join(f"{100 * x:.0f},{100 - y:.1f}" for x, y in zip(THRESHOLDS[:length], curves[name], strict=False))
        for name, length in lengths.items()
    }


def _build_confusion_matrix(analysis: Analysis, class_ids: list[int]) -> dict[str, Any]:
    """Give the first `class_ids` a row each, then merge any others into one row. The last row is UNMATCHED."""
    indices = {class_id: min(index, _MAX_MATRIX_CLASSES) for index, class_id in enumerate(class_ids)}
    names = [analysis.classes[class_id] for class_id in class_ids[:_MAX_MATRIX_CLASSES]]
    if len(class_ids) > len(names):
        names.append(f"({len(class_ids) - len(names)} others)")
    counts = [[0] * (len(names) + 1) for _ in range(len(names) + 1)]
    for gt_class, pred_class, count in analysis.confusions:
        counts[indices.get(gt_class, -1)][indices.get(pred_class, -1)] += count
    return {"names": names, "counts": counts}


def _draw_errors(image: dict[str, Any], classes: list[str]) -> dict[str, Any] | None:
    try:
        pixels = read_record(image)
    except ImageReadError:  # the file has moved since the evaluation
        return None
    matches = error_analysis.match_stored_image(image)
    overlays = MatchOverlays.from_matches(image["labels"], image["detections"], matches, classes)
    return {
        "name": Path(image["file_name"]).name,
        "counts": overlays.counts,
        "with_labels": encode_jpeg(draw_overlays(pixels, overlays.labels, 640)),
        "with_detections": encode_jpeg(draw_overlays(pixels, overlays.detections, 640)),
    }
