"""Checkpoint schemes: which tensors hold each parameter, in each layout that a model is published in."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from compiler.ops.fields import Count, Fields, Finite
from compiler.spec.bundled import bundled, follow
from compiler.spec.document import Node, document_of, read_document, without_nulls
from compiler.spec.faults import Faults, Place, show
from compiler.spec.fields import validate

type Split = Literal["end_to_end", "per_head", "alternating"]
type Whole = Annotated[int, Field(strict=True), BeforeValidator(_whole)]
type Index = Annotated[int, Field(ge=0, strict=True), BeforeValidator(_whole)]

BY_PATH = {"tensors": {"input": "input", "layers.{layer}": "layers.{layer}", "output": "output"}}
"""The scheme in which each parameter is a tensor that has its path for a name."""

_KEY = re.compile(r"(input|output|layers\.(\{layer\}|\d+))(\.[\w|-]+)*")
_LAYER_RUN = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")
_LAYOUT_KEYS = ("tensors", "ignore", "spare", "prefix", "rename", "packed", "layers")


def _whole(value: object) -> object:
    """A family's division gives a float."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


class Mxfp4Suffixes(Fields):
    """What follows the name in the two tensors of a quantised matrix."""

    blocks: str
    scales: str


class Packing(Fields):
    """What stands for `weight` in the names of the tensors beside a matrix of uint32 words."""

    scales: str
    offsets: str


class Slice(Fields):
    """A part of a stored tensor."""

    start: Index = 0
    stop: Count | None = None
    """The first index that is left out. By default the slice runs to the end."""
    axis: Index = 0

    def __str__(self) -> str:
        return f"{self.start}:{self.stop or ''}"


class Storage(Fields):
    """Where a parameter is stored, and how."""

    name: Annotated[str, Field(alias="from")]
    """`{layer}` stands for the layer's index. With `{expert}` or `{index}`, tensors stack along the first axis."""
    transpose: bool = False
    """Matrices are stored `[in, out]`."""
    split: Split | None = None
    """How the parameters that share this tensor are arranged along its `out` axis."""
    mxfp4: Mxfp4Suffixes | None = None
    aliases: tuple[str, ...] = ()
    """Other names for the same tensor, tried in turn if the checkpoint has none called `from`."""
    reshape: Annotated[bool, Field(strict=True)] | tuple[Whole, ...] = False
    """True if the same values are stored in another shape, or the shape to slice them in, with at most one -1."""
    slice: Slice | None = None
    default: Finite | None = None
    """The value of every element if the checkpoint lacks the tensor."""
    groups: Count | None = None
    """Under `split: end_to_end`, the tensor is so many groups, and each holds its share of every part."""
    saved_shape: tuple[Whole, ...] | None = None
    """Under `reshape: true`, the shape to save in. Each -1 is the next axis, and the last is all that are left."""

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, *self.aliases

    @property
    def suffix(self) -> str:
        """What follows the name in the first of its tensors."""
        return self.mxfp4.blocks if self.mxfp4 else ""


class Constant(Fields):
    """A parameter that the checkpoint does not hold."""

    value: Finite
    """The value of every element."""


@dataclass(frozen=True)
class Rule:
    storage: Storage
    parts: tuple[str, ...]
    """The keys of all that share the tensor, in their stored order."""


@dataclass(frozen=True)
class LayerMap:
    """For each layer of the spec, the checkpoint's layer."""

    runs: tuple[range, ...]
    place: Place = field(compare=False)

    @cached_property
    def indices(self) -> tuple[int, ...]:
        return tuple(index for run in self.runs for index in run)


