"""From a name or a file to a spec."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from compiler.errors import SpecError
from compiler.ops.recurrence import Recurrence
from compiler.quoting import quote, shortened, visible
from compiler.spec.build import build_graph
from compiler.spec.bundled import YAML_SUFFIXES, bundled
from compiler.spec.config import Config, parse_config, read_config
from compiler.spec.document import IN_MEMORY, Node, document_of, plain_data, read_document
from compiler.spec.expand import expand
from compiler.spec.family import FilledFamily, fill_family, find_family, is_family
from compiler.spec.faults import Faults, file_error, suggest
from compiler.spec.layers import fill_spec
from compiler.spec.literal import write_literal
from compiler.spec.outline import Outline, read_outline
from compiler.spec.tree import Functions, Spec
from compiler.spec.unread import describe_unread, unread_keys

type SpecSource = str | os.PathLike[str] | Mapping[str, Any] | None


@dataclass(frozen=True)
class _Draft:
    """An outline, and the config and family that it came from, if any."""

    outline: Outline
    origin: tuple[Config, FilledFamily] | None = None

    def notes(self) -> list[str]:
        return describe_unread(unread_keys(*self.origin)) if self.origin else []


def load_spec(source: SpecSource, config: Path | None = None, functions: Functions | None = None) -> Spec:
    """Reads a bundled spec by name, a spec or family file, a checkpoint folder or a `config.json`.

    A mapping stands for the content of one of those files. `config` fills a family file. Without a `source`, it
    fills the bundled family that matches it.
    """
    spec, _ = _load(source, config, _checked(functions))
    return spec


def load_with_notes(source: SpecSource, config: Path | None = None) -> tuple[Spec, list[str]]:
    """As `load_spec`, with lines that list the keys of the config that the spec does not use."""
    spec, draft = _load(source, config, {})
    return spec, draft.notes()


def literal_spec(source: SpecSource, config: Path | None = None) -> str:
    """YAML without expressions that loads to the same spec as `load_spec(source, config)`."""
    _, draft = _load(source, config, {})
    return "".join(f"# {line}\n" for line in draft.notes()) + write_literal(draft.outline)


def _load(source: SpecSource, config: Path | None, functions: Functions) -> tuple[Spec, _Draft]:
    faults = Faults()
    draft = _draft(source, config, faults)
    spec = expand(draft.outline, functions, faults)
    build_graph(spec, faults)  # Checks every shape.
    faults.warn_of_cautions()
    return replace(spec, outline=draft.outline, config=draft.origin[0].written if draft.origin else None), draft


def _checked(functions: Functions | None) -> Functions:
    if functions is None:
        return {}
    if not isinstance(functions, Mapping):
        raise SpecError(f"functions must be a mapping from names to functions, not {quote(functions)}")
    for name, function in functions.items():
        is_function = callable(function) or isinstance(function, Recurrence)
        if not (isinstance(name, str) and name.isidentifier() and is_function):
            raise SpecError(f"functions must map names to functions, not {quote(name)} to {quote(function)}")
    return dict(functions)


def _draft(source: SpecSource, config: Path | None, faults: Faults) -> _Draft:
    if source is None:
        if config is None:
            raise SpecError("there is no model: name a spec, or weights that come with a config.json")
        return _filled(None, read_config(config), faults)
    if isinstance(source, Mapping):
        if "model_type" in source:
            return _filled(None, parse_config(IN_MEMORY, json.dumps(plain_data(source), indent=2)), faults)
        return _from_document(document_of(source, faults), "spec", config, faults)
    path = _locate(source)
    if path.is_dir():
        if not os.path.isfile(path / "config.json"):  # noqa: PTH113  Never raises, for any folder.
            raise file_error(path, "the folder has no config.json; pass a spec, and the folder as its weights")
        return _filled(None, read_config(path / "config.json"), faults)
    if path.suffix.lower() == ".json":
        return _filled(None, read_config(path), faults)
    return _from_document(read_document(path, faults), path.stem, config, faults)


def _from_document(root: Node, name: str, config: Path | None, faults: Faults) -> _Draft:
    if not is_family(root):
        return _Draft(read_outline(fill_spec(root, faults), name, faults))
    if config is None:
        raise file_error(root.place.file, "a family needs a config.json to fill it; pass weights that come with one")
    return _filled(root, read_config(config), faults)


def _filled(root: Node | None, config: Config, faults: Faults) -> _Draft:
    root = root or find_family(config, faults)
    name = root.place.file.stem
    faults.footnote = f"The family {name} was filled from {config.path}."
    family = fill_family(root, config, faults)
    return _Draft(read_outline(family.spec, name, faults), (config, family))


def _locate(source: str | os.PathLike[str]) -> Path:
    if not isinstance(source, str | os.PathLike):
        raise SpecError(f"a spec is a bundled name, a path or a dict, not {quote(source)}")
    models = bundled("models")
    if isinstance(source, str) and source in models:
        return models[source]
    path = Path(source)
    try:
        path = path.expanduser()
    except (RuntimeError, ValueError):
        if not os.path.exists(path):  # noqa: PTH110
            raise file_error(path, f"`{path.parts[0]}` is no user's home folder; write the path in full") from None
    if source != "" and os.path.exists(path):  # noqa: PTH110  Never raises, for any name.
        return path
    if len(path.parts) > 1 or path.suffix.lower() in (*YAML_SUFFIXES, ".json"):
        raise file_error(path, "there is no such file or folder")
    raise SpecError(
        f"`{visible(shortened(str(source)))}` is no file, folder, bundled spec or Hugging Face id (`owner/name`); "
        + suggest(source, models)
    )
