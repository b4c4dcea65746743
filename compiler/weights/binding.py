"""Binds a spec's parameters to a checkpoint's tensors."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np

from compiler.errors import CheckpointError
from compiler.spec.ops import Format, Moe
from compiler.spec.scheme import Layout
from compiler.spec.tree import Spec
from compiler.weights.checkpoint import Header, fetch_shards, read_headers
from compiler.weights.encodings import Encoded, Mxfp4Tensor
from compiler.weights.files import Files
from compiler.weights.placement import Placement, place
from compiler.weights.reader import Reader
from compiler.weights.transforms import FLOATS

_MOST_SHOWN = 12


@dataclass(frozen=True)
class Binding:
    layout: str
    """The name of the layout that was recognised. Empty if the scheme has only one."""
    formats: dict[str, Format]
    """How the experts are stored, by the path of each moe."""
    _parameters: dict[str, Encoded]
    _reader: Reader

    def read(self, parameter_path: str, window: Sequence[slice] | None = None) -> np.ndarray | Mxfp4Tensor:
        """One parameter, in the shape that `parameter_shapes` gives it and the type that it is stored in.

        With a `window`, only what lies within that span of each dimension is read.
        Of quantised ones, only MXFP4 experts stay so. The others are expanded to float32.
        """
        return self._parameters[parameter_path].read(self._reader, window)


def bind(spec: Spec, files: Files) -> Binding:
    """Shards are downloaded only once their headers are known to fit."""
    headers = read_headers(files)
    layout, placement = _recognise(spec, files, headers)
    formats = {use.path: _format(use.path, placement) for use in spec.uses() if isinstance(use.op, Moe)}
    reader = Reader(fetch_shards(files, headers))
    _check_tied_head(spec, placement, headers, reader)
    return Binding(layout.name, formats, placement.parameters, reader)


def layout_of(spec: Spec, files: Files) -> str:
    """The name of the layout that `bind` would find. No shard is downloaded."""
    return _recognise(spec, files, read_headers(files))[0].name


def _recognise(spec: Spec, files: Files, headers: dict[str, Header]) -> tuple[Layout, Placement]:
    """The first layout that fits the headers. The error says how the nearest one differs."""
    if not spec.layouts:
        raise CheckpointError(
            f"the spec {spec.name} has no `checkpoint:` to name its tensors; add one, or use random weights"
        )
    placements = [(layout, place(spec, layout, headers)) for layout in spec.layouts]
    layout, placement, differences = min(
        ((layout, placement, _differences(spec, layout, placement, headers)) for layout, placement in placements),
        key=lambda candidate: sum(map(len, candidate[2].values())),
    )
    if any(differences.values()):
        nearest = f" (nearest layout: {layout.name})" if layout.name else ""
        lines = [f"{files.name} does not fit the spec {spec.name}{nearest}."]
        for title, items in differences.items():
            lines += [f"{title} ({len(items)}):", *_condensed(items)] if items else []
        lines.append("Check that the spec describes this model. Tensors that do not matter go under `ignore`.")
        raise CheckpointError("\n".join(lines))
    return layout, placement


def _differences(spec: Spec, layout: Layout, placement: Placement, headers: dict[str, Header]) -> dict[str, list[str]]:
    wanted = {name: one for each in placement.parameters.values() for one in each.extractions for name in one.names}
    ignored = [pattern.replace("{layers}", str(len(spec.layers))) for pattern in layout.ignore]
    present = [(name, want, headers[name]) for name, want in wanted.items() if name in headers]
    return {
        "Parameters without a tensor": placement.problems,
        "Missing tensors": [name for name in wanted if name not in headers],
        "Unexpected tensors": [
            name
            for name in sorted(headers.keys() - wanted.keys() - placement.spare)
            if all(headers[name].shape) and not any(fnmatchcase(name, pattern) for pattern in ignored)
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


def _check_tied_head(spec: Spec, placement: Placement, headers: dict[str, Header], reader: Reader) -> None:
    """A stored head goes unread, which is right only if it copies the table. Its first row tells."""
    table = placement.parameters[f"{next(spec.uses()).path}.weight"].extractions[0].names[0]
    for head in placement.spare & headers.keys():
        if headers[head].shape == headers[table].shape and headers[head].dtype in FLOATS:
            copy, row = (reader.read(name, slice(0, 1)).astype(np.float32) for name in (head, table))
            if np.allclose(copy, row, rtol=0.01, atol=1e-6):  # The two may be stored at different precisions.
                continue
        raise CheckpointError(
            f"the spec {spec.name} ties the head to {table}, but the checkpoint's {head} differs from that; "
            "set `tied: false` in the spec, or `tie_word_embeddings` to false in the config"
        )


def _format(moe: str, placement: Placement) -> Format:
    matrices = (placement.parameters.get(f"{moe}.{name}.weight") for name in ("gate", "up", "down"))
    formats = {matrix.format for matrix in matrices if matrix}
    if len(formats) > 1:
        raise CheckpointError(f"{moe}: the scheme mixes mxfp4 and dense matrices; an op's experts share one format")
    return formats.pop()
