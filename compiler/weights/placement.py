"""Applies a layout's rules to a spec: which tensors each parameter needs."""

import re
from dataclasses import dataclass, replace

from compiler.spec.ops import Attention, LmHead, Moe, Op
from compiler.spec.parameters import Shape, parameter_shapes
from compiler.spec.rules import MXFP4_BLOCK
from compiler.spec.scheme import Layout, Rule
from compiler.spec.tree import Spec
from compiler.weights.transforms import Extraction, Rows

_LAYER = re.compile(r"^layers\.(\d+)")


@dataclass(frozen=True)
class Placement:
    extractions: dict[str, tuple[Extraction, ...]]
    """By parameter: its values, or its MXFP4 blocks and scales."""
    problems: list[str]
    """Why the layout cannot hold the other parameters."""
    spare: set[str]
    """Tensors that may be stored although nothing reads them: the head's copy of a tied embedding."""


class _MisfitError(Exception):
    """A layout has no rule for a parameter, or one that cannot apply."""


@dataclass(frozen=True)
class _Match:
    rule: Rule
    name: str
    parts: tuple[str, ...]
    """The paths of the parameters that share the tensor."""


def place(spec: Spec, layout: Layout) -> Placement:
    shapes = parameter_shapes(spec)
    ops = {use.path: use.op for use in spec.uses() if isinstance(use.op, Attention | Moe | LmHead)}
    placement = Placement({}, [], set())
    for path in shapes:
        owner = ".".join(path.split(".")[: 3 if _LAYER.match(path) else 2])
        try:
            placement.extractions[path] = _extractions(path, ops.get(owner), shapes, layout)
        except _MisfitError as misfit:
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
            return _Match(rule, layout.prefix + name, tuple(parts))
        key = key.rpartition(".")[0]
    return None


def _extractions(path: str, op: Op | None, shapes: dict[str, Shape], layout: Layout) -> tuple[Extraction, ...]:
    if (match := _match(path, layout)) is None:
        raise _MisfitError("the scheme names no tensor for it; add one under `tensors`")
    source = match.rule.source
    experts = op.experts if isinstance(op, Moe) and path.split(".")[-2] in ("gate", "up", "down") else None
    axis = 0 if experts is None else 1
    stacked = "{expert}" in match.name
    if stacked and experts is None:
        raise _MisfitError("it has no experts; remove `{expert}` from its tensor's name")
    names = [match.name.replace("{expert}", str(i)) for i in range(experts if experts and stacked else 1)]
    rows = _rows(path, match, op, shapes, axis)
    whole = Extraction(tuple(names), stacked, experts, rows, shapes[path][axis + 1 :], source.transpose)
    if source.mxfp4 is None or not whole.row_shape:
        return (whole,)

    blocks, remainder = divmod(whole.row_shape[0], MXFP4_BLOCK)
    if experts is None or remainder:
        raise _MisfitError("only expert matrices whose rows are a multiple of 32 long can be stored as mxfp4")
    return tuple(
        replace(whole, names=tuple(name + suffix for name in names), row_shape=row_shape, dtypes=("U8",))
        for suffix, row_shape in ((source.mxfp4.blocks, (blocks, MXFP4_BLOCK // 2)), (source.mxfp4.scales, (blocks,)))
    )


def _rows(path: str, match: _Match, op: Op | None, shapes: dict[str, Shape], axis: int) -> Rows:
    if absent := [part for part in match.parts if part not in shapes]:
        raise _MisfitError(f"it shares a tensor with {absent[0]}, which the spec does not have")
    sizes = tuple(shapes[part][axis] for part in match.parts)
    match match.rule.source.split:
        case "per_head" if isinstance(op, Attention):
            groups = op.key_heads
        case "per_head":
            raise _MisfitError("only attention can be split `per_head`")
        case "alternating":
            groups = max(sizes)
        case _:
            groups = 1
    if any(size % groups for size in sizes):
        raise _MisfitError(f"parts of {list(sizes)} rows cannot be split `{match.rule.source.split}`")
    return Rows(sizes, match.parts.index(path), groups)
