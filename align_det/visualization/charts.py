"""Render charts as SVG."""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib

from align_det.utils.text import escape_control_chars

Curve = tuple[Sequence[float], Sequence[float]]  # x, y
_STYLE: Any = {
    "text.parse_math": False,  # a class name may contain "$"
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
}


def draw_line_chart(curves: Mapping[str, Curve], vlines: Sequence[tuple[float, str]] = (), **axes_kwargs: Any) -> bytes:
    """Plot `curves` by legend name, with a vertical line at each (x, caption). `axes_kwargs` go to `Axes.set`."""
    svg = io.BytesIO()
    with _render_axes(svg, 3.4) as axes:
        lines = [axes.plot(x, y, marker="o" if len(x) < 20 else None, markersize=3)[0] for x, y in curves.values()]
        for position, caption in vlines:
            axes.axvline(position, color="gray", linestyle="--", linewidth=1)
            anchor = {"xycoords": ("data", "axes fraction"), "xytext": (3, 0), "textcoords": "offset points"}
            axes.annotate(caption, (position, 1), **anchor, rotation=90, va="top", color="dimgray", size=7)
        axes.set(**axes_kwargs)
        if lines:
            axes.legend(lines, list(map(_truncate_name, curves)), loc="upper left", bbox_to_anchor=(1, 1), fontsize=8)
    return svg.getvalue()


def draw_dot_chart(rows: Mapping[str, Sequence[float]], label: str) -> bytes:
    """Plot one row per name, with a dot for each value and a bar at their mean."""
    svg = io.BytesIO()
    with _render_axes(svg, 0.8 + 0.3 * len(rows)) as axes:
        for row, values in enumerate(rows.values()):
            axes.plot(values, [-row] * len(values), "o", color="tab:blue", alpha=0.6)
            axes.plot(sum(values) / len(values), -row, "|", color="black", markersize=13)
        axes.set_yticks(range(0, -len(rows), -1), [_truncate_name(name, 44) for name in rows])
        axes.set(xlabel=label, ylim=(0.4 - len(rows), 0.6))
    return svg.getvalue()


@contextmanager
def _render_axes(svg: io.BytesIO, height: float) -> Iterator[Any]:
    from matplotlib.figure import Figure  # slow to import

    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser renders the text, with its own fonts
        figure = Figure((6.4, height), layout="constrained")
        yield figure.subplots()
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))


def _truncate_name(name: str, max_length: int = 22) -> str:
    name = escape_control_chars(name)
    return name if len(name) <= max_length else f"{name[: max_length // 2]}…{name[1 - max_length // 2 :]}"
