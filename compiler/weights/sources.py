"""Interprets the pair of a spec and its weights, for `compile` and for every command."""

import os
import re
from pathlib import Path

from compiler.errors import CheckpointError
from compiler.spec import Spec, bundled_specs, literal_spec, load_spec
from compiler.weights.files import Files, locate

type Name = str | os.PathLike[str] | None

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.yaml)(?<!\.yml)(?<!\.json)")


def resolve(spec: Name, weights: Name, revision: str | None = None) -> tuple[Spec, Files | None]:
    """The spec, and the checkpoint's files unless the weights are random or absent.

    `spec` is a bundled name, a spec or family file, a `config.json`, a checkpoint folder or a Hugging Face id.
    The last two are also the weights, unless `weights` names others: "random", a folder or an id.
    """
    source, config, files = interpret(spec, weights, revision)
    return load_spec(source, config), files


def interpret(spec: Name, weights: Name, revision: str | None = None) -> tuple[Name, Path | None, Files | None]:
    """The spec's source, the config that fills it, and the checkpoint's files."""
    files = None if weights is None or weights == "random" else locate(weights, revision)
    if spec is None:
        return None, _config_of(files) if files else None, files
    if _is_checkpoint(spec):
        model = locate(spec, None if files else revision)
        return None, _config_of(model), model if weights is None else files
    return spec, files.find("config.json") if files else None, files


def literal(spec: Name, weights: Name, revision: str | None = None) -> str:
    """The spec that `resolve` gives, as YAML."""
    source, config, _ = interpret(spec, weights, revision)
    return literal_spec(source, config)


def _is_checkpoint(spec: str | os.PathLike[str]) -> bool:
    path = Path(spec).expanduser()
    if path.suffix in (".safetensors", ".gguf", ".bin") or "://" in str(spec):
        return True  # Not a usable one, but `locate` has the remedy.
    if not isinstance(spec, str):
        return path.is_dir()
    if spec in ("", *bundled_specs()):
        return False
    return path.is_dir() or (not path.exists() and bool(_HUB_ID.fullmatch(spec)))


def _config_of(files: Files) -> Path:
    if config := files.find("config.json"):
        return config
    raise CheckpointError(
        f"{files.name} has no config.json to derive a spec from; pass a spec, and this as its weights"
    )
