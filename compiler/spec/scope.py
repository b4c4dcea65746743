"""Replaces the expressions in a family's nodes with their values."""

import difflib
from dataclasses import dataclass, field, replace

from compiler.spec.config import Config
from compiler.spec.document import MAX_DEPTH, KeyPath, Node
from compiler.spec.expressions import ExpressionError, evaluate
from compiler.spec.faults import Faults, Place, show
from compiler.spec.tracing import Traced, entry_of, trace_node

MAX_STEPS = 500_000


class _ReportedError(Exception):
    """A name has no value, for a reason that is already among the faults."""


@dataclass
class _Meter:
    steps: int = 0
    failures: int = 0


@dataclass(frozen=True)
class Scope:
    """Names come from `local`, then `let`, then the config, then `defaults`. Each is computed when first used."""

    config: Config | None
    """None for a spec that is no family."""
    defaults: dict[str, Node]
    let: dict[str, Node]
    supports: dict[str, Node]
    """For some names, the only values that the family expresses."""
    faults: Faults
    local: dict[str, Traced] = field(default_factory=dict)
    _meter: _Meter = field(default_factory=_Meter)
    _known: dict[str, Traced] = field(default_factory=dict, init=False)
    _origins: dict[str, Place] = field(default_factory=dict, init=False)
    """For a name, the first setting of the config that went into its value."""
    _pending: list[str] = field(default_factory=list, init=False)

    def binding(self, names: dict[str, Traced]) -> "Scope":
        return replace(self, local=self.local | names)

    def defines(self, name: str) -> bool:
        return name in self.let or name in self.defaults or bool(self.config and name in self.config.values)

    def fill(self, node: Node) -> Node:
        """`node` without expressions. One that fails is reported and becomes null; lists drop their nulls."""
        self._spend(node.place, 0)
        match node.value:
            case str(text) if text.startswith("$"):
                self._meter.steps += len(text) // 8  # Roughly the expression's number of operations.
                try:
                    reads: set[KeyPath] = set()
                    value = evaluate(text[1:], self._lookup, reads)
                    copied = text[1:] not in self.let and self._origins.get(text[1:])  # Then a fault is the config's.
                    computed = self._node(Traced(value, frozenset(reads)), copied or node.place, 0)
                    return replace(computed, key_place=node.key_place)
                except ExpressionError as error:
                    self.faults.add(node.place, str(error))
                except _ReportedError:
                    pass
                self._meter.failures += 1
                return replace(node, value=None)
            case list(items):
                filled = [(item, self.fill(item)) for item in items]
                kept = [new for old, new in filled if new.value is not None or old.value is None]
                why_dropped = [new.reads for _, new in filled if new.value is None]
                return replace(node, value=kept, reads=node.reads.union(*why_dropped))
            case dict(entries) if "let" in entries:
                definitions = entries["let"].entries(self.faults)
                local = {name: trace_node(self.fill(value)) for name, value in definitions.items()}
                rest = {key: value for key, value in entries.items() if key != "let"}
                return self.binding(local).fill(replace(node, value=rest))
            case dict(entries):
                return replace(node, value={key: self.fill(value) for key, value in entries.items()})
        return node

    def _lookup(self, name: str) -> Traced:
        traced = self._value(name)
        value = traced.value
        if name in self._origins and self._pending:
            self._origins.setdefault(self._pending[-1], self._origins[name])
        if self.config and (allowed := self.supports.get(name)):
            values = [item.plain() for item in allowed.items()]
            if value not in values:
                self.faults.add(
                    self.config.place_of(name) or self._origins.get(name) or allowed.start,
                    f"`{name}` is {show(value)}, which is not supported; it can be {', '.join(map(show, values))}",
                )
        return traced

    def _value(self, name: str) -> Traced:
        if name in self.local:
            return self.local[name]
        if name in self.let:
            return self._defined(name, self.let[name])
        if self.config is None:
            raise ExpressionError(self._unknown(name))
        default = self.defaults.get(name)
        # As in transformers, null asks for a derived default (`head_dim`) but switches a constant one off.
        derived = default is not None and str(default.value).startswith("$")
        if name in self.config.values and not (derived and self.config.values[name] is None):
            if self.config.values[name] is not None and (place := self.config.place_of(name)):
                self._origins[name] = place
            return self.config.values.entries[name]
        if default is None and name == "config":  # For a key that a name under `let` hides.
            return Traced(self.config.values)
        if default is None:
            raise ExpressionError(self._unknown(name))
        return self._defined(name, default)

    def _unknown(self, name: str) -> str:
        if name == "layer":
            return "`layer` is valid only in `layers.type`, in layer types and in the ops of layers"
        if self.config is None:
            return (
                f"`{name}` is unknown: a spec sees only `layer`, and only a family, which has a `match`, sees a config"
            )
        known = [*self.local, *self.let, *self.config.values, *self.defaults]
        # Config fields resemble one another, so only a near miss counts as a typo.
        nearest = difflib.get_close_matches(name, known, n=1, cutoff=0.85)
        guess = f"did you mean `{nearest[0]}`? If not, " if nearest else ""
        return f"the config has no `{name}`; {guess}add it there, or to the family's `defaults`"

    def _defined(self, name: str, definition: Node) -> Traced:
        if name in self._pending:
            raise ExpressionError(f"`{name}` depends on itself: {' -> '.join([*self._pending, name])}")
        if name not in self._known:
            failures = self._meter.failures
            self._pending.append(name)
            try:
                value = trace_node(self.fill(definition))
            finally:
                self._pending.pop()
            if self._meter.failures > failures:
                raise _ReportedError
            self._known[name] = value
        return self._known[name]

    def _node(self, traced: Traced, place: Place, depth: int) -> Node:
        self._spend(place, depth)
        value = traced.value
        if isinstance(value, dict):
            value = {key: self._node(entry_of(value, key), place, depth + 1) for key in value}
        elif isinstance(value, list):
            value = [self._node(Traced(item), place, depth + 1) for item in value]
        return Node(value, place, reads=traced.reads)

    def _spend(self, place: Place, depth: int) -> None:
        self._meter.steps += 1
        if self._meter.steps > MAX_STEPS or depth > MAX_DEPTH:
            raise self.faults.fatal(place, f"expressions pass the limit of {MAX_STEPS:,} values or {MAX_DEPTH} levels")
