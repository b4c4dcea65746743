"""Binds a spec's parameters to a checkpoint's tensors."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from compiler.errors import CheckpointError, warn
from compiler.ir.weights import Format
from compiler.quoting import visible
from compiler.spec.parameters import parameters as parameters_of
from compiler.spec.scheme import Layout
from compiler.spec.tree import Spec
from compiler.weights.checkpoint import Header, Shards, fetch_shards, find_shards, read_headers
from compiler.weights.encodings import Encoded, Mxfp4Tensor
from compiler.weights.files import ADAPTER_REMEDY, Files, HubError, one_line
from compiler.weights.leftovers import Leftovers, sort_leftovers
from compiler.weights.names import TensorNames
from compiler.weights.placement import Placement, place, table_path, tensors_of
from compiler.weights.reader import Reader
from compiler.weights.tying import is_copy, untied
from compiler.weights.unsupported import configured_quantisation, refuse_declared_quantisation, refuse_tensors

_MOST_SHOWN = 12


@dataclass(frozen=True)
class Binding:
    spec: Spec
    """The spec to run: the one that was bound, unless the checkpoint unties its head."""
    layout: str
    """The name of the layout that was recognised. Empty if the scheme has only one."""
    formats: dict[str, Format]
    """How the experts are stored, by the path of each of their matrices."""
    _parameters: dict[str, Encoded]
    _reader: Reader

    def read(self, parameter_path: str, window: Sequence[slice] | None = None) -> np.ndarray | Mxfp4Tensor:
        """One parameter, in the shape that `parameter_shapes` gives it and the type that it is stored in.

        With a `window`, only what lies within that span of each dimension is read.
        Of quantised ones, only MXFP4 experts stay so. The others are expanded to float32.
        """
        return self._parameters[parameter_path].read(self._reader, window)


@dataclass(frozen=True)
class Fit:
    """A checkpoint whose headers fit a spec. None of its shards has been downloaded yet."""

    spec: Spec
    files: Files
    layout: str
    formats: dict[str, Format]
    _headers: dict[str, Header]
    _placement: Placement

    def bind(self) -> Binding:
        """Downloads the shards."""
        reader = Reader(fetch_shards(self.files, self._headers))
        spec = self.spec
        parameters = dict(self._placement.parameters)
        # Every process of a mesh compares all the rows, not just its own, so that all build the same program.
        for path, head in self._placement.stored_heads.items():
            table = parameters[table_path(spec)]
            if is_copy(head, table, reader, parameters_of(spec)[table_path(spec)].shape):
                continue
            warn(
                f"{self.files.name}: the head is tied to {one_line(tensors_of(table)[0])}, but the stored "
                f"{one_line(tensors_of(head)[0])} differs from that and is used, as in transformers; "
                "set `tie_word_embeddings` to false in the config, or `tied: false` in the spec"
            )
            spec = untied(spec, path)
            parameters[f"{path}.weight"] = head
        return Binding(spec, self.layout, self.formats, parameters, reader)


@dataclass(frozen=True)
class _Attempt:
    """One layout, tried on a checkpoint's headers."""

    layout: Layout
    placement: Placement
    leftovers: Leftovers
    differences: dict[str, list[str]]
    misfits: list[str]
    """The stored tensors among the differences."""

    @property
    def distance(self) -> tuple[int, int]:
        return sum(map(len, self.differences.values())), self.placement.renamed


def bind(spec: Spec, files: Files) -> Binding:
    """Shards are downloaded only once their headers are known to fit."""
    return fit(spec, files).bind()


def fit(spec: Spec, files: Files) -> Fit:
    """Finds the shards and the layout that hold the spec's parameters, by their headers alone."""
    if not spec.layouts:
        raise CheckpointError(
            f"the spec {visible(spec.name)} has no `checkpoint:` to name its tensors; add one, or use random weights"
        )
    choices = find_shards(files)
    first = next(choices)
    try:
        return _fit(spec, files, first)
    except HubError:
        raise
    except CheckpointError:
        # If the others fail too, the error to report is that of the files which transformers would load.
        with suppress(CheckpointError):
            for other in choices:
                with suppress(CheckpointError):
                    return _fit(spec, files, other)
        raise


def _fit(spec: Spec, files: Files, shards: Shards) -> Fit:
    headers = read_headers(files, shards)
    names = TensorNames(headers, spec.layouts)
    best = min((_attempt(spec, layout, names) for layout in spec.layouts), key=lambda attempt: attempt.distance)
    if any(best.differences.values()):
        with suppress(HubError):
            refuse_declared_quantisation(files)
        dtypes = {name: headers[name].dtype for name in best.misfits}
        refuse_tensors(files, dtypes, reads_packed=any(layout.packed for layout in spec.layouts))
        raise CheckpointError(_report(spec, files, best))
    formats = _formats(spec, best.placement)
    for remark in _remarks(files, shards, best.leftovers):
        warn(f"{files.name}: {remark}")
    return Fit(spec, files, best.layout.name, formats, headers, best.placement)


