"""The parsers of the commands that take neither a config nor a model: `check` and `zoo`."""

import json
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

import align_det


def run_check(parser: ArgumentParser, argv: Sequence[str]) -> None:
    """Summarize a dataset, and list its problems."""
    parser.epilog = "The exit status is 1 if a problem would prevent training."
    add = parser.add_argument
    add("data", metavar="DATA", help="a dataset directory, an annotation file, or a Detectron2 DatasetCatalog name")
    add("--json", action="store_true", help="print the report as JSON")
    add("--draw", type=Path, metavar="DIR", help="draw some images of each split with their labels")
    add("--decode", action="store_true", help="decode every image, and not only the first 2,000 of each split")
    add("--background", action="append", metavar="DIR", help="a directory of images without objects")
    options = vars(parser.parse_args(argv))
    prints_json, draw_directory = options.pop("json", False), options.pop("draw", None)

    report = align_det.check(**options)
    print(json.dumps(report.as_data(), indent=2) if prints_json else report.as_text())
    for file in report.draw(draw_directory) if draw_directory else []:
        print(f"Drew {file}", file=sys.stderr if prints_json else sys.stdout)
    if not report.is_usable:
        sys.exit(1)


def run_zoo(parser: ArgumentParser, argv: Sequence[str]) -> None:
    """List the published weights, which work as zoo://CONFIG wherever a run does."""
    parser.parse_args(argv)
    rows = [("Name", "Published AP", "Split", "License", "Cached")]
    for model in align_det.zoo():
        cached = "yes" if model.is_cached else "no"
        rows.append((model.source, f"{model.ap:.1f}", model.benchmark.name, model.license, cached))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
