"""The checkpoint that both sides run: what identifies it, and the copy of it that transformers sees."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from compiler.errors import CheckpointError
from compiler.tools.verify.recording import Provenance
from compiler.weights.checkpoint import Header, fetch_shards, find_shards, read_headers
from compiler.weights.extraction import FLOATS
from compiler.weights.files import Files, one_line
from compiler.weights.reader import Reader

_SAMPLED_VALUES = 256
_BOOKKEEPING_KEYS = ("transformers_version", "_name_or_path")
# These send transformers to other files, which may be code or pickles.
_REDIRECTING_KEYS = ("auto_map", "configuration_files", "transformers_weights")


@dataclass(frozen=True)
class Checkpoint:
    name: str
    config: dict[str, Any]
    headers: dict[str, Header]
    shards: dict[str, Path]
    """The local file of each tensor."""

    @classmethod
    def fetch(cls, files: Files) -> Self:
        headers = read_headers(files, next(find_shards(files)))
        return cls(files.name, files.read_json("config.json"), headers, fetch_shards(files, headers))

    def fingerprint(self) -> str:
        """Of every tensor's name and shape, and of the values at its ends. All the values would take minutes."""
        reader = Reader(self.shards)
        digest = hashlib.sha256()
        for name, header in sorted(self.headers.items()):
            digest.update(json.dumps([name, header.dtype, header.shape]).encode())
            if header.dtype in FLOATS and all(header.shape):
                values = reader.read(name).reshape(-1)
                digest.update(values[:_SAMPLED_VALUES].tobytes() + values[-_SAMPLED_VALUES:].tobytes())
        return digest.hexdigest()

    def require_recorded(self, provenance: Provenance, recording: Path) -> None:
        """Another checkpoint's recording would make a right spec look wrong."""
        mismatch = f"{one_line(str(recording))} was not recorded from {self.name}"
        remedy = "pass the weights that it was recorded from, or record these"
        recorded = provenance.config
        keys = (self.config.keys() | recorded.keys()).difference(_BOOKKEEPING_KEYS)
        if changed := sorted(key for key in keys if self.config.get(key) != recorded.get(key)):
            raise CheckpointError(f"{mismatch}: their configs differ in {one_line(', '.join(changed))}; {remedy}")
        if self.fingerprint() != provenance.fingerprint:
            raise CheckpointError(f"{mismatch}: their tensors differ; {remedy}")

    def link_into(self, folder: Path) -> None:
        """Only the config and the safetensors, so that transformers finds no code, pickle or adapter to load."""
        config = {key: value for key, value in self.config.items() if key not in _REDIRECTING_KEYS}
        (folder / "config.json").write_text(json.dumps(config))
        links = {shard: f"{index}.safetensors" for index, shard in enumerate(sorted(set(self.shards.values())))}
        for shard, link in links.items():
            (folder / link).symlink_to(shard.resolve())
        index = {"metadata": {}, "weight_map": {name: links[shard] for name, shard in self.shards.items()}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
