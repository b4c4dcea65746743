"""Applies a layout's rules to a spec: which tensors each parameter needs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from compiler.spec.ops import Attention, LmHead, Moe, Op
from compiler.spec.parameters import Shape, parameter_shapes
from compiler.spec.scheme import Layout, Rule
from compiler.spec.tree import Spec
from compiler.weights.checkpoint import Header
from compiler.weights.encodings import Encoded, MisfitError, mxfp4_blocks, packed_words
from compiler.weights.transforms import Extraction, Rows

_LAYER = re.compile(r"^layers\.(\d+)")


@dataclass(frozen=True)
class Placement:
    parameters: dict[str, Encoded]
    problems: list[str]
    """Why the layout cannot hold the other parameters."""
    spare: set[str]
    """Tensors that may be stored although nothing reads them: the head's copy of a tied embedding."""


@dataclass(frozen=True)
class _Match:
    rule: Rule
    name: str
    parts: tuple[str, ...]
    """The paths of the parameters that share the tensor."""


def place(spec: Spec, layout: Layout, headers: Mapping[str, Header]) -> Placement:
    shapes = parameter_shapes(spec)
    ops = {use.path: use.op for use in spec.uses() if isinstance(use.op, Attention | Moe | LmHead)}
    placement = Placement({}, [], set())
    for path in shapes:
        owner = ".".join(path.split(".")[: 3 if _LAYER.match(path) else 2])
        try:
            placement.parameters[path] = _encoded(path, ops.get(owner), shapes, layout, headers)
        except MisfitError as misfit:
            placement.problems.append(f"{path}: {misfit}")
    for path, op in ops.items():
        if isinstance(op, LmHead) and op.tied and (match := _match(f"{path}.weight", layout)):
            placement.spare.add(match.name)
    return placement


def _match(path: str, layout: Layout) -> _Match | None:
    """Finds the rule with the longest key. What the key leaves of the path ends the tensor's name."""
    layer = found[1] if (found := _LAYER.match(path)) else ""
    key = path
    while key:
        if rule := layout.rules.get(key) or layout.rules.get(_LAYER.sub("layers.{layer}", key)):
            name, *parts = (
                text.replace("{layer}", layer) + path[len(key) :] for text in (rule.source.name, *rule.parts)
            )
            return _Match(rule, layout.stored_name(name), tuple(parts))
        key = key.rpartition(".")[0]
    return None


def _encoded(
    path: str, op: Op | None, shapes: dict[str, Shape], layout: Layout, headers: Mapping[str, Header]
) -> Encoded:
    if (match := _match(path, layout)) is None:
        raise MisfitError("the scheme names no tensor for it; add one under `tensors`")
    source = match.rule.source
    experts = op.experts if isinstance(op, Moe) and path.split(".")[-2] in ("gate", "up", "down") else None
    axis = 0 if experts is None else 1
    stacked = "{expert}" in match.name
    if stacked and experts is None:
        raise MisfitError("it has no experts; remove `{expert}` from its tensor's name")
    names = [match.name.replace("{expert}", str(i)) for i in range(experts if experts and stacked else 1)]
    rows = _rows(path, match, op, shapes, axis)
    whole = Extraction(tuple(names), stacked, experts, rows, shapes[path][axis + 1 :], source.transpose)
    if whole.row_shape and source.mxfp4:
        return mxfp4_blocks(whole, source.mxfp4)
    if whole.row_shape and layout.packed:
        return packed_words(whole, layout.packed, headers)
    return Encoded((whole,))


def _rows(path: str, match: _Match, op: Op | None, shapes: dict[str, Shape], axis: int) -> Rows:
    if absent := [part for part in match.parts if part not in shapes]:
        raise MisfitError(f"it shares a tensor with {absent[0]}, which the spec does not have")
    sizes = tuple(shapes[part][axis] for part in match.parts)
    match match.rule.source.split:
        case "per_head" if isinstance(op, Attention):
            groups = op.key_heads
        case "per_head":
            raise MisfitError("only attention can be split `per_head`")
        case "alternating":
            groups = max(sizes)
        case _:
            groups = 1
    if any(size % groups for size in sizes):
        raise MisfitError(f"parts of {list(sizes)} rows cannot be split `{match.rule.source.split}`")
    return Rows(sizes, match.parts.index(path), groups)
