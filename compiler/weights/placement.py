"""Applies a layout's rules to a spec: which tensors each parameter needs."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from compiler.ir.weights import Parameter, Shape
from compiler.spec.ops import Embedding, LmHead
from compiler.spec.parameters import parameters
from compiler.spec.scheme import Constant, Layout, Rule, Storage
from compiler.spec.tree import Spec
from compiler.weights.checkpoint import Header
from compiler.weights.declared import Declared
from compiler.weights.extraction import Extraction, FusedPart, MisfitError
from compiler.weights.formats import recognise, spellings
from compiler.weights.formats.base import Candidate, Encoded, WeightFormat
from compiler.weights.formats.dense import DENSE
from compiler.weights.names import TensorNames
from compiler.weights.reader import Reader

_LAYER = re.compile(r"^layers\.(\d+)")
_STACKING = re.compile(r"\{(expert|index)\}")


@dataclass(frozen=True)
class Filled:
    """A parameter that no tensor holds, with one value throughout."""

    shape: Shape
    value: float
    absent: str | None = None
    """The tensor that the value is the `default` for."""
    extractions: ClassVar[tuple[Extraction, ...]] = ()
    format: ClassVar[WeightFormat] = DENSE
    order: ClassVar[None] = None

    def read(self, reader: Reader, window: Sequence[slice]) -> np.ndarray:
        return DENSE.crop(np.broadcast_to(np.float32(self.value), self.shape), window)


type Origin = Encoded | Filled
"""Where a parameter's values come from."""


@dataclass(frozen=True)
class Placement:
    origins: dict[str, Origin]
    """By parameter path. Their tensors go by the checkpoint's own names."""
    stored_heads: dict[str, Origin]
    """The matrices that the checkpoint stores for tied heads beside the table, by the path of each head."""
    problems: list[str]
    """Why the layout cannot hold the other parameters."""
    renamed: int
    """How many tensors were found under another prefix than the scheme's."""


def place(spec: Spec, layout: Layout, names: TensorNames, declared: Declared | None) -> Placement:
    wanted = parameters(spec)
    tied = [use.path for use in spec.uses() if isinstance(use.op, LmHead) and use.op.tied]
    # A checkpoint may store a tied head all the same.
    optional = {f"{head}.weight": wanted[table_path(spec)] for head in tied}
    resolver = _Resolver(wanted | optional, layout, names, declared)

    origins: dict[str, Origin] = {}
    problems = []
    claimed: dict[str, str] = {}
    for path in [*wanted, *filter(resolver.is_stored, optional)]:
        try:
            origin = resolver.origin(path)
        except MisfitError as misfit:
            problems.append(f"{path}: {misfit}")
            continue
        origins[path] = _under_stored_names(origin, names)
        for name, stored in zip(tensors_of(origin), tensors_of(origins[path]), strict=True):
            if claimed.setdefault(stored, name) != name:
                problems.append(f"{path}: {stored} cannot stand for both {claimed[stored]} and {name}")
    renamed = sum(stored != name for stored, name in claimed.items())

    heads = {head: origins.pop(f"{head}.weight") for head in tied if f"{head}.weight" in origins}
    if heads and resolver.is_absent(table_path(spec)):
        # Some tools keep the head of a tied pair, not the table.
        origins[table_path(spec)] = heads.pop(next(iter(heads)))
    return Placement(origins, heads, problems, renamed)


def table_path(spec: Spec) -> str:
    """The parameter that tied heads share."""
    return next(f"{use.path}.weight" for use in spec.uses() if isinstance(use.op, Embedding))


def layer_of(path: str) -> int | None:
    found = _LAYER.match(path)
    return int(found[1]) if found else None


def tensors_of(origin: Origin) -> list[str]:
    return [name for extraction in origin.extractions for name in extraction.names]


def _under_stored_names(origin: Origin, names: TensorNames) -> Origin:
    if isinstance(origin, Filled):
        return origin
    extractions = (replace(each, names=tuple(map(names.stored, each.names))) for each in origin.extractions)
    return replace(origin, extractions=tuple(extractions))


@dataclass(frozen=True)
class _Match:
    """A rule, applied to one parameter."""

    rule: Rule
    name: str
    """With `{expert}` or `{index}` still in it."""
    parts: tuple[str, ...]
    """The paths of the parameters that share the tensor."""


