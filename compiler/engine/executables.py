"""Keeps compiled programs on disk, so that a later process need not even trace them.

JAX's own cache spares only XLA's work, since its key is the lowered program.
"""

import hashlib
import os
import pickle
import secrets
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.experimental import serialize_executable

from compiler.engine.fingerprint import NoFingerprint, program_fingerprint
from compiler.errors import warn
from compiler.lower.program import Program

CACHED_PLATFORMS = {"gpu"}
"""A CPU's executable is for one kind of processor, which JAX does not name."""


class CachedExecutable(NamedTuple):
    """Its file holds a checksum of its name and contents, and then the pickled executable."""

    file: Path
    device: jax.Device

    def exists(self) -> bool:
        return os.path.isfile(self.file)  # noqa: PTH113  It never raises.

    def load(self) -> jax.stages.Compiled | None:
        try:
            stored = self.file.read_bytes()
            checksum, pickled = stored[:32], stored[32:]
            if checksum != self._checksum(pickled):
                raise ValueError("it is damaged")
            executable, inputs, outputs = pickle.loads(pickled)
            client = self.device.client
            return serialize_executable.deserialize_and_load(executable, inputs, outputs, client, [self.device])
        except Exception as error:  # Whatever went wrong, compiling gives the right program.
            warn(f"cannot use the compile cache's {self.file}, so the program is compiled again: {error}")
            return None

    def compile(self, lowered: jax.stages.Lowered, options: dict[str, Any] | None) -> jax.stages.Compiled:
        """And keep the result.

        An executable that came from JAX's cache can lose its code when it is serialised again. JAX has no way to skip
        its cache for one program, so it gets a random key, which no earlier entry has.
        """
        compiled = lowered.compile(keyed_by(secrets.token_hex(), options))
        self._save(compiled)
        return compiled

    def _save(self, compiled: jax.stages.Compiled) -> None:
        folder = self.file.parent
        try:
            pickled = pickle.dumps(serialize_executable.serialize(compiled))
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as scratch:  # No reader may see half a file.
                whole = Path(scratch) / self.file.name
                whole.write_bytes(self._checksum(pickled) + pickled)
                whole.replace(self.file)
        except Exception as error:  # The program is ready, and only a later start is slower.
            warn(f"cannot write to the compile cache in {folder}: {error}")

    def _checksum(self, pickled: bytes) -> bytes:
        return hashlib.sha256(self.file.name.encode() + pickled).digest()


def keyed_by(word: str, options: dict[str, Any] | None) -> dict[str, Any]:
    """Compiler options that make `word` part of the key in JAX's cache. They disable a pass that does not exist."""
    options = options or {}
    passes = options.get("xla_disable_hlo_passes"), word
    return options | {"xla_disable_hlo_passes": ",".join(filter(None, passes))}


def cached_executable(program: Program, key: object) -> CachedExecutable | None:
    """Where one of a program's executables is kept. None if only JAX's own cache can serve it."""
    folder = jax.config.jax_compilation_cache_dir
    devices = program._devices
    if not (folder and jax.config.jax_enable_compilation_cache) or "://" in folder:
        return None
    if devices.first.platform not in CACHED_PLATFORMS or devices.mesh is not None:
        return None
    try:
        return CachedExecutable(Path(folder, "executables", program_fingerprint(program, key)), devices.first)
    except NoFingerprint:
        return None
