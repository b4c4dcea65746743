"""From a name or a file to a spec."""

import os
from pathlib import Path

from compiler.errors import SpecError
from compiler.spec.bundled import YAML_SUFFIXES, bundled
from compiler.spec.config import read_config
from compiler.spec.document import Node, read_document
from compiler.spec.expand import expand
from compiler.spec.family import fill_family, find_family, is_family
from compiler.spec.faults import Faults, suggest
from compiler.spec.literal import write_literal
from compiler.spec.outline import Outline, read_outline
from compiler.spec.tree import Spec

type SpecSource = str | os.PathLike[str] | None


def load_spec(source: SpecSource, config: Path | None = None) -> Spec:
    """Reads a bundled spec by name, a spec or family file, a checkpoint folder or a `config.json`.

    `config` fills a family file. Without a `source`, it fills the bundled family that matches it.
    """
    faults = Faults()
    return expand(_outline(source, config, faults), faults)


def literal_spec(source: SpecSource, config: Path | None = None) -> str:
    """YAML without expressions that loads to the same spec as `load_spec(source, config)`."""
    faults = Faults()
    outline = _outline(source, config, faults)
    expand(outline, faults)
    return write_literal(outline)


def _outline(source: SpecSource, config: Path | None, faults: Faults) -> Outline:
    if source is None:
        if config is None:
            raise SpecError("there is no model: name a spec, or weights that come with a config.json")
        return _filled(None, config, faults)
    path = _locate(source)
    if path.is_dir():
        if not (path / "config.json").is_file():
            raise SpecError(f"{path}: the folder has no config.json; pass a spec, and the folder as its weights")
        return _filled(None, path / "config.json", faults)
    if path.suffix.lower() == ".json":
        return _filled(None, path, faults)
    root = read_document(path, faults)
    if not is_family(root):
        return read_outline(root, path.stem, faults)
    if config is None:
        raise SpecError(f"{path}: a family needs a config.json to fill it; pass weights that come with one")
    return _filled(root, config, faults)


def _filled(family: Node | None, config_path: Path, faults: Faults) -> Outline:
    config = read_config(config_path)
    family = family or find_family(config, faults)
    faults.footnote = f"The family {family.place.file.stem} was filled from {config_path}."
    return read_outline(fill_family(family, config, faults), family.place.file.stem, faults)


def _locate(source: str | os.PathLike[str]) -> Path:
    models = bundled("models")
    if isinstance(source, str) and source in models:
        return models[source]
    path = Path(source).expanduser()
    if source != "" and path.exists():
        return path
    if len(path.parts) > 1 or path.suffix.lower() in (*YAML_SUFFIXES, ".json"):
        raise SpecError(f"{path}: there is no such file or folder")
    raise SpecError(f"`{source}` is no file, folder or bundled spec; {suggest(source, models)}")
