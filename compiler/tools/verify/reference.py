"""Gets the recording that a spec is compared with, and the weights that go with it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from compiler.errors import CheckpointError, RequestError
from compiler.spec import load_with_notes
from compiler.spec.document import read_document
from compiler.spec.family import is_family
from compiler.spec.faults import Faults
from compiler.tools.verify.checkpoint import Checkpoint
from compiler.tools.verify.oracle import failing_as, import_transformers, load_model
from compiler.tools.verify.recording import Provenance, Recording, TinyRecipe, read_recording
from compiler.tools.verify.tiny_checkpoint import write_tiny_checkpoint
from compiler.tools.verify.tiny_config import REMEDY, tiny_model
from compiler.weights.binding import fit
from compiler.weights.files import Files, Folder, one_line
from compiler.weights.sources import interpret, resolve

DEFAULT_LENGTH = 37
"""A prime, so that no other axis of a module's result is likely to be mistaken for that of the tokens."""


@dataclass(frozen=True)
class Subject:
    """What is verified, as `compile` takes it."""

    spec: str
    weights: str | None
    revision: str | None

    def files(self) -> Files | None:
        """None if a tiny checkpoint must stand in."""
        if self.weights == "random":
            raise CheckpointError(
                "transformers cannot run specjit's random weights; for a family, leave `--weights` out"
            )
        _, _, files = interpret(self.spec, self.weights, self.revision)
        return files


def run_transformers(
    subject: Subject, scratch: Path, length: int, seed: int, settings: dict[str, Any], *, must_fit: bool
) -> Recording:
    """A tiny checkpoint is left in `scratch`. With `must_fit`, a spec's faults are raised before any download."""
    files = subject.files()
    if files is None:
        family = _family_file(subject.spec)
        config, shapes = tiny_model(family, settings)
        recipe = TinyRecipe(seed=seed, shapes=shapes)
        write_tiny_checkpoint(config, recipe, scratch)
        return _record(Checkpoint.fetch(_tiny_files(scratch)), length, seed, recipe)
    if settings:
        raise RequestError("--set changes a tiny checkpoint's config; with weights, edit their config.json")
    if must_fit:
        spec, _ = resolve(subject.spec, subject.weights, subject.revision)
        fit(spec, files)
    import_transformers()
    return _record(Checkpoint.fetch(files), length, seed, None)


def replay(subject: Subject, scratch: Path, path: Path) -> Recording:
    """A recording's tiny checkpoint is made again in `scratch`."""
    recording = read_recording(path)
    provenance = recording.provenance
    files = subject.files()
    if files is None:
        if provenance.tiny is None:
            raise CheckpointError(f"{one_line(str(path))} was recorded from a checkpoint; pass that as `--weights`")
        write_tiny_checkpoint(provenance.config, provenance.tiny, scratch)
        files = _tiny_files(scratch)
    elif provenance.tiny:
        raise CheckpointError(f"{one_line(str(path))} brings its own tiny checkpoint; leave `--weights` out")
    Checkpoint.fetch(files).require_recorded(provenance, path)
    return recording


def unused_keys(subject: Subject) -> list[str]:
    """Lines on the config's keys that the spec ignores. One may be a mistake's cause, or may not show in this run."""
    source, config, _ = interpret(subject.spec, subject.weights, subject.revision)
    _, notes = load_with_notes(source, config)
    return notes


def _family_file(spec: str) -> Path:
    path = Path(spec).expanduser()
    if path.is_file() and is_family(read_document(path, Faults())):
        return path
    resolve(spec, None)  # Raises if it is no spec either.
    raise CheckpointError(
        f"`{one_line(spec)}` is no family file, so its sizes are fixed and no tiny checkpoint fits it; "
        "pass a checkpoint as `--weights`"
    )


def _tiny_files(folder: Path) -> Files:
    files = Folder(folder)
    files.name = "the tiny checkpoint"
    return files


def _record(checkpoint: Checkpoint, length: int, seed: int, tiny: TinyRecipe | None) -> Recording:
    model = load_model(checkpoint)
    from compiler.tools.verify.capture import capture  # It imports torch, which is only now known to be there.

    provenance = Provenance(
        transformers=import_transformers().__version__,
        config=json.dumps(checkpoint.config),
        fingerprint=checkpoint.fingerprint(),
        tiny=tiny,
    )
    with failing_as(f"transformers cannot run {checkpoint.name} on {length:,} tokens", REMEDY if tiny else ""):
        return capture(model, _prompt(model.config, length, seed), provenance)


def _prompt(config: Any, length: int, seed: int) -> np.ndarray:
    """Random ids, without those that the config names: transformers gives padding and images their own meaning."""
    text = config.get_text_config()
    context = getattr(text, "max_position_embeddings", None)
    if isinstance(context, int) and 0 < context < length:
        raise RequestError(
            f"--length is {length:,}, but the config's context is {context:,}; lower it, or for a tiny checkpoint "
            f"add `--set max_position_embeddings={length}`"
        )
    settings = [*config.to_dict().items(), *text.to_dict().items()]
    special = [value for key, value in settings if "_token_" in key and isinstance(value, int)]
    ordinary = np.setdiff1d(np.arange(text.vocab_size), special)
    return np.random.default_rng(seed).choice(ordinary, length).astype(np.int32)
