"""Finds the keys of a config that have no effect on the spec that a family makes of it."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

from compiler.quoting import shortened, visible
from compiler.spec.bundled import HARMLESS_KEYS
from compiler.spec.config import Config
from compiler.spec.document import KeyPath, Node, read_document
from compiler.spec.family import FilledFamily
from compiler.spec.faults import Faults, show
from compiler.spec.tracing import all_reads

_MOST_LISTED = 100


def unread_keys(config: Config, family: FilledFamily) -> dict[KeyPath, Any]:
    """The settings that the family's spec does not depend on, apart from harmless ones. The spec must be valid."""
    common = read_document(HARMLESS_KEYS, Faults()).plain()
    patterns = [*common["any_value"], *family.harmless]
    reads = family.vouched.union(_reads_of_spec(family.spec))
    settings = dict(config.settings())
    # Configs repeat a setting for older readers, as in `rope_theta` beside `rope_parameters.rope_theta`.
    originals = [(path[-1], value) for path, value in settings.items() if path in reads and _is_shallow(path)]
    return {
        path: value
        for path, value in settings.items()
        if path not in reads
        and value is not None
        and not _is_harmless(path, patterns)
        and not _is_neutral(path[-1], value, common["one_value"])
        and not (_is_shallow(path) and (path[-1], value) in originals)
    }


def describe_unread(unread: dict[KeyPath, Any]) -> list[str]:
    """Lines that are safe to print. There are none if every key is read."""
    if not unread:
        return []
    lines = ["The spec does not use these keys of the config, so it may not be the model that the config describes:"]
    for path, value in list(unread.items())[:_MOST_LISTED]:
        lines.append(f"  {visible(shortened('.'.join(path)))}: {show(value)}")
    if len(unread) > _MOST_LISTED:
        lines.append(f"  and {len(unread) - _MOST_LISTED:,} more")
    return [*lines, "Use each in the family, or list it under `harmless` there if it does not change the logits."]


def _is_harmless(path: KeyPath, patterns: Sequence[str]) -> bool:
    """A pattern covers what lies under the key that it matches."""
    inner = _within_text_config(path)
    names = [".".join(keys[:length]) for keys in (path, inner) for length in range(1, len(keys) + 1)]
    return any(fnmatchcase(name, pattern) for name in set(names) for pattern in patterns)


def _is_neutral(key: str, value: Any, neutral: dict[str, Any]) -> bool:
    items = value if isinstance(value, list) else [value]
    return key in neutral and all(item == neutral[key] for item in items)


def _is_shallow(path: KeyPath) -> bool:
    """Deeper keys belong to one type of layer, and repeat no other's even if they are equal."""
    return len(_within_text_config(path)) <= 2


def _within_text_config(path: KeyPath) -> KeyPath:
    return path[1:] if path[0] == "text_config" else path


def _reads_of_spec(spec: Node) -> Iterator[KeyPath]:
    sections = _entries(spec)
    ops = _entries(sections.pop("ops"))
    blocks = [sections.pop("input"), sections.pop("output"), *_entries(sections.pop("layer_types")).values()]
    for section in sections.values():
        yield from all_reads(section)
    seen: set[str] = set()
    for block in blocks:
        yield from _reads_of_steps(block, ops, seen)


def _reads_of_steps(node: Node, ops: dict[str, Node], seen: set[str]) -> Iterator[KeyPath]:
    """An op that is only copied by `like`, and is no step, counts through its copies alone."""
    yield from node.reads
    match node.value:
        case str(name) if name not in seen:
            seen.add(name)
            yield from _reads_of_op(ops[name], ops)
        case {"op": _} | {"like": _}:
            yield from _reads_of_op(node, ops)
        case list(children):
            for child in children:
                yield from _reads_of_steps(child, ops, seen)
        case dict(wiring):
            for child in wiring.values():
                yield from _reads_of_steps(child, ops, seen)


def _reads_of_op(node: Node, ops: dict[str, Node]) -> Iterator[KeyPath]:
    yield from node.reads
    fields = _entries(node)
    while like := fields.pop("like", None):
        original = ops[str(like.value)]
        yield from like.reads | original.reads
        fields = _entries(original) | fields
    for field in fields.values():
        yield from all_reads(field)


def _entries(node: Node) -> dict[str, Node]:
    return dict(node.value) if isinstance(node.value, dict) else {}
