"""Finds the YAML files that ship with specjit, and the files that one file names."""

import functools
import os
from pathlib import Path
from typing import Literal

from compiler.quoting import shortened
from compiler.spec.document import Node
from compiler.spec.faults import Faults, show, suggest

type Shelf = Literal["models", "families", "checkpoints", "ops", "replies"]

YAML_SUFFIXES = (".yaml", ".yml")
_MAX_ANCESTORS = 16

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the folder inside the package. A checkout has it beside the package.
_ROOT = _PACKAGE / "specs" if (_PACKAGE / "specs").is_dir() else _PACKAGE.parent / "specs"
HARMLESS_KEYS = _ROOT / "harmless_keys.yaml"
TINY_SETTINGS = _ROOT / "tiny_settings.yaml"
DEVICES = _ROOT / "devices.yaml"


def bundled(shelf: Shelf) -> dict[str, Path]:
    return dict(_listing(_ROOT / shelf))


@functools.cache
def _listing(folder: Path) -> dict[str, Path]:
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def bundled_specs() -> list[str]:
    """The names that `load_spec` takes in place of a file."""
    return list(bundled("models"))


def follow(reference: Node, shelf: Shelf, faults: Faults, visiting: tuple[Path, ...] = ()) -> Path:
    """The file that `reference` names: a bundled one, or a path relative to the file that holds the reference."""
    name, known = reference.value, bundled(shelf)
    if not isinstance(name, str):
        raise faults.fatal(reference.place, f"expected a bundled name or the path of a YAML file, not {show(name)}")
    if name in known:
        path = known[name]
    elif not name.lower().endswith(YAML_SUFFIXES):
        raise faults.fatal(reference.place, f"`{name}` is not among the bundled {shelf}; {suggest(name, known)}")
    elif os.path.isfile(path := reference.place.file.parent / name):  # noqa: PTH113  Never raises, for any name.
        path = path.resolve()
    else:
        missing = reference.place.file.parent / shortened(name)
        raise faults.fatal(reference.place, f"there is no file {missing}; paths are relative to the file they are in")
    if path in visiting or len(visiting) > _MAX_ANCESTORS:
        raise faults.fatal(
            reference.place, f"`{name}` extends itself, or the chain is over {_MAX_ANCESTORS} files long"
        )
    return path