def _attempt(spec: Spec, layout: Layout, names: TensorNames) -> _Attempt:
    placement = place(spec, layout, names)
    encodings = [*placement.parameters.values(), *placement.stored_heads.values()]
    wanted = {name: one for each in encodings for one in each.extractions for name in one.names}
    leftovers = sort_leftovers(spec, layout, names, wanted, placement.renamed > 0)
    present = {name: want for name, want in wanted.items() if name in names}
    wrong_shapes = [name for name, want in present.items() if names[name].shape != want.stored_shape]
    wrong_types = [name for name, want in present.items() if names[name].dtype not in want.dtypes]
    differences = {
        "Parameters without a tensor": [visible(problem) for problem in placement.problems],
        "Missing tensors": [one_line(name) for name in wanted if name not in present],
        "Unexpected tensors": [one_line(name) for name in leftovers.unexpected],
        "Wrong shapes": [
            f"{one_line(name)} is {one_line(str(list(names[name].shape)))}, "
            f"but the spec needs {list(wanted[name].stored_shape)}"
            for name in wrong_shapes
        ],
        "Unsupported types": [
            f"{one_line(name)} is {one_line(names[name].dtype)}, not {' or '.join(wanted[name].dtypes)}"
            for name in wrong_types
        ],
    }
    return _Attempt(layout, placement, leftovers, differences, leftovers.unexpected + wrong_types)


def _report(spec: Spec, files: Files, attempt: _Attempt) -> str:
    nearest = f" (nearest layout: {attempt.layout.name})" if attempt.layout.name else ""
    lines = [f"{files.name} does not fit the spec {visible(spec.name)}{nearest}."]
    for title, items in attempt.differences.items():
        lines += [f"{title} ({len(items)}):", *_condensed(items)] if items else []
    lines += [f"Note that {remark}." for remark in _idle_patterns(attempt.leftovers)]
    lines.append("Check that the spec describes this model. Tensors that do not matter go under `ignore`.")
    return "\n".join(lines)


def _remarks(files: Files, shards: Shards, leftovers: Leftovers) -> list[str]:
    """What the user should know of a checkpoint that loads."""
    remarks = [shards.warning] if shards.warning else []
    if files.has("adapter_config.json"):
        remarks.append(f"the PEFT adapter beside the full weights is not applied; to use it, {ADAPTER_REMEDY}")
    if method := configured_quantisation(files):
        remarks.append(
            f"config.json declares {method} quantisation, which is not supported, but no tensor is stored that way; "
            "they are loaded as they are"
        )
    if heads := leftovers.task_heads:
        others = f" and {len(heads) - 1} more" if len(heads) > 1 else ""
        remarks.append(f"tensors outside the language model are left out ({one_line(heads[0])}{others})")
    return remarks + _idle_patterns(leftovers)


def _idle_patterns(leftovers: Leftovers) -> list[str]:
    return [
        f"the `ignore` pattern `{one_line(pattern)}` has no effect: it matches only tensors that are bound, such as "
        f"{one_line(example)}. To skip a layer, give the later ones their own rules under `tensors`"
        for pattern, example in leftovers.idle_patterns.items()
    ]


def _condensed(items: list[str]) -> list[str]:
    """One line for all the items that differ only in a layer's or an expert's index."""
    alike: dict[str, list[str]] = {}
    for item in items:
        alike.setdefault(re.sub(r"\.\d+\.", ".*.", item), []).append(item)
    lines = [f"  {first}" + (f" (and {len(rest)} like it)" if rest else "") for first, *rest in alike.values()]
    return lines if len(lines) <= _MOST_SHOWN else [*lines[:_MOST_SHOWN], "  ..."]


def _formats(spec: Spec, placement: Placement) -> dict[str, Format]:
    formats: dict[str, Format] = {}
    by_op: dict[str, Format] = {}
    for path, parameter in parameters_of(spec).items():
        if not parameter.experts or len(parameter.shape) != 3:
            continue
        formats[path] = placement.parameters[path].format
        op = path.removesuffix(".weight").rpartition(".")[0]
        if by_op.setdefault(op, formats[path]) != formats[path]:
            mixed = " and ".join(sorted((by_op[op], formats[path]), reverse=True))
            raise CheckpointError(f"{op}: the scheme mixes {mixed} matrices; an op's experts share one format")
    return formats
