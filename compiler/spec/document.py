"""Reads YAML into nodes that remember where they were written."""

import functools
import json
import os
import re
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from compiler.errors import SpecError
from compiler.quoting import as_seen, quote, visible
from compiler.spec.faults import Faults, Place, file_error, show, suggest
from compiler.spec.invisible import caution_invisibles
from compiler.token_ids import as_python_scalar

type KeyPath = tuple[str, ...]
"""The keys that lead to a value in a config."""

IN_MEMORY = Path("<dict>")
"""Stands for the file of a spec that has none. Paths in that are relative to the working directory."""

MAX_BYTES = 1 << 20
MAX_DEPTH = 64
MAX_NODES = 100_000

INTEGER = re.compile(r"[-+]?[0-9][0-9_]{0,40}$")
REAL = re.compile(r"[-+]?([0-9][0-9_]*(\.[0-9_]*)?|\.[0-9][0-9_]*)([eE][-+]?[0-9]+)?$")
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_STRAYS = {"\t": "indent with spaces, not tabs", "```": "remove the Markdown fence"}
_LOADER = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader


@dataclass(frozen=True)
class Node:
    value: "bool | int | float | str | list[Node] | dict[str, Node] | None"
    place: Place
    key_place: Place | None = None
    """Where its key stands, if a mapping holds this node."""
    reads: frozenset[KeyPath] = frozenset()
    """The keys of the config that a family computed it from. Its children have their own."""

    @property
    def start(self) -> Place:
        return self.key_place or self.place

    def plain(self) -> Any:
        """The value as ordinary Python data."""
        if isinstance(self.value, dict):
            return {key: node.plain() for key, node in self.value.items()}
        if isinstance(self.value, list):
            return [node.plain() for node in self.value]
        return self.value

    def items(self) -> "list[Node]":
        """The items of a list. Anything else counts as a list of one."""
        return self.value if isinstance(self.value, list) else [self]

    def entries(self, faults: Faults, keys: Collection[str] | None = None) -> "dict[str, Node]":
        """The entries of a mapping. Keys outside `keys`, if given, are faults."""
        if not isinstance(self.value, dict):
            faults.add(self.place, f"expected a mapping of `key: value` pairs, not {show(self.value)}")
            return {}
        if keys is None:
            return dict(self.value)
        for key, node in self.value.items():
            if key not in keys:
                faults.add(node.start, f"unknown key `{key}`; {suggest(key, keys)}")
        return {key: node for key, node in self.value.items() if key in keys}


def without_nulls(entries: dict[str, Node]) -> dict[str, Node]:
    return {key: node for key, node in entries.items() if node.value is not None}


def plain_without_nulls(data: Any) -> Any:
    """Plain data without the keys that are null, in nested mappings too."""
    if isinstance(data, dict):
        return {key: plain_without_nulls(value) for key, value in data.items() if value is not None}
    return data


def comparable(data: Any) -> Hashable:
    """Plain data in a form that can be hashed, and in which `true` is not 1."""
    match data:
        case dict():
            return frozenset((key, comparable(value)) for key, value in data.items())
        case list():
            return tuple(map(comparable, data))
    return isinstance(data, bool), data


