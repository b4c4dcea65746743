"""Finds the tensors of a safetensors checkpoint, sharded or not."""

import json
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from safetensors import SafetensorError, safe_open

from compiler.errors import CheckpointError
from compiler.spec.parameters import Shape
from compiler.weights.files import Contents, Files

_INDEX = "model.safetensors.index.json"
_OTHER_FORMATS = (".bin", ".pt", ".pth", ".gguf", ".h5", ".msgpack")


@dataclass(frozen=True)
class Header:
    shard: str
    dtype: str
    shape: Shape


def read_headers(files: Files) -> dict[str, Header]:
    """Every tensor's shard, type and shape. No values are read, nor downloaded."""
    headers: dict[str, Header] = {}
    problems = []
    for shard in _shard_names(files):
        try:
            found = {name: Header(shard, *entry) for name, entry in _contents(files, shard).items()}
        except CheckpointError as error:
            problems.append(str(error))
            continue
        if repeated := min(found.keys() & headers.keys(), default=None):
            first = headers[repeated].shard
            problems.append(f"{files.name}: {repeated} is in both {first} and {shard}; remove the stale file")
        headers |= found
    if problems:
        raise CheckpointError("\n".join(problems))
    return headers


def fetch_shards(files: Files, headers: dict[str, Header]) -> dict[str, Path]:
    """The local file of each tensor."""
    paths = {shard: _fetch(files, shard) for shard in sorted({header.shard for header in headers.values()})}
    return {name: paths[header.shard] for name, header in headers.items()}


def _contents(files: Files, shard: str) -> Contents:
    if (remote := files.peek(shard)) is not None:
        return remote
    with _open(_fetch(files, shard)) as file:
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        return {name: (tensor.get_dtype(), tuple(tensor.get_shape())) for name, tensor in slices.items()}


def _fetch(files: Files, shard: str) -> Path:
    if path := files.find(shard):
        return path
    raise CheckpointError(f"{files.name}: the shard {shard} is missing; download it again")


def _open(shard: Path) -> Any:
    try:
        return safe_open(shard, framework="numpy")
    except SafetensorError as error:
        size = shard.stat().st_size
        raise CheckpointError(
            f"{shard} ({size:,} bytes) is truncated or damaged; download it again ({error})"
        ) from None
    except OSError as error:
        raise CheckpointError(f"{shard}: cannot read it: {error}") from None


def _shard_names(files: Files) -> list[str]:
    if index := files.find(_INDEX):
        return _indexed_shards(index)
    if files.peek("model.safetensors") is not None or files.find("model.safetensors"):
        return ["model.safetensors"]
    listing = files.listing()
    if shards := [name for name in listing if name.endswith(".safetensors") and not name.startswith(".")]:
        return shards
    if other := next((name for name in listing if name.endswith(_OTHER_FORMATS)), None):
        raise CheckpointError(f"{files.name} has {other} but no .safetensors file; convert it to safetensors")
    raise CheckpointError(f"{files.name} has no .safetensors file; is this the checkpoint's own folder?")


def _indexed_shards(index: Path) -> list[str]:
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        paths = [PureWindowsPath(name) for name in names]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise CheckpointError(f"{index} is not JSON with a `weight_map` of file names; download it again") from None
    # Names are judged as text, by either system's separators: the hub's cache links every file out of its folder.
    for name, path in zip(names, paths, strict=True):
        if path.anchor or ".." in path.parts:
            raise CheckpointError(f"{index} names `{name}`, which is outside its folder; shards must lie beside it")
    return names