@dataclass(frozen=True)
class _Resolver:
    parameters: dict[str, Parameter]
    layout: Layout
    names: TensorNames
    declared: Declared | None

    def origin(self, path: str) -> Origin:
        parameter = self.parameters[path]
        match = self._match(path)
        if match is None:
            raise MisfitError("the scheme names no tensor for it; add one under `tensors`")
        if isinstance(match, Constant):
            return Filled(parameter.shape, match.value)

        storage = match.rule.storage
        names = _unstacked(match.name, parameter)
        stacked = bool(_STACKING.search(match.name))
        out_axis = 1 if stacked or parameter.experts else 0
        rank = len(parameter.shape) - out_axis
        plain = Extraction(
            names,
            parameter.shape,
            stacked=stacked,
            reshape=storage.reshape,
            span=storage.slice,
            transpose=storage.transpose and rank >= 2,  # The same rule may bind a bias.
            part=self._fused_part(path, match.parts, storage, out_axis) if storage.split else None,
            saved_shape=storage.saved_shape,
        )
        encoded = recognise(Candidate(parameter, plain, rank == 2, storage, self.layout, self.names, self.declared))
        tensors = tensors_of(encoded)
        if storage.default is not None and not any(name in self.names for name in tensors):
            return Filled(parameter.shape, storage.default, absent=tensors[0])
        return encoded

    def is_stored(self, path: str) -> bool:
        match = self._match(path)
        return isinstance(match, _Match) and self._holds_values(match.name)

    def is_absent(self, path: str) -> bool:
        """Whether a rule names a tensor for it in vain."""
        match = self._match(path)
        return isinstance(match, _Match) and not self._holds_values(match.name)

    def _holds_values(self, name: str) -> bool:
        header = self._header(name)
        return header is not None and all(header.shape)

    def _header(self, name: str) -> Header | None:
        """Of the first tensor that a name stands for, or of its codes."""
        return next(filter(None, map(self.names.get, spellings(_STACKING.sub("0", name)))), None)

    def _match(self, path: str) -> _Match | Constant | None:
        """Finds the rule with the longest key. What the key leaves of the path ends the tensor's name."""
        rules = self.layout.rules
        # Or a constant for a part of one layer would lose to the longer keys that all layers share.
        literal = next((rules[key] for key in _prefixes(path) if key in rules), None)
        if isinstance(literal, Constant):
            return literal
        for key in _prefixes(path):
            rule = rules.get(key) or rules.get(_LAYER.sub("layers.{layer}", key))
            if isinstance(rule, Rule):
                return self._apply(rule, path, path.removeprefix(key))
            if rule:
                return rule
        return None

    def _apply(self, rule: Rule, path: str, rest: str) -> _Match:
        layer = layer_of(path) or 0  # Outside the layers, a rule has no `{layer}` to fill.
        stored_layer = self.layout.stored_layer(layer)
        parts = tuple(part.replace("{layer}", str(layer)) + rest for part in rule.parts)
        choices = [
            self.layout.stored_name(name.replace("{layer}", str(stored_layer)) + rest) for name in rule.storage.names
        ]
        present = (name for name in choices if self._header(name + rule.storage.suffix))
        return _Match(rule, next(present, choices[0]), parts)

    def _fused_part(self, path: str, paths: tuple[str, ...], storage: Storage, axis: int) -> FusedPart:
        if absent := [part for part in paths if part not in self.parameters]:
            raise MisfitError(f"it shares a tensor with {absent[0]}, which the spec does not have")
        parts = [self.parameters[part] for part in paths]
        if any(len(part.shape) <= axis for part in parts):
            raise MisfitError("a scalar has no axis to `split`; use `slice` and `reshape`")
        sizes = tuple(part.shape[axis] for part in parts)
        groups = storage.groups or 1
        match storage.split:
            case "alternating":
                groups = max(sizes)
            case "per_head":
                heads = [part.heads for part in parts if part.heads]
                if len(heads) < len(parts):
                    raise MisfitError("only outputs that form heads can be split `per_head`")
                if axis and not self.parameters[path].experts:
                    raise MisfitError("`per_head` groups the first axis, which `{index}` takes; use another `split`")
                groups = math.gcd(*heads)
        if any(size % groups for size in sizes):
            grouped = f" in {groups} groups" if storage.groups else ""
            raise MisfitError(f"parts of {list(sizes)} rows cannot be split `{storage.split}`{grouped}")
        return FusedPart(axis, sizes, paths.index(path), groups)


def _prefixes(path: str) -> Iterator[str]:
    """The path and each start of it, longest first."""
    while path:
        yield path
        path = path.rpartition(".")[0]


def _unstacked(name: str, parameter: Parameter) -> tuple[str, ...]:
    """The tensors that a name stands for."""
    if not _STACKING.search(name):
        return (name,)
    if "{expert}" in name and not parameter.experts:
        raise MisfitError("it has no experts; remove `{expert}` from its tensor's name, or use `{index}`")
    if not parameter.shape:
        raise MisfitError("a scalar has no axis to stack along; remove `{index}` from its tensor's name")
    return tuple(_STACKING.sub(str(index), name) for index in range(parameter.shape[0]))
