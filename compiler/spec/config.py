"""Reads a checkpoint's `config.json`."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from compiler.errors import SpecError
from compiler.spec.document import read_text
from compiler.spec.faults import Place, show


@dataclass(frozen=True)
class Config:
    path: Path
    values: dict[str, Any]
    """The top-level fields, overlaid with those under `text_config`. `outer_config` then holds the former."""
    text: str

    def place_of(self, key: str) -> Place | None:
        """Where a field of that name is written, at any depth."""
        found = re.search(rf'"{re.escape(key)}"\s*:', self.text)
        return _place(self.path, self.text, found.start()) if found else None


def read_config(path: Path) -> Config:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for key, value in pairs:
            if key in fields and fields[key] != value:
                raise SpecError(f"{path}: `{key}` is set twice, to {show(fields[key])} and {show(value)}; keep one")
            fields[key] = value
        return fields

    text = read_text(path)
    try:
        values = json.loads(text, object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        message = f"not valid JSON: {error.msg}; JSON takes one object, with no comments or trailing commas"
        raise SpecError(_place(path, text, error.pos).describe(message)) from None
    except (RecursionError, ValueError):
        raise SpecError(f"{path}: nested too deeply or holds an enormous number; is this the right file?") from None
    if not isinstance(values, dict):
        raise SpecError(f"{path}: expected a JSON object, not {show(values)}")
    nested = values.get("text_config") or {}
    if not isinstance(nested, dict):
        raise SpecError(f"{path}: `text_config` must be an object, not {show(nested)}")
    return Config(path, values | nested | ({"outer_config": values} if nested else {}), text)


def _place(path: Path, text: str, offset: int) -> Place:
    start = text.rfind("\n", 0, offset) + 1
    source_line = text[start:].partition("\n")[0].rstrip()
    return Place(path, text.count("\n", 0, offset) + 1, offset - start + 1, source_line)
