"""Values that remember which keys of the config went into them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from compiler.spec.document import KeyPath, Node

MAX_KEY_DEPTH = 6
"""Deeper in a config, a mapping counts as one value."""


class Traced(NamedTuple):
    value: Any
    reads: frozenset[KeyPath] = frozenset()


class TracedMapping(dict[str, Any]):
    """Using a mapping reads none of its entries. Each has reads of its own, which count if it is looked up or kept."""

    def __init__(self, entries: dict[str, Traced]) -> None:
        super().__init__({key: entry.value for key, entry in entries.items()})
        self.entries = entries


def entry_of(mapping: dict[str, Any], key: str) -> Traced:
    return mapping.entries[key] if isinstance(mapping, TracedMapping) else Traced(mapping[key])


def trace_setting(value: Any, path: KeyPath) -> Traced:
    """The value that a config has at `path`."""
    if isinstance(value, dict) and len(path) < MAX_KEY_DEPTH:
        value = TracedMapping({key: trace_setting(item, (*path, key)) for key, item in value.items()})
    return Traced(value, frozenset({path}))


def trace_node(node: Node) -> Traced:
    """The value of a node whose expressions have been filled."""
    if isinstance(node.value, dict):
        return Traced(TracedMapping({key: trace_node(child) for key, child in node.value.items()}), node.reads)
    if isinstance(node.value, list):
        items = [trace_node(child) for child in node.value]
        return Traced([item.value for item in items], node.reads.union(*(item.reads for item in items)))
    return Traced(node.value, node.reads)


def all_reads(node: Node) -> Iterator[KeyPath]:
    """The reads of `node`, and of everything in it."""
    yield from node.reads
    if isinstance(node.value, dict | list):
        for child in node.value.values() if isinstance(node.value, dict) else node.value:
            yield from all_reads(child)
