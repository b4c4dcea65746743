"""The functions that equations can call."""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

type Primitive = Callable[..., Any]
"""It takes the `Line` that calls it, then the equation's arguments, which are checked against its annotations.

A last parameter called `settings` is a pydantic model, which collects the other keywords.
"""

_PRIMITIVES: dict[str, Primitive] = {}


def primitive[F: Primitive](function: F) -> F:
    """Lets equations call a function by its name, without a trailing underscore."""
    register(function.__name__.removesuffix("_"), function)
    return function


def register(name: str, function: Primitive) -> None:
    assert name not in _PRIMITIVES, f"two primitives are called {name}"
    _PRIMITIVES[name] = function


@functools.cache
def primitives() -> dict[str, Primitive]:
    """Those of every module in this package."""
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        importlib.import_module(f"{__package__}.{module.name}")
    return _PRIMITIVES
