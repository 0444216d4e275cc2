"""Text formatting for messages, tables and overrides, and handling of a closed stdout."""

import json
import os
import re
import sys
from collections.abc import Iterable
from itertools import zip_longest
from typing import Any


def format_truncated_list(items: Iterable[object], limit: int = 4) -> str:
    """Join the first `limit` items, as in "a, b, c, d and 7 more"."""
    names = [str(item) for item in items]
    suffix = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + suffix


def escape_control_chars(text: str) -> str:
    """Escape control characters and surrogates, so that a file or class name cannot inject terminal sequences."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def quote_override(path: str) -> str:
    """Quote `path` so that a config override parses it as a literal string."""
    return json.dumps(path.replace("${", r"\${"), ensure_ascii=False)


def format_table(headers: list[str], rows: list[list[Any]]) -> str:
    cells = [[escape_control_chars(str(cell)) for cell in row] for row in [headers, *rows]]
    widths = [max(map(len, column)) for column in zip_longest(*cells, fillvalue="")]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def discard_stdout() -> None:
    """Redirect stdout to the null device after a BrokenPipeError, so that no later write or flush raises."""
    null_fd = os.open(os.devnull, os.O_WRONLY)
    pipe_stat = os.fstat(sys.stdout.fileno())
    for stream in (sys.stderr, sys.stdout):
        if os.path.samestat(os.fstat(stream.fileno()), pipe_stat):  # with 2>&1, stderr is the same pipe
            os.dup2(null_fd, stream.fileno())
    os.close(null_fd)
