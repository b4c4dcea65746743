"""Writes a model's tensors, config, tokenizer and spec."""

import json
import re
import shutil
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from compiler.errors import CheckpointError, SpecError, warn
from compiler.ir.graph import Block
from compiler.spec.build import build_graph
from compiler.spec.literal import write_literal
from compiler.spec.load import load_spec
from compiler.spec.ops import LmHead
from compiler.spec.tree import Spec
from compiler.weights.binding import Fit, fit
from compiler.weights.checkpoint import Header, fetch_shards
from compiler.weights.extraction import FLOATS
from compiler.weights.formats import UNUSED_BESIDE_CODES
from compiler.weights.reader import Reader
from compiler.weights.saved_spec import SAVED_SPEC, stamped
from compiler.weights.saving.folder import staged
from compiler.weights.saving.provenance import Provenance
from compiler.weights.saving.tensors import is_multimodal, plan_tensors
from compiler.weights.tying import untied

type NamedTensors = Iterator[tuple[str, np.ndarray]]

SHARD_BYTES = 2 * 10**9
"""The host holds one shard at a time."""

_CODES = re.compile(r"\.(qweight|weight_packed)$")
_OUTDATED_SETTINGS = ("quantization_config", "compression_config", "quantization", "transformers_weights")


def save(
    folder: Path, spec: Spec, provenance: Provenance, dtype: str, read: Callable[[str], np.ndarray], *, writes: bool
) -> None:
    """`read` gives a parameter by its path. Every process of a mesh must read each, but only one `writes`."""
    source = provenance.checkpoint or _checkpoint_in(provenance, spec)
    example = _as_if_wide(source.headers if source else provenance.headers)
    plan = plan_tensors(spec, provenance.scheme, example, provenance.config)
    own = chain.from_iterable(group.tensors(read) for group in plan.groups)
    if not writes:
        for _ in own:
            pass
        return

    names = {name for group in plan.groups for name in group.names}
    if source is None and is_multimodal(provenance.config):
        warn("only the text model is saved; transformers will fill the rest, such as a vision tower, at random")
    if provenance.config and _departs_from(provenance.config, spec):
        warn(f"the spec differs from config.json, so transformers would load another model than {SAVED_SPEC} holds")
    config = _saved_config(provenance.config, dtype) if provenance.config else None
    assert spec.outline
    contents = provenance.side_files | {SAVED_SPEC: stamped(write_literal(spec.outline, plan.scheme), config).encode()}
    if config:
        contents["config.json"] = _json(config)
    with staged(folder) as staging:
        for name, data in contents.items():
            (staging / name).parent.mkdir(exist_ok=True)
            (staging / name).write_bytes(data)
        _write_shards(staging, chain(own, _other_tensors(source, names) if source else ()))


def _departs_from(config: Mapping[str, Any], spec: Spec) -> bool:
    """Whether the bundled family of the config, if it has one, gives other mathematics than the spec."""
    try:
        with warnings.catch_warnings(action="ignore"):  # They were given when the model was compiled.
            implied = load_spec(config)
    except SpecError:
        return False
    for use in spec.uses():
        if isinstance(use.op, LmHead) and not use.op.tied:  # transformers, too, keeps a stored head that differs.
            implied = untied(implied, use.path)
    return build_graph(implied).map_blocks(Block.unpacked).blocks != build_graph(spec).map_blocks(Block.unpacked).blocks


def _checkpoint_in(provenance: Provenance, spec: Spec) -> Fit | None:
    """For weights that are random or came as a mapping: the checkpoint beside the config, if there is one."""
    with suppress(CheckpointError):
        return fit(spec, provenance.files) if provenance.files else None
    return None


def _as_if_wide(headers: Mapping[str, Header]) -> dict[str, Header]:
    return {_CODES.sub(".weight", name): header for name, header in headers.items()}


def _other_tensors(source: Fit, written: set[str]) -> NamedTensors:
    """Those that the spec has no use for, such as a vision tower's, which transformers would miss."""
    attempt = source.attempt
    if attempt.layout.layers:  # The layers have been numbered anew.
        return
    skipped = written.union(attempt.used, attempt.spare_biases)
    others = {
        name: header
        for name, header in source.headers.items()
        if name not in skipped and all(header.shape) and not UNUSED_BESIDE_CODES.search(name)
    }
    floats = {name: header for name, header in others.items() if header.dtype in FLOATS}
    if len(floats) < len(others) and any(stored.packing for stored in source.formats.values()):
        warn(f"tensors that the spec does not use are left out, since some are quantised ({min(others)} and more)")
        return
    try:
        reader = Reader(fetch_shards(source.files, floats))
    except CheckpointError as error:
        warn(f"tensors that the spec does not use are left out ({min(floats)} and more): {error}")
        return
    for name in floats:
        yield name, np.array(reader.read(name))


def _saved_config(config: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    saved = {key: value for key, value in config.items() if key not in _OUTDATED_SETTINGS}
    saved |= {key: dtype for key in ("dtype", "torch_dtype") if key in saved}
    if isinstance(saved.get("text_config"), dict):
        saved["text_config"] = _saved_config(saved["text_config"], dtype)
    return saved


def _write_shards(folder: Path, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
    """Their names say how many there are, which is known only at the end."""
    written: list[tuple[Path, list[str]]] = []
    total = 0
    for shard in _in_shards(tensors):
        path = folder / f"{len(written)}.part"
        save_file(shard, path, metadata={"format": "pt"})
        shutil.copymode(folder / SAVED_SPEC, path)  # safetensors lets only the owner read its files.
        written.append((path, list(shard)))
        total += sum(tensor.nbytes for tensor in shard.values())
    if len(written) == 1:
        written[0][0].rename(folder / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    for number, (path, names) in enumerate(written, start=1):
        filename = f"model-{number:05}-of-{len(written):05}.safetensors"
        path.rename(folder / filename)
        weight_map |= dict.fromkeys(names, filename)
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_bytes(_json(index))


def _in_shards(tensors: Iterable[tuple[str, np.ndarray]]) -> Iterator[dict[str, np.ndarray]]:
    """Each is emptied when the next is asked for."""
    shard: dict[str, np.ndarray] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard.clear()
            size = 0
        shard[name] = tensor
        size += tensor.nbytes
    yield shard


def _json(content: Mapping[str, Any]) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"
