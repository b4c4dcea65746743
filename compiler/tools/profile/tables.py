"""A report as tables for the terminal, whose cells the page shows too. It imports no JAX."""

import io
from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from compiler.quoting import visible

REPORT_FILE = "report.json"
RECORD = "model", "work", "options", "versions"
COLUMNS = "µs a step", "Share", "GB/s", "TFLOP/s", "Of limit"
GAIN_COLUMNS = "µs to gain", "Of the step", "Of limit"
_SLOWEST = 8


def cells(row: dict[str, Any]) -> list[str]:
    """The runtime's own work has no cost model, and so no rates."""
    rates = (
        f"{row['bytes_per_second'] / 1e9:,.1f}",
        f"{row['flops_per_second'] / 1e12:,.3f}",
        f"{row['share_of_limit']:.0%}",
    )
    return [f"{row['seconds'] * 1e6:,.1f}", f"{row['share']:.1%}", *(rates if row["share_of_limit"] else [""] * 3)]


def gains(phase: dict[str, Any]) -> list[list[str]]:
    rows = {row["name"]: row for row in phase["kinds"]}
    return [
        [
            name,
            f"{rows[name]['seconds_to_gain'] * 1e6:,.1f}",
            f"{rows[name]['seconds_to_gain'] / phase['seconds_per_step']:.1%}",
            cells(rows[name])[-1],
        ]
        for name in phase["gains"]
    ]


def idle_causes(phase: dict[str, Any]) -> list[list[str]]:
    return [[cause, f"{seconds * 1e6:,.1f}"] for cause, seconds in phase["idle"].items()]


def other_programs(report: dict[str, Any]) -> list[list[str]]:
    slowest = list(report.get("other_programs", {}).items())[:_SLOWEST]
    return [[name, f"{seconds * 1e6:,.1f}"] for name, seconds in slowest]


def memory(report: dict[str, Any]) -> list[list[str]]:
    kinds = {kind: size for kind, size in report["memory"]["kinds"].items() if size}
    sizes = kinds | {"all of these": sum(kinds.values())}
    if peak := report["memory"]["allocator_peak"]:
        sizes["the process's peak, loading included"] = peak
    return [[kind, f"{size / 1e6:,.1f}"] for kind, size in sizes.items()]


def record(report: dict[str, Any]) -> dict[str, str]:
    def listed(settings: dict[str, Any]) -> str:
        return ", ".join(f"{name}={value}" for name, value in settings.items() if value is not None)

    return {part.capitalize(): listed(report[part]) for part in RECORD}


def summary(phase: dict[str, Any]) -> str:
    return (
        f"{phase['steps']} step{'s' * (phase['steps'] != 1)}: "
        f"{phase['seconds_per_step'] * 1e3:.3f} ms of device time a step, "
        f"{phase['attributed']:.1%} of it in spec nodes, and {phase['idle_seconds_per_step'] * 1e3:.3f} ms idle."
    )


def as_text(report: dict[str, Any]) -> str:
    parts: list[str | Table] = [visible(f"{report['spec']} on {report['device']}")]
    for name, phase in report["phases"].items():
        parts.append(f"\n{name.capitalize()}, {summary(phase)}")
        parts.append(table("Most to gain", GAIN_COLUMNS, gains(phase)))
        for title, rows in ("All layers", phase["kinds"]), ("Slowest nodes", phase["equations"][:_SLOWEST]):
            parts.append(table(title, COLUMNS, [[row["name"], *cells(row)] for row in rows]))
        parts.append(table("Idle", ["µs a step"], idle_causes(phase)))
    if others := other_programs(report):
        parts.append(table("Other programs", ["µs in all"], others))
    parts.append(table("Peak memory", ["MB"], memory(report)))
    parts += (visible(f"{part}: {settings}") for part, settings in record(report).items())
    return render(parts)


def table(title: str, columns: Sequence[str], rows: list[list[str]]) -> Table:
    figures = [Column(name, justify="right") for name in columns]
    made = Table(Column(visible(title), overflow="fold"), *figures, box=box.SIMPLE_HEAD)
    for row in rows:
        made.add_row(*map(visible, row))
    return made


def render(parts: list[str | Table]) -> str:
    """Without markup, so that names from a spec stay as they are."""
    console = Console(file=(text := io.StringIO()), width=120, markup=False, emoji=False, highlight=False)
    for part in parts:
        console.print(part)
    return "\n".join(line.rstrip() for line in text.getvalue().rstrip().splitlines())
