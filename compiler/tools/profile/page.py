"""The report as one HTML page that loads nothing. Jinja escapes all text that came from a spec."""

import base64
import hashlib
import math
import zlib
from importlib import resources
from typing import Any

import jinja2

from compiler.tools.profile import tables

_COLOR_SEED = 7098
"""It keeps the colours of a usual decoder's nodes far apart."""


def render_page(report: dict[str, Any]) -> str:
    files = resources.files(__package__)
    source, script = (files.joinpath(name).read_text(encoding="utf-8") for name in ("page.html.jinja", "zoom.js"))
    template = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(source)
    return template.render(
        report,
        report=report,
        tables=tables,
        color=color,
        roofline=lambda rows: _roofline(rows, **report["limits"]),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def color(name: str) -> str:
    """It follows from the name alone, so a node has the same one in every report. The runtime's own work is grey."""
    lightness, hue = divmod(zlib.crc32(name.encode(), _COLOR_SEED) % (3 * 360), 360)
    return f"oklch({66 + 8 * lightness}% {0 if name.startswith('(') else 0.14} {hue})"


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
