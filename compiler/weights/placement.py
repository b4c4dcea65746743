"""Applies a layout's rules to a spec: which tensors each parameter needs."""

import math
import re
from dataclasses import dataclass, replace

from compiler.ir.weights import Parameter
from compiler.spec.ops import Embedding, LmHead
from compiler.spec.parameters import parameters as parameters_of
from compiler.spec.scheme import Layout, Rule
from compiler.spec.tree import Spec
from compiler.weights.encodings import Encoded, MisfitError, mxfp4_blocks, packed_words
from compiler.weights.names import TensorNames
from compiler.weights.transforms import Extraction, Rows

_LAYER = re.compile(r"^layers\.(\d+)")


@dataclass(frozen=True)
class Placement:
    parameters: dict[str, Encoded]
    """Their tensors go by the checkpoint's own names."""
    stored_heads: dict[str, Encoded]
    """The matrices that the checkpoint stores for tied heads beside the table, by the path of each head."""
    problems: list[str]
    """Why the layout cannot hold the other parameters."""
    renamed: int
    """How many tensors were found under another prefix than the scheme's."""


@dataclass(frozen=True)
class _Match:
    rule: Rule
    name: str
    parts: tuple[str, ...]
    """The paths of the parameters that share the tensor."""


def place(spec: Spec, layout: Layout, names: TensorNames) -> Placement:
    wanted = dict(parameters_of(spec))
    tied = [use.path for use in spec.uses() if isinstance(use.op, LmHead) and use.op.tied]
    for path in tied:
        match = _match(f"{path}.weight", layout, names)
        if match and _holds_values(names, match.name):
            wanted[f"{path}.weight"] = wanted[table_path(spec)]

    parameters: dict[str, Encoded] = {}
    problems = []
    claimed: dict[str, str] = {}
    for path in wanted:
        try:
            encoded = _encoded(path, wanted, layout, names)
        except MisfitError as misfit:
            problems.append(f"{path}: {misfit}")
            continue
        parameters[path] = _under_stored_names(encoded, names)
        for name, stored in zip(tensors_of(encoded), tensors_of(parameters[path]), strict=True):
            if claimed.setdefault(stored, name) != name:
                problems.append(f"{path}: {stored} cannot stand for both {claimed[stored]} and {name}")
    renamed = sum(stored != name for stored, name in claimed.items())

    heads = {path: parameters.pop(f"{path}.weight") for path in tied if f"{path}.weight" in parameters}
    table = table_path(spec) if heads else None
    if table in parameters and not _holds_values(names, tensors_of(parameters[table])[0]):
        parameters[table] = heads.pop(next(iter(heads)))  # Some tools keep the head of a tied pair, not the table.
    return Placement(parameters, heads, problems, renamed)


def table_path(spec: Spec) -> str:
    """The parameter that tied heads share."""
    return next(f"{use.path}.weight" for use in spec.uses() if isinstance(use.op, Embedding))


def tensors_of(encoded: Encoded) -> list[str]:
    return [name for extraction in encoded.extractions for name in extraction.names]


def _holds_values(names: TensorNames, name: str) -> bool:
    return name in names and all(names[name].shape)


def _under_stored_names(encoded: Encoded, names: TensorNames) -> Encoded:
    extractions = (replace(each, names=tuple(map(names.stored, each.names))) for each in encoded.extractions)
    return replace(encoded, extractions=tuple(extractions))


def _match(path: str, layout: Layout, names: TensorNames) -> _Match | None:
    """Finds the rule with the longest key. What the key leaves of the path ends the tensor's name."""
    layer = found[1] if (found := _LAYER.match(path)) else ""
    key = path
    while key:
        if rule := layout.rules.get(key) or layout.rules.get(_LAYER.sub("layers.{layer}", key)):
            rest = path[len(key) :]
            parts = tuple(part.replace("{layer}", layer) + rest for part in rule.parts)
            choices = [
                layout.stored_name(name.replace("{layer}", layer) + rest)
                for name in (rule.source.name, *rule.source.aliases)
            ]
            suffix = rule.source.mxfp4.blocks if rule.source.mxfp4 else ""
            present = (name for name in choices if name.replace("{expert}", "0") + suffix in names)
            return _Match(rule, next(present, choices[0]), parts)
        key = key.rpartition(".")[0]
    return None


def _encoded(path: str, wanted: dict[str, Parameter], layout: Layout, headers: TensorNames) -> Encoded:
    if (match := _match(path, layout, headers)) is None:
        raise MisfitError("the scheme names no tensor for it; add one under `tensors`")
    source = match.rule.source
    parameter = wanted[path]
    experts = parameter.shape[0] if parameter.experts else None
    axis = 0 if experts is None else 1
    stacked = "{expert}" in match.name
    if stacked and experts is None:
        raise MisfitError("it has no experts; remove `{expert}` from its tensor's name")
    names = [match.name.replace("{expert}", str(i)) for i in range(experts if experts and stacked else 1)]
    rows = _rows(path, match, wanted, axis)
    whole = Extraction(tuple(names), stacked, experts, rows, parameter.shape[axis + 1 :], source.transpose)
    if len(whole.row_shape) == 1 and source.mxfp4:
        return mxfp4_blocks(whole, source.mxfp4)
    if len(whole.row_shape) == 1 and layout.packed:
        return packed_words(whole, layout.packed, headers)
    return Encoded((whole,))


def _rows(path: str, match: _Match, wanted: dict[str, Parameter], axis: int) -> Rows | None:
    if absent := [part for part in match.parts if part not in wanted]:
        raise MisfitError(f"it shares a tensor with {absent[0]}, which the spec does not have")
    parts = [wanted[part] for part in match.parts]
    if any(len(part.shape) <= axis for part in parts):
        if len(parts) > 1:
            raise MisfitError("a scalar has no axis to `split`")
        return None
    sizes = tuple(part.shape[axis] for part in parts)
    match match.rule.source.split:
        case "per_head" if all(part.heads for part in parts):
            groups = math.gcd(*(part.heads or 0 for part in parts))
        case "per_head":
            raise MisfitError("only outputs that form heads can be split `per_head`")
        case "alternating":
            groups = max(sizes)
        case _:
            groups = 1
    if any(size % groups for size in sizes):
        raise MisfitError(f"parts of {list(sizes)} rows cannot be split `{match.rule.source.split}`")
    return Rows(sizes, match.parts.index(path), groups)