@dataclass(frozen=True)
class Layout:
    name: str
    rules: dict[str, Rule | Constant] = field(default_factory=dict)
    """By key: a parameter's path or the start of one, with `{layer}` for the index."""
    ignore: tuple[str, ...] = ()
    """Shell patterns for tensors that hold no parameter. `{layers}` stands for the number of layers."""
    prefix: str = ""
    rename: dict[str, str] = field(default_factory=dict)
    """What replaces the start of a name."""
    packed: Packing | None = None
    layers: LayerMap | None = None
    spare: tuple[str, ...] = ()
    """Shell patterns for tensors that may be stored in layers which have no use for them."""

    def stored_layer(self, layer: int) -> int:
        return self.layers.indices[layer] if self.layers else layer

    def storages(self) -> list[Storage]:
        return [rule.storage for rule in self.rules.values() if isinstance(rule, Rule)]

    def stored_name(self, name: str) -> str:
        start = max((start for start in self.rename if name.startswith(start)), key=len, default="")
        return self.prefix + self.rename.get(start, "") + name.removeprefix(start)

    def amended_by(self, other: "Layout") -> "Layout":
        replaced = tuple(f"{key}." for key in other.rules)
        rules = {key: rule for key, rule in self.rules.items() if not key.startswith(replaced)} | other.rules
        return Layout(
            other.name or self.name,
            rules,
            self.ignore + other.ignore,
            other.prefix or self.prefix,
            self.rename | other.rename,
            other.packed or self.packed,
            other.layers or self.layers,
            self.spare + other.spare,
        )


def read_scheme(node: Node, layer_count: int, faults: Faults) -> tuple[Layout, ...]:
    """The layouts of the scheme that `node` names or spells out. `layer_count` is the spec's, or 0 if unknown."""
    common, variants = _read(node, faults, ())
    layouts = tuple(common.amended_by(variant) for variant in variants.values()) or (common,)
    for layers in (layout.layers for layout in layouts if layout.layers):
        listed = sum(map(len, layers.runs))
        if layer_count and listed != layer_count:
            faults.add(
                layers.place,
                f"`layers` lists {listed:,}, but the spec has {layer_count:,}; give one stored layer for each",
            )
    return layouts


def self_contained(node: Node) -> Any:
    """A scheme as plain data, with the content of each of a user's files in place of its path."""
    if isinstance(node.value, dict):
        entries = without_nulls(node.value)
        return {key: self_contained(item) if key == "extends" else item.plain() for key, item in entries.items()}
    if node.value in bundled("checkpoints"):
        return node.value
    faults = Faults()
    return self_contained(read_document(follow(node, "checkpoints", faults), faults))


def layouts_of(scheme: Any) -> tuple[Layout, ...]:
    """Those of a scheme that is given as plain data."""
    faults = Faults()
    layouts = read_scheme(document_of({"checkpoint": scheme}, faults).entries(faults)["checkpoint"], 0, faults)
    faults.raise_any()
    return layouts


def _read(node: Node, faults: Faults, visiting: tuple[Path, ...]) -> tuple[Layout, dict[str, Layout]]:
    """What all the layouts share, and what each adds."""
    if not isinstance(node.value, dict):
        path = follow(node, "checkpoints", faults, visiting)
        return _read(read_document(path, faults), faults, (*visiting, path))

    entries = without_nulls(node.entries(faults, (*_LAYOUT_KEYS, "extends", "layouts")))
    common, variants = _read(entries["extends"], faults, visiting) if "extends" in entries else (Layout(""), {})
    own = _layout("", entries, faults)
    # A scheme's own rules also win over those of the layouts that it inherits.
    variants = {name: variant.amended_by(own) for name, variant in variants.items()}
    for name, body in (entries["layouts"].entries(faults) if "layouts" in entries else {}).items():
        variant = _layout(name, without_nulls(body.entries(faults, _LAYOUT_KEYS)), faults)
        variants[name] = variants.get(name, Layout(name)).amended_by(variant)
    return common.amended_by(own), variants


def _layout(name: str, entries: dict[str, Node], faults: Faults) -> Layout:
    def text(node: Node) -> str:
        if not isinstance(node.value, str):
            faults.add(node.place, f"expected text, not {show(node.value)}")
        return str(node.value)

    def mapping(key: str) -> dict[str, Node]:
        return entries[key].entries(faults) if key in entries else {}

    def patterns(key: str) -> tuple[str, ...]:
        return tuple(map(text, entries[key].items())) if key in entries else ()

    rules: dict[str, Rule | Constant] = {}
    for key, node in mapping("tensors").items():
        rules |= _rules(key, node, faults)
    prefix = text(entries["prefix"]) if "prefix" in entries else ""
    rename = {start: text(node) for start, node in mapping("rename").items()}
    packed = validate(Packing, entries["packed"], faults) if "packed" in entries else None
    layers = _layer_map(entries["layers"], faults) if "layers" in entries else None
    return Layout(name, rules, patterns("ignore"), prefix, rename, packed, layers, patterns("spare"))


