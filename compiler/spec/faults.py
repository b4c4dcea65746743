"""Places in source files, and the faults found at them."""

import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from rich.cells import cell_len

from compiler.errors import SpecError, warn
from compiler.ir.types import Tensor, Value
from compiler.quoting import quote, shortened, visible

_MOST_FAULTS = 100
_MOST_CHOICES = 200
_EXCERPT_WIDTH = 120
_LONGEST_PATH = 300


@dataclass(frozen=True, order=True)
class Place:
    """A position in a file. Lines and columns count from 1."""

    file: Path
    line: int
    column: int
    source_line: str

    def describe(self, message: str) -> str:
        heading = visible(f"{self.file}:{self.line}:{self.column}: {_with_short_names(message)}")
        if not self.source_line.strip(" \t"):
            return heading
        start = max(0, self.column - _EXCERPT_WIDTH + 20)
        before = visible(self.source_line[start : self.column - 1])[-_EXCERPT_WIDTH:]
        after = visible(self.source_line[self.column - 1 : start + _EXCERPT_WIDTH])[:_EXCERPT_WIDTH]
        return f"{heading}\n    {before}{after}\n    {' ' * cell_len(before)}^"


def file_error(path: Path, message: str) -> SpecError:
    """The error for a fault of a whole file."""
    return SpecError(visible(f"{shortened(str(path), _LONGEST_PATH)}: {_with_short_names(message)}"))


def _with_short_names(message: str) -> str:
    """The names between backticks come from a user's file, and can be of any length."""
    return re.sub(r"`([^`]*)`", lambda name: f"`{shortened(name[1])}`", message)


class Faults:
    """Collects faults, so that an author sees all of them at once."""

    def __init__(self, footnote: str = "") -> None:
        self.footnote = footnote
        self._found: set[tuple[Place, str]] = set()
        self._cautions: set[tuple[Place, str]] = set()

    def __len__(self) -> int:
        return len(self._found)

    @property
    def has_cautions(self) -> bool:
        return bool(self._cautions)

    def add(self, place: Place, message: str) -> None:
        self._found.add((place, message))
        if len(self._found) >= _MOST_FAULTS:
            raise self._error()

    def caution(self, place: Place, message: str) -> None:
        """For what is legal, but likely a mistake. It joins any error, which it may explain, or else is a warning."""
        self._cautions.add((place, message))

    def warn_of_cautions(self) -> None:
        for place, message in sorted(self._cautions):
            warn(place.describe(message))

    def fatal(self, place: Place, message: str) -> SpecError:
        """The error for a fault that nothing can be read past, together with those before it."""
        self.add(place, message)
        return self._error()

    def raise_any(self) -> None:
        if self._found:
            raise self._error()

    @contextmanager
    def prerequisite(self) -> Iterator[None]:
        """For work that nothing can be read past if it finds a fault. Faults from before it do not stop the rest."""
        before = len(self)
        yield
        if len(self) > before:
            raise self._error()

    def _error(self) -> SpecError:
        lines = [place.describe(message) for place, message in sorted(self._found | self._cautions)]
        if len(self) >= _MOST_FAULTS:
            lines.append(f"Checking stops at {_MOST_FAULTS} faults; there may be more.")
        return SpecError("\n".join([*lines, visible(self.footnote)]).strip())


def suggest(word: object, known: Iterable[str]) -> str:
    """The remedy for an unknown word: the nearest known one, else all of them."""
    choices = sorted(islice(known, _MOST_CHOICES))
    if str(word).partition(":")[0] in choices and ":" in str(word):
        return "put a space after the colon"
    if nearest := difflib.get_close_matches(str(word)[:100].lower(), choices, n=1):
        return f"did you mean `{nearest[0]}`?"
    return f"choose from {', '.join(f'`{choice}`' for choice in choices[:40])}" if choices else "none is defined"


def show(value: object) -> str:
    """A value in few words, as YAML would spell it."""
    match value:
        case None:
            return "null"
        case bool():
            return str(value).lower()
        case dict():
            return "a mapping"
        case list():
            return "a list"
        case Value(type=Tensor(shape)):
            return f"a value of shape {list(shape)}"
        case Value():
            return "the result of `route`"
    return quote(value)
