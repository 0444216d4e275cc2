"""Write the results table of a comparison to the log, as CSV and as HTML."""

import csv
import io
import logging
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from align_det.reports.run_report import write_page
from align_det.utils.file_io import write_text
from align_det.utils.text import format_table
from align_det.visualization.charts import draw_dot_chart

logger = logging.getLogger(__name__)

_COLUMNS = {
    "AP": "bbox/AP",
    "AP75": "bbox/AP75",
    "Rank correlation": "alignment/rank_correlation",
    "Top-10 IoU": "alignment/top10_iou",
    "Training min": "minutes",
    "Latency ms": "milliseconds",
    "Parameters M": "parameters",
}
_CHARTED_COLUMNS = ("AP", "AP75", "Rank correlation", "Top-10 IoU")


@dataclass(frozen=True)
class ComparisonRow:
    name: str
    runs: dict[int, dict[str, float]]  # the metrics of each finished run, by seed
    reports: dict[int, str]  # the relative URL of each run's report, by seed

    def get_values(self, column: str) -> list[float]:
        return [metrics[_COLUMNS[column]] for metrics in self.runs.values() if _COLUMNS[column] in metrics]

    def compute_mean_and_std(self, column: str) -> list[float]:
        """Return [mean, std] over the seeds, [mean] for one seed, or [] for none."""
        values = self.get_values(column)
        return [statistic(values) for statistic in [statistics.mean, statistics.stdev][: len(values)]]

    def format_cells(self) -> list[str]:
        stats = (self.compute_mean_and_std(column)[: 1 if column == "Parameters M" else 2] for column in _COLUMNS)
        return [self.name, str(len(self.runs)), *(" ± ".join(f"{x:.1f}" for x in pair) or "-" for pair in stats)]


def write_comparison(directory: Path, rows: Sequence[ComparisonRow], summary: str) -> None:
    headers, charts = ["Config", "Seeds", *_COLUMNS], {}
    for column in _CHARTED_COLUMNS:
        if values := {row.name: row.get_values(column) for row in rows if row.get_values(column)}:
            charts[column] = draw_dot_chart(values, column)
    context = {"title": directory.resolve().name, "summary": summary, "headers": headers, "charts": charts}
    write_page(directory / "comparison.html", "comparison.html", rows=rows, **context)
    write_text(directory / "comparison.csv", _format_csv(rows))
    table = format_table(headers, [row.format_cells() for row in rows])
    for line in ["", summary, *table.splitlines(), f"Wrote comparison.csv and comparison.html to {directory}."]:
        logger.info("%s", line)


def _format_csv(rows: Sequence[ComparisonRow]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["Config", "Seeds", *(column + suffix for column in _COLUMNS for suffix in ("", " SD"))])
    for row in rows:
        pairs = ([*(f"{x:.3f}" for x in row.compute_mean_and_std(column)), "", ""][:2] for column in _COLUMNS)
        name = "'" * row.name.lstrip().startswith(("=", "+", "-", "@")) + row.name  # prevents formula injection
        writer.writerow([name, len(row.runs), *(cell for pair in pairs for cell in pair)])
    return text.getvalue()