def _layer_map(node: Node, faults: Faults) -> LayerMap | None:
    runs = []
    for item in node.items():
        found = _LAYER_RUN.fullmatch(str(_whole(item.value)))
        if found is None:
            faults.add(item.place, f"expected a layer's index or a range such as `0-5`, not {show(item.value)}")
            continue
        first = int(found[1])
        last = int(found[2] or first)
        step = 1 if first <= last else -1
        runs.append(range(first, last + step, step))
    return LayerMap(tuple(runs), node.start) if len(runs) == len(node.items()) else None


def _rules(key: str, node: Node, faults: Faults) -> dict[str, Rule | Constant]:
    """One rule for each alternative of a key such as `layers.{layer}.attention.q|k|v`."""
    body = _rule_body(node, faults)
    shared = [segment for segment in key.split(".") if "|" in segment]
    if not _KEY.fullmatch(key) or len(shared) > 1:
        faults.add(node.start, f"`{key}` is no parameter path; write one like `layers.{{layer}}.attention.q`")
        return {}
    if body is None:
        return {}
    parts = tuple(key.replace(shared[0], part) for part in shared[0].split("|")) if shared else (key,)
    if isinstance(body, Constant):
        return dict.fromkeys(parts, body)
    if bool(shared) != bool(body.split):
        faults.add(node.start, "`split` goes with a key that lists the parts, as in `q|k|v`; give both or neither")
    _check_transforms(body, node, faults)
    _check_placeholders(body, key, node, faults)
    return dict.fromkeys(parts, Rule(body, parts))


def _rule_body(node: Node, faults: Faults) -> Storage | Constant | None:
    if not isinstance(node.value, dict):
        return validate(Storage, Node({"from": node}, node.place), faults)
    fields = without_nulls(node.value)
    if "value" not in fields:
        return validate(Storage, node, faults)
    if len(fields) > 1:
        faults.add(fields["value"].start, "`value` stands alone; for a tensor that may be absent, use `default`")
        return None
    return validate(Constant, Node(fields, node.place), faults)


def _check_transforms(storage: Storage, node: Node, faults: Faults) -> None:
    def place_of(key: str) -> Place:
        return node.entries(faults)[key].place

    if storage.mxfp4 and storage.transpose:
        faults.add(node.start, "mxfp4 blocks run along `in` and cannot be transposed; remove `transpose`")
    if storage.groups and storage.split != "end_to_end":
        faults.add(place_of("groups"), "`groups` goes with `split: end_to_end`; add that, or remove `groups`")
    if isinstance(storage.reshape, tuple) and [size for size in storage.reshape if size < 1] not in ([], [-1]):
        faults.add(place_of("reshape"), "the sizes under `reshape` must be positive, but for one that may be -1")
    if storage.saved_shape is not None and (storage.reshape is not True or storage.slice):
        faults.add(place_of("saved_shape"), "`saved_shape` goes with `reshape: true`, and without a `slice`")
    if any(size < 1 and size != -1 for size in storage.saved_shape or ()):
        faults.add(place_of("saved_shape"), "the sizes under `saved_shape` must be positive, or -1")
    if storage.slice and storage.slice.stop and storage.slice.stop <= storage.slice.start:
        faults.add(place_of("slice"), f"the slice {storage.slice} is empty; `stop` must be greater than `start`")


def _check_placeholders(storage: Storage, key: str, node: Node, faults: Faults) -> None:
    allowed = {"{expert}", "{index}", "{layer}"} if "{layer}" in key else {"{expert}", "{index}"}
    for name in storage.names:
        placeholders = set(re.findall(r"\{[^}]*\}", name))
        for placeholder in placeholders - allowed:
            faults.add(node.place, f"`{placeholder}` has no value here; use {' or '.join(sorted(allowed))}")
        if {"{expert}", "{index}"} <= placeholders:
            faults.add(node.place, "`{expert}` and `{index}` both count the first axis; use one of them")
