"""Binds a spec's parameters to a checkpoint's tensors."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np

from compiler.errors import CheckpointError
from compiler.spec.ops import Format, Moe
from compiler.spec.scheme import Layout
from compiler.spec.tree import Spec
from compiler.weights.checkpoint import Header, read_headers, reading
from compiler.weights.files import Files
from compiler.weights.placement import Placement, place
from compiler.weights.transforms import Extraction

_MOST_SHOWN = 12


class Mxfp4Tensor(NamedTuple):
    blocks: np.ndarray
    """uint8 `[..., out, in / 32, 16]`: two codes in a byte, low nibble first."""
    scales: np.ndarray
    """uint8 `[..., out, in / 32]`: each block is multiplied by `2 ** (scale - 127)`."""


@dataclass(frozen=True)
class Binding:
    layout: str
    """The name of the layout that was recognised. Empty if the scheme has only one."""
    formats: dict[str, Format]
    """How the experts are stored, by the path of each moe."""
    _extractions: dict[str, tuple[Extraction, ...]]
    _headers: dict[str, Header]

    def read(self, parameter_path: str) -> np.ndarray | Mxfp4Tensor:
        """One parameter, in the shape that `parameter_shapes` gives it and the type that it is stored in."""
        with reading(self._headers) as reader:
            arrays = [extraction.read(reader) for extraction in self._extractions[parameter_path]]
        return arrays[0] if len(arrays) == 1 else Mxfp4Tensor(*arrays)


def bind(spec: Spec, files: Files) -> Binding:
    """Recognises the checkpoint's layout from its headers, or says how the nearest layout differs."""
    if not spec.layouts:
        raise CheckpointError(
            f"the spec {spec.name} has no `checkpoint:` to name its tensors; add one, or use random weights"
        )
    headers = read_headers(files)
    placements = [(layout, place(spec, layout)) for layout in spec.layouts]
    layout, placement, differences = min(
        ((layout, placement, _differences(layout, placement, headers)) for layout, placement in placements),
        key=lambda candidate: sum(map(len, candidate[2].values())),
    )
    if any(differences.values()):
        nearest = f" (nearest layout: {layout.name})" if layout.name else ""
        lines = [f"{files.name} does not fit the spec {spec.name}{nearest}."]
        for title, items in differences.items():
            lines += [f"{title} ({len(items)}):", *_condensed(items)] if items else []
        lines.append("Check that the spec describes this model. Tensors that do not matter go under `ignore`.")
        raise CheckpointError("\n".join(lines))
    formats = {use.path: _format(use.path, placement) for use in spec.uses() if isinstance(use.op, Moe)}
    return Binding(layout.name, formats, placement.extractions, headers)


def _differences(layout: Layout, placement: Placement, headers: dict[str, Header]) -> dict[str, list[str]]:
    wanted = {name: one for several in placement.extractions.values() for one in several for name in one.names}
    present = [(name, want, headers[name]) for name, want in wanted.items() if name in headers]
    return {
        "Parameters without a tensor": placement.problems,
        "Missing tensors": [name for name in wanted if name not in headers],
        "Unexpected tensors": [
            name
            for name in sorted(headers.keys() - wanted.keys() - placement.spare)
            if not any(fnmatchcase(name, pattern) for pattern in layout.ignore)
        ],
        "Wrong shapes": [
            f"{name} is {list(found.shape)}, but the spec needs {list(want.stored_shape)}"
            for name, want, found in present
            if found.shape != want.stored_shape
        ],
        "Unsupported types": [
            f"{name} is {found.dtype}, not {' or '.join(want.dtypes)}"
            for name, want, found in present
            if found.dtype not in want.dtypes
        ],
    }


def _condensed(items: list[str]) -> list[str]:
    """One line for all the items that differ only in a layer's or an expert's index."""
    alike: dict[str, list[str]] = {}
    for item in items:
        alike.setdefault(re.sub(r"\.\d+\.", ".*.", item), []).append(item)
    lines = [f"  {first}" + (f" (and {len(rest)} like it)" if rest else "") for first, *rest in alike.values()]
    return lines if len(lines) <= _MOST_SHOWN else [*lines[:_MOST_SHOWN], "  ..."]


def _format(moe: str, placement: Placement) -> Format:
    matrices = (placement.extractions.get(f"{moe}.{name}.weight") for name in ("gate", "up", "down"))
    packed = {len(extractions) > 1 for extractions in matrices if extractions}
    if len(packed) > 1:
        raise CheckpointError(f"{moe}: the scheme mixes mxfp4 and dense matrices; an op's experts share one format")
    return "mxfp4" if packed.pop() else "dense"
