"""Finds mistyped names in a family, including in the parts that a config does not reach."""

import re
from collections.abc import Collection, Iterable, Iterator

from compiler.spec.document import Node
from compiler.spec.faults import Faults, suggest
from compiler.spec.fields import known_fields
from compiler.spec.ops import KINDS
from compiler.spec.outline import MAX_COPIES

type Tables = dict[str, dict[str, Node]]

_TOKEN = re.compile(r"""'([^']*)'|"([^"]*)"|(?<![\w.])([^\W\d]\w*)""")


def check_fields(ops: dict[str, Node], definitions: dict[str, Node], faults: Faults) -> None:
    """Reports the keys that a built-in op does not have. A defined one is checked where it is used."""
    for node in ops.values():
        kind = _kind(node, ops)
        if kind in KINDS and kind not in definitions:
            known_fields(KINDS[kind], _without(node, ("like", "as", "let")), faults)


def check_names(
    introduced: Tables, tables: Tables, sections: dict[str, Node], used_types: set[str], faults: Faults
) -> None:
    """Reports the `introduced` names that nothing in the family mentions."""
    everything = [*sections.values(), *(node for table in tables.values() for node in table.values())]
    variables = _variables(everything) | tables["supports"].keys()
    blocks = [sections[key] for key in ("input", "output") if key in sections]
    blocks += [*tables["layer_types"].values(), *tables["ops"].values()]
    definitions = tables["defaults"] | tables["let"]
    mentioned = {
        "defaults": variables,
        "let": variables,
        "ops": _spelled([name for block in blocks for name in op_names(block)], definitions),
        "layer_types": _spelled([sections["layers"]] if "layers" in sections else [], definitions),
    }
    if not used_types <= mentioned["layer_types"]:
        del mentioned["layer_types"]  # The config names the types, and another config may name others.
    for section, names in mentioned.items():
        known = names if section in ("defaults", "let") else tables[section].keys() - introduced[section].keys()
        for name, node in introduced[section].items():
            if name in names:
                continue
            remedy = suggest(name, known)
            if section == "ops" and name in KINDS:
                remedy = f"an inline `{{op: {name}}}` is changed where it stands, in `input`, `output` or a layer type"
            faults.add(node.start, f"nothing in the family uses `{name}` under `{section}`; {remedy}")


def words_in(nodes: Iterable[Node]) -> set[str]:
    """Every name, key and quoted word in the expressions of `nodes`."""
    return {word for text in _texts(nodes) if text.startswith("$") for word in re.findall(r"\w+", text)}


def op_names(node: Node) -> Iterator[Node]:
    """The places where a block or an op names an op."""
    match node.value:
        case str():
            yield node
        case {"like": Node(str()) as name}:
            yield name
        case {"op": _}:
            return
        case list(children):
            for child in children:
                yield from op_names(child)
        case dict(entries):
            for child in entries.values():
                yield from op_names(child)


def names_behind(node: Node, definitions: dict[str, Node]) -> set[str]:
    """The names in a node's expressions, and in the definitions that those lead to."""
    return _variables(_reachable([node], definitions))


def has_expressions(nodes: Iterable[Node]) -> bool:
    return any(text.startswith("$") for text in _texts(nodes))


def _kind(node: Node, ops: dict[str, Node]) -> str:
    for _ in range(MAX_COPIES):
        match node.value:
            case {"op": Node(str(kind))}:
                return kind
            case {"like": Node(str(name))} if name in ops:
                node = ops[name]
    return ""


def _without(node: Node, keys: Collection[str]) -> Node:
    """`node` without `keys`, and without `let` further in."""
    if not isinstance(node.value, dict):
        return node
    kept = {key: _without(child, ("let",)) for key, child in node.value.items() if key not in keys}
    return Node(kept, node.place, node.key_place)


def _texts(nodes: Iterable[Node]) -> Iterator[str]:
    for node in nodes:
        match node.value:
            case str(text):
                yield text
            case list(children):
                yield from _texts(children)
            case dict(entries):
                yield from _texts(entries.values())


def _variables(nodes: Iterable[Node]) -> set[str]:
    return {name for text in _texts(nodes) if text.startswith("$") for *_, name in _TOKEN.findall(text) if name}


def _spelled(nodes: list[Node], definitions: dict[str, Node]) -> set[str]:
    """The text in `nodes`, in their expressions, and in the definitions that those lead to."""
    spelled: set[str] = set()
    for text in _texts(_reachable(nodes, definitions)):
        quoted = (single or double for single, double, _ in _TOKEN.findall(text))
        spelled.update(quoted if text.startswith("$") else [text])
    return spelled


def _reachable(nodes: list[Node], definitions: dict[str, Node]) -> Iterator[Node]:
    unvisited = dict(definitions)
    while nodes:
        yield from nodes
        nodes = [unvisited.pop(name) for name in _variables(nodes) if name in unvisited]
