"""Fills the expressions of ops and layer types. What depends on `layer` becomes a variant for each distinct value."""

from collections.abc import Callable, Hashable
from dataclasses import replace

from compiler.spec.document import Node, comparable, without_nulls
from compiler.spec.faults import Faults, Place, suggest
from compiler.spec.outline import MAX_COPIES, VARIANT, read_layers, unknown_op
from compiler.spec.scope import Scope
from compiler.spec.tracing import Traced, all_reads
from compiler.spec.typos import check_fields, has_expressions, names_behind, op_names


def fill_spec(root: Node, faults: Faults) -> Node:
    """For a spec that is no family, whose expressions see only `layer`."""
    sections = without_nulls(root.entries(faults))
    if not has_expressions(sections[key] for key in ("ops", "layer_types", "input", "output") if key in sections):
        return root
    definitions, ops, layer_types = (
        sections[key].entries(faults) if key in sections else {} for key in ("define", "ops", "layer_types")
    )
    check_fields(ops, definitions, faults)
    scope = Scope(None, {}, {}, {}, faults)
    with faults.prerequisite():  # A failed expression leaves a null, which would be reported again.
        sections |= {key: scope.fill(sections[key]) for key in ("input", "output") if key in sections}
        fill_layers(sections, root.place, ops, layer_types, scope)
    return replace(root, value=root.entries(faults) | sections)


def fill_layers(
    spec: dict[str, Node], place: Place, ops: dict[str, Node], layer_types: dict[str, Node], scope: Scope
) -> set[str]:
    """Sets the spec's `ops` and `layer_types` to those that it uses, and returns the names of those types."""
    layers = read_layers(spec["layers"], scope.faults) if "layers" in spec else []
    for name, named_at in set(layers):
        if name not in layer_types:
            scope.faults.add(named_at, f"`{name}` is not under `layer_types`; {suggest(name, layer_types)}")
    used = {name for name, _ in layers}
    filler = _Filler(ops, {name: node for name, node in layer_types.items() if name in used}, scope)
    chosen = [
        Node(filler.layer_type(name, layer) if name in layer_types else name, named_at)
        for layer, (name, named_at) in enumerate(layers)
    ]
    if any(node.value not in used for node in chosen):
        spec["layers"] = replace(spec["layers"], value=chosen, reads=frozenset(all_reads(spec["layers"])))
    for block in (spec[key] for key in ("input", "output") if key in spec):
        for mention in op_names(block):
            filler.op(mention, None)
    spec["layer_types"] = Node(filler.types.in_order(), place)
    spec["ops"] = Node(filler.ops.in_order(), place)
    return used


class _Table:
    """The filled variants of ops, or of layer types."""

    def __init__(self, written: dict[str, Node], scope: Scope) -> None:
        self.written = written
        self._scope = scope
        self._variants: dict[str, dict[str, Node]] = {name: {} for name in written}
        self._keys: dict[Hashable, str] = {}
        self._constants: dict[str, Node] = {}
        self._varying: set[str] = set()
        if not scope.defines("layer"):
            names = scope.defaults | scope.let
            self._varying = {name for name, node in written.items() if "layer" in names_behind(node, names)}

    def variant(self, name: str, layer: int | None, rename: Callable[[Node], str]) -> str:
        """The name of that entry as it is in that layer. `rename` does the same for the ops that it mentions."""
        varies = name in self._varying and layer is not None
        if varies:
            filled = self._scope.binding({"layer": Traced(layer)}).fill(self.written[name])
        else:
            if name not in self._constants:
                self._constants[name] = self._scope.fill(self.written[name])
            filled = self._constants[name]
        renamed = _with_op_names(filled, rename)
        variants = self._variants[name]
        if not varies and renamed == filled:
            variants[name] = filled
            return name
        key = self._keys.setdefault((name, comparable(renamed.plain())), f"{name}{VARIANT}{layer}")
        first = variants.get(key, renamed)
        # Equal variants may have come from different keys of the config.
        variants[key] = first if first is renamed else replace(first, reads=first.reads.union(all_reads(renamed)))
        return key

    def in_order(self) -> dict[str, Node]:
        return {key: node for variants in self._variants.values() for key, node in variants.items()}


class _Filler:
    def __init__(self, ops: dict[str, Node], layer_types: dict[str, Node], scope: Scope) -> None:
        self.ops, self.types = _Table(ops, scope), _Table(layer_types, scope)
        self._faults = scope.faults
        self._same_in_all_layers: set[str] = set()
        self._same_types: set[str] = set()
        self._copying: list[str] = []

    def layer_type(self, name: str, layer: int) -> str:
        if name in self._same_types:
            return name
        key = self.types.variant(name, layer, lambda mention: self.op(mention, layer))
        if key == name:
            self._same_types.add(name)
        return key

    def op(self, mention: Node, layer: int | None) -> str:
        name = str(mention.value)
        if name not in self.ops.written:
            self._faults.add(mention.place, unknown_op(name, self.ops.written))
            return name
        if name in self._same_in_all_layers or name in self._copying:  # A circle of `like` is reported later.
            return name
        if len(self._copying) > MAX_COPIES:
            raise self._faults.fatal(mention.place, f"`like` leads through more than the limit of {MAX_COPIES} ops")
        self._copying.append(name)
        key = self.ops.variant(name, layer, lambda original: self.op(original, layer))
        self._copying.pop()
        if key == name:
            self._same_in_all_layers.add(name)
        return key


def _with_op_names(node: Node, rename: Callable[[Node], str]) -> Node:
    """With new names in the places that `op_names` finds."""
    match node.value:
        case str():
            return replace(node, value=rename(node))
        case dict(entries) if "like" in entries and isinstance(entries["like"].value, str):
            return replace(node, value=entries | {"like": _with_op_names(entries["like"], rename)})
        case {"op": _}:
            return node
        case list(children):
            return replace(node, value=[_with_op_names(child, rename) for child in children])
        case dict(entries):
            return replace(node, value={key: _with_op_names(child, rename) for key, child in entries.items()})
    return node
