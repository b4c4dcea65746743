"""Sets two reports side by side. It imports no JAX."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import BaseModel, FiniteFloat, ValidationError
from rich.table import Table

from compiler.errors import RequestError
from compiler.quoting import quote, visible
from compiler.tools.profile.tables import RECORD, REPORT_FILE, render, table
from compiler.weights.files import as_path

type Settings = dict[str, str | int | bool | None]


class _Row(BaseModel):
    name: str
    seconds: FiniteFloat


class _Phase(BaseModel):
    nodes: list[_Row] = []
    equations: list[_Row] | None = None


class _Report(BaseModel):
    """What `compare` needs of a report. Older ones lack the optional parts."""

    spec: str
    device: str
    phases: dict[str, _Phase]
    model: Settings | None = None
    work: Settings | None = None
    options: Settings | None = None
    versions: Settings | None = None


def compare(before: str | os.PathLike[str], after: str | os.PathLike[str]) -> str:
    """Two folders that `profile` wrote, node by node, with the largest changes first."""
    old, new = _read(as_path(before, "before", RequestError)), _read(as_path(after, "after", RequestError))
    parts: list[str | Table] = [visible(f"{old.spec} on {old.device}, then {new.spec} on {new.device}")]
    parts += (visible(f"Warning: {difference}.") for difference in _differences(old, new))
    for name in old.phases | new.phases:
        phases = [report.phases.get(name, _Phase(equations=[])) for report in (old, new)]
        have_equations = all(phase.equations is not None for phase in phases)
        finest = [(phase.equations or []) if have_equations else phase.nodes for phase in phases]
        over_layers = [[row.model_copy(update={"name": _any_layer(row.name)}) for row in rows] for rows in finest]
        parts.append(_changes(f"{name}: all layers", over_layers))
        parts.append(_changes(f"{name}: each node", [phase.nodes for phase in phases]))
    return render(parts)


def _differences(old: _Report, new: _Report) -> Iterator[str]:
    if old.spec != new.spec:
        yield "the specs differ"
    if old.device != new.device:
        yield "the devices differ"
    for side, report in ("first", old), ("second", new):
        if report.work is None:
            yield f"the {side} report does not record its work, options or versions, so they may differ"
    for part in RECORD:
        before, after = getattr(old, part), getattr(new, part)
        if before is None or after is None:
            continue
        for key in before | after:
            if before.get(key) != after.get(key):
                yield f"{part}.{key} was {quote(before.get(key))}, and is {quote(after.get(key))}"


def _changes(title: str, sides: Sequence[Sequence[_Row]]) -> Table:
    times = defaultdict[str, list[float]](lambda: [0.0, 0.0])
    for side, rows in enumerate(sides):
        for row in rows:
            times[row.name][side] += row.seconds * 1e6
    ordered = sorted(times.items(), key=lambda item: -abs(item[1][1] - item[1][0]))
    totals = "total", [sum(pair[side] for pair in times.values()) for side in (0, 1)]
    lines = [
        [name, f"{old:,.1f}", f"{new:,.1f}", f"{new - old:+,.1f}", f"{new / old - 1:+.1%}" if old else "new"]
        for name, (old, new) in (totals, *ordered)
    ]
    return table(title, ("Before, µs", "After, µs", "Change, µs", "Change"), lines)


def _any_layer(path: str) -> str:
    return re.sub(r"^layers\.\d+", "layers.*", path)


def _read(folder: Path) -> _Report:
    path = folder if folder.is_file() else folder / REPORT_FILE
    try:
        return _Report.model_validate(json.loads(path.read_bytes()))
    except OSError as error:
        cause = str(error.strerror)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "its top level"
        cause = f"{place} is {'missing' if first['type'] == 'missing' else quote(first['input'])}"
    except (ValueError, RecursionError) as error:
        cause = f"it is not JSON: {error}"
    raise RequestError(
        visible(f"{path} is not a profile's report ({cause}); give a folder that `specjit profile` wrote")
    )
