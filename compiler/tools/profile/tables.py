"""A report, or two side by side, as tables for the terminal. It imports no JAX."""

import io
import json
import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from pydantic import BaseModel, FiniteFloat
from rich import box
from rich.console import Console
from rich.table import Column, Table

from compiler.errors import RequestError
from compiler.quoting import visible

REPORT_FILE = "report.json"
COLUMNS = "µs a step", "Share", "GB/s", "TFLOP/s", "Of limit"
_SLOWEST = 12


def cells(row: dict[str, Any]) -> list[str]:
    """The runtime's own work has no cost model, and so no rates."""
    rates = (
        f"{row['bytes_per_second'] / 1e9:,.1f}",
        f"{row['flops_per_second'] / 1e12:,.3f}",
        f"{row['share_of_limit']:.0%}",
    )
    return [f"{row['seconds'] * 1e6:,.1f}", f"{row['share']:.1%}", *(rates if row["share_of_limit"] else [""] * 3)]


def summary(phase: dict[str, Any]) -> str:
    return (
        f"{phase['steps']} step{'s' * (phase['steps'] != 1)}: "
        f"{phase['seconds_per_step'] * 1e3:.3f} ms of device time a step, "
        f"{phase['attributed']:.1%} of it in spec nodes, and {phase['idle_seconds_per_step'] * 1e3:.3f} ms idle."
    )


def as_text(report: dict[str, Any]) -> str:
    parts: list[str | Table] = [_heading(report)]
    for name, phase in report["phases"].items():
        parts.append(f"\n{name.capitalize()}, {summary(phase)}")
        for title, rows in (("Kind of op", phase["kinds"]), ("Slowest nodes", phase["nodes"][:_SLOWEST])):
            parts.append(_table(title, COLUMNS, [[row["name"], *cells(row)] for row in rows]))
    return _render(parts)


def compare(before: str | os.PathLike[str], after: str | os.PathLike[str]) -> str:
    """Two folders that `profile` wrote, node by node, with the largest changes first."""
    old, new = _read(Path(before)), _read(Path(after))
    parts: list[str | Table] = [f"{_heading(old)}, then {_heading(new)}"]
    for name in old["phases"] | new["phases"]:
        sides = [report["phases"].get(name, {}).get("nodes", []) for report in (old, new)]
        for title, label in ((f"{name}: all layers", _any_layer), (f"{name}: each node", str)):
            times = defaultdict[str, list[float]](lambda: [0.0, 0.0])
            for side, rows in enumerate(sides):
                for row in rows:
                    times[label(row["name"])][side] += row["seconds"] * 1e6
            ordered = sorted(times.items(), key=lambda item: -abs(item[1][1] - item[1][0]))
            totals = "total", [sum(pair[side] for pair in times.values()) for side in (0, 1)]
            lines = [[node, f"{a:,.1f}", f"{b:,.1f}", f"{b - a:+,.1f}"] for node, (a, b) in (totals, *ordered)]
            parts.append(_table(title, ("Before, µs", "After, µs", "Change"), lines))
    return _render(parts)


def _heading(report: dict[str, Any]) -> str:
    return visible(f"{report['spec']} on {report['device']}")


def _any_layer(path: str) -> str:
    return re.sub(r"^layers\.\d+", "layers.*", path)


class _NodeTime(BaseModel):
    name: str
    seconds: FiniteFloat


class _Phase(BaseModel):
    nodes: list[_NodeTime] = []


class _Report(BaseModel):
    """What `compare` needs of a report."""

    spec: str
    device: str
    phases: dict[str, _Phase]


def _read(folder: Path) -> dict[str, Any]:
    path = folder if os.path.isfile(folder) else folder / REPORT_FILE  # noqa: PTH113  Never raises, for any name.
    try:
        return _Report.model_validate(json.loads(path.read_bytes())).model_dump()
    except (OSError, ValueError, RecursionError):
        raise RequestError(
            f"{visible(str(path))} is not a profile's report; give a folder that `specjit profile` wrote"
        ) from None


def _table(title: str, columns: tuple[str, ...], rows: list[list[str]]) -> Table:
    figures = [Column(name, justify="right") for name in columns]
    table = Table(Column(visible(title), overflow="fold"), *figures, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*map(visible, row))
    return table


def _render(parts: list[str | Table]) -> str:
    """Without markup, so that names from a spec stay as they are."""
    console = Console(file=(text := io.StringIO()), width=120, markup=False, emoji=False, highlight=False)
    for part in parts:
        console.print(part)
    return "\n".join(line.rstrip() for line in text.getvalue().rstrip().splitlines())
