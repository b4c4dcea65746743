"""Checkpoint schemes: which tensors hold each parameter, in each layout that a model is published in."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from compiler.spec.bundled import follow
from compiler.spec.document import Node, read_document, without_nulls
from compiler.spec.faults import Faults, show
from compiler.spec.fields import validate
from compiler.spec.ops import Fields

type Split = Literal["end_to_end", "per_head", "alternating"]

_KEY = re.compile(r"(input|output|layers\.(\{layer\}|\d+))(\.[\w|-]+)+")
_LAYOUT_KEYS = ("tensors", "ignore", "prefix", "rename", "packed")


class Mxfp4Suffixes(Fields):
    """What follows the name in the two tensors of a quantised matrix."""

    blocks: str
    scales: str


class Packing(Fields):
    """What stands for `weight` in the names of the tensors beside a matrix of uint32 words."""

    scales: str
    offsets: str


class Source(Fields):
    """Where a parameter is stored, and how."""

    name: Annotated[str, Field(alias="from")]
    """`{layer}` stands for the layer's index. With `{expert}`, each expert has a tensor of its own."""
    transpose: bool = False
    """Matrices are stored `[in, out]`."""
    split: Split | None = None
    """How the parameters that share this tensor are arranged along its `out` axis."""
    mxfp4: Mxfp4Suffixes | None = None
    aliases: tuple[str, ...] = ()
    """Other names for the same tensor, tried in turn if the checkpoint has none called `from`."""


@dataclass(frozen=True)
class Rule:
    source: Source
    parts: tuple[str, ...]
    """The keys of all that share the tensor, in their stored order."""


@dataclass(frozen=True)
class Layout:
    name: str
    rules: dict[str, Rule] = field(default_factory=dict)
    """By key: a parameter's path or the start of one, with `{layer}` for the index."""
    ignore: tuple[str, ...] = ()
    """Shell patterns for tensors that hold no parameter. `{layers}` stands for the number of layers."""
    prefix: str = ""
    rename: dict[str, str] = field(default_factory=dict)
    """What replaces the start of a name."""
    packed: Packing | None = None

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
        )


def read_scheme(node: Node, faults: Faults) -> tuple[Layout, ...]:
    """The layouts of the scheme that `node` names or spells out."""
    common, variants = _read(node, faults, ())
    return tuple(common.amended_by(variant) for variant in variants.values()) or (common,)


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

    rules: dict[str, Rule] = {}
    for key, node in mapping("tensors").items():
        rules |= _rules(key, node, faults)
    ignore = tuple(map(text, entries["ignore"].items())) if "ignore" in entries else ()
    prefix = text(entries["prefix"]) if "prefix" in entries else ""
    rename = {start: text(node) for start, node in mapping("rename").items()}
    packed = validate(Packing, entries["packed"], faults) if "packed" in entries else None
    return Layout(name, rules, ignore, prefix, rename, packed)


def _rules(key: str, node: Node, faults: Faults) -> dict[str, Rule]:
    """One rule for each alternative of a key such as `layers.{layer}.attention.q|k|v`."""
    source = validate(Source, node if isinstance(node.value, dict) else Node({"from": node}, node.place), faults)
    shared = [segment for segment in key.split(".") if "|" in segment]
    if not _KEY.fullmatch(key) or len(shared) > 1:
        faults.add(node.start, f"`{key}` is no parameter path; write one like `layers.{{layer}}.attention.q`")
        return {}
    if source is None:
        return {}
    parts = tuple(key.replace(shared[0], part) for part in shared[0].split("|")) if shared else (key,)
    if bool(shared) != bool(source.split):
        faults.add(node.start, "`split` goes with a key that lists the parts, as in `q|k|v`; give both or neither")
    if source.mxfp4 and source.transpose:
        faults.add(node.start, "mxfp4 blocks run along `in` and cannot be transposed; remove `transpose`")
    allowed = {"{expert}", "{layer}"} if "{layer}" in key else {"{expert}"}
    for placeholder in set(re.findall(r"\{[^}]*\}", " ".join((source.name, *source.aliases)))) - allowed:
        faults.add(node.place, f"`{placeholder}` has no value here; use {' or '.join(sorted(allowed))}")
    return dict.fromkeys(parts, Rule(source, parts))
