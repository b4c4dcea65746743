"""The report as one HTML page with no scripts and no links. Jinja escapes all text that came from a spec."""

import math
from importlib import resources
from typing import Any

import jinja2

from compiler.tools.profile.tables import COLUMNS, cells, summary

_PALETTE = "#4269d0", "#efb118", "#ff725c", "#3ca951", "#a463f2", "#6cc5b0", "#ff8ab7", "#97bbf5", "#9c6b4e"
_MINOR = "#9498a0"
_TIMELINE_LINES = 8


def render_page(report: dict[str, Any]) -> str:
    kinds = dict.fromkeys(row["name"] for phase in report["phases"].values() for row in phase["kinds"])
    source = resources.files(__package__).joinpath("page.html.jinja").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(source)
    return template.render(
        report,
        colors=dict.fromkeys(kinds, _MINOR) | dict(zip(kinds, _PALETTE, strict=False)),
        columns=COLUMNS,
        cells=cells,
        summary=summary,
        timeline=_timeline,
        roofline=lambda rows: _roofline(rows, **report["limits"]),
    )


def _timeline(events: list[dict[str, Any]]) -> dict[str, Any]:
    """Wrapped over several lines, so that short kernels stay visible. Positions are shares of a line."""
    line = max(event["start"] + event["seconds"] for event in events) / _TIMELINE_LINES
    bars = []
    for event in events:
        start, end = event["start"] / line, (event["start"] + event["seconds"]) / line
        for row in range(int(start), min(math.ceil(end), _TIMELINE_LINES)):
            bars.append(event | {"row": row, "x": max(start - row, 0), "width": min(end, row + 1) - max(start, row)})
    return {"bars": bars, "starts": [row * line for row in range(_TIMELINE_LINES)]}


def _roofline(rows: list[dict[str, Any]], bytes_per_second: float, flops_per_second: float) -> dict[str, Any]:
    """On logarithmic axes, as shares of the plot."""
    top = math.ceil(math.log10(flops_per_second))
    across, up = range(-1, 5), range(top - 4, top + 1)

    def place(intensity: float, rate: float) -> tuple[float, float]:
        x, y = ((math.log10(value) - axis[0]) / (len(axis) - 1) for value, axis in ((intensity, across), (rate, up)))
        return min(max(x, 0), 1), min(max(y, 0), 1)

    corners = (
        max(10.0 ** across[0], 10.0 ** up[0] / bytes_per_second),
        flops_per_second / bytes_per_second,
        10.0 ** across[-1],
    )
    return {
        "roof": [place(corner, min(corner * bytes_per_second, flops_per_second)) for corner in corners],
        "points": [
            (row, *place(row["flops_per_second"] / row["bytes_per_second"], row["flops_per_second"]))
            for row in rows
            if row["flops_per_second"]
        ],
        "across": [f"{10.0**power:g}" for power in across],
        "up": [f"{10.0 ** (power - 12):g}" for power in up],
    }