def read_text(path: Path) -> str:
    """The text of a small file, decoded as `json.loads` would. Faults quote its lines."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise file_error(path, f"cannot read it: {error.strerror}") from None
    except ValueError:
        raise file_error(path, "no file can have this name") from None
    if len(data) > MAX_BYTES:
        raise file_error(path, f"larger than the limit of {MAX_BYTES:,} bytes; is this the right file?")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SpecError(f"{visible(str(path))}:{line}: not UTF-8 text; save the file as UTF-8") from None


def read_document(path: Path, faults: Faults) -> Node:
    """The mapping that a YAML file holds."""
    text = read_text(path)
    root = _flawless_document(path, text) or _Composer(path, text, faults).document()
    if not isinstance(root.value, dict):
        raise faults.fatal(root.place, f"expected a mapping of `key: value` pairs, not {show(root.value)}")
    return root


@functools.lru_cache(maxsize=256)
def _flawless_document(path: Path, text: str) -> Node | None:
    """Every model reads the same bundled files. None if there is a fault or a caution, which each reader must hear."""
    faults = Faults()
    try:
        root = _Composer(path, text, faults).document()
    except SpecError:
        return None
    return None if faults or faults.has_cautions else root


def document_of(mapping: Mapping[str, Any], faults: Faults) -> Node:
    """A mapping from Python, by way of its YAML, whose lines faults then quote."""
    text = yaml.safe_dump(plain_data(mapping), sort_keys=False, allow_unicode=True, width=1 << 30)
    return _Composer(IN_MEMORY, text, faults).document()


def plain_data(value: Any, depth: int = 0) -> Any:
    """A caller's value in the types that YAML and JSON have."""
    if depth > MAX_DEPTH:
        raise file_error(IN_MEMORY, f"it holds itself, or is nested deeper than the limit of {MAX_DEPTH} levels")
    if isinstance(value, Mapping):
        return {str(key): plain_data(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_data(item, depth + 1) for item in value]
    if isinstance(value, str | os.PathLike):
        return str(os.fspath(value))
    scalar = as_python_scalar(value)
    if scalar is None or type(scalar) in (bool, int, float):
        return scalar
    raise file_error(IN_MEMORY, f"a spec holds mappings, lists, text and numbers, not {quote(value)}")


class _Composer:
    """Builds nodes from the events of `yaml.parse`, which carry their positions.

    `yaml.compose` would lose too much. It cannot stop at our limits, forgets where an alias stood, refuses an anchor
    that is set twice, and fails on an expression that a bracket cuts short before the cause can be named.
    """

    def __init__(self, path: Path, text: str, faults: Faults) -> None:
        self._path = path
        self._lines = re.split(r"\r\n|\r|\n", text)
        self._events: Iterator[Any] = yaml.parse(text, _LOADER)
        self._faults = faults
        self._anchors: dict[str, Node] = {}
        self._size = 0

    def document(self) -> Node:
        caution_invisibles(self._path, self._lines, self._faults)
        try:
            roots = [
                self._node(next(self._events), 0)
                for event in self._events
                if isinstance(event, yaml.DocumentStartEvent)
            ]
        except yaml.MarkedYAMLError as error:
            place = self._place(error.problem_mark)
            nearby = "".join(self._lines[max(0, place.line - 2) : place.line])  # The parser may notice a line late.
            remedies = (remedy for text, remedy in _STRAYS.items() if text in nearby)
            remedy = next(remedies, "check indentation and brackets")
            raise self._faults.fatal(place, f"not valid YAML: {error.problem}; {remedy}") from None
        except (yaml.YAMLError, UnicodeError):
            message = "the file holds control characters; is this the right file?"
            raise self._faults.fatal(Place(self._path, 1, 1, ""), message) from None
        roots = [root for root in roots if root.value is not None]
        if not roots:
            raise file_error(self._path, "the file is empty; `specjit import` prints a spec to start from")
        if len(roots) > 1:
            raise self._faults.fatal(roots[1].place, "a second document starts here; keep one in each file")
        return roots[0]

    def _place(self, mark: Any) -> Place:
        source_line = self._lines[mark.line] if mark.line < len(self._lines) else ""
        return Place(self._path, mark.line + 1, mark.column + 1, source_line)

    def _node(self, event: Any, depth: int) -> Node:
        place = self._place(event.start_mark)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._faults.fatal(place, f"`*{event.anchor}` must come after the whole of `&{event.anchor}`")
            node = self._anchors[event.anchor]
            self._count(place, depth, node.value)
            return node

        self._count(place, depth)
        if event.tag:
            self._faults.add(place, f"tags are not supported; remove `{event.tag.replace('tag:yaml.org,2002:', '!!')}`")
        if isinstance(event, yaml.ScalarEvent):
            self._check_whole(event, place)
            self._check_disguise(event, place)
            node = Node(event.value if event.style else _scalar(event.value), place)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Node([self._node(item, depth + 1) for item in self._until_end()], place)
        else:
            node = Node(self._mapping(depth + 1), place)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _check_whole(self, event: Any, place: Place) -> None:
        """Inside brackets, YAML ends unquoted text at a comma or a bracket."""
        if not event.style and event.value.startswith("$(") and event.value.count("(") > event.value.count(")"):
            end = self._place(event.end_mark)
            if end.source_line[end.column - 1 :].lstrip().startswith((",", "[", "{")):
                message = 'a comma or bracket cuts this expression short; put it in quotes: "$(...)"'
                raise self._faults.fatal(place, message)

    def _check_disguise(self, event: Any, place: Place) -> None:
        """An invisible character turns `false`, a number or an expression into text, which a condition finds true."""
        if event.style or (seen := as_seen(event.value)) == event.value:
            return
        hides_expression = seen.startswith("$") and not event.value.startswith("$")
        if hides_expression or not isinstance(_scalar(seen), str):
            self._faults.add(place, f"an invisible character makes text of {show(event.value)}")

    def _count(self, place: Place, depth: int, aliased: object = None) -> None:
        """Counts one value against the limits, and for an alias all that its value holds."""
        self._size += 1
        if depth > MAX_DEPTH:
            raise self._faults.fatal(place, f"nested deeper than the limit of {MAX_DEPTH} levels")
        if self._size > MAX_NODES:
            raise self._faults.fatal(place, f"more than the limit of {MAX_NODES:,} values, with aliases expanded")
        if isinstance(aliased, dict | list):
            for child in aliased.values() if isinstance(aliased, dict) else aliased:
                self._count(place, depth + 1, child.value)

    def _until_end(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _mapping(self, depth: int) -> dict[str, Node]:
        own: dict[str, Node] = {}
        for event in self._until_end():
            place = self._place(event.start_mark)
            if not isinstance(event, yaml.ScalarEvent):
                raise self._faults.fatal(place, "a key must be plain text; put it in quotes")
            if first := own.get(event.value):
                self._faults.add(place, f"`{event.value}` is already set on line {first.start.line}; keep one")
            value = next(self._events)
            if depth > 1 and isinstance(value, yaml.ScalarEvent) and not (value.value or value.style):
                remedy = "write a value, `{}` for the defaults, or `null` for none"
                if ":" in event.value:
                    remedy = "put a space after the colon"
                self._faults.add(place, f"`{event.value}` is blank; {remedy}")
            own[event.value] = replace(self._node(value, depth), key_place=place)
        merged: dict[str, Node] = {}
        for source in own.pop("<<").items() if "<<" in own else ():
            merged = source.entries(self._faults) | merged
        return merged | own


def _scalar(text: str) -> bool | int | float | str | None:
    """Reads unquoted text as YAML 1.2 does, and allows underscores in numbers."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if INTEGER.match(text):
        return int(text.replace("_", ""))
    return float(text.replace("_", "")) if REAL.match(text) else text
