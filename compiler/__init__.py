"""specjit compiles a YAML model spec into a jitted JAX program. Only the names below are public."""

import importlib
import sys
import types
from typing import TYPE_CHECKING, Any

from compiler.errors import CapabilityError, CheckpointError, Error, NumericalError, RequestError, SpecError
from compiler.quoting import quote

if TYPE_CHECKING:
    from compiler.api import compile, explain, lower
    from compiler.frontend.completion import Completion, Piece, ToolCall
    from compiler.frontend.request import Request
    from compiler.frontend.sampling import Sampling
    from compiler.lower.program import Program
    from compiler.model import Model
    from compiler.ops.recurrence import Recurrence
    from compiler.tools.profile.comparison import compare

__version__ = "0.1.0"

__all__ = [
    "CapabilityError",
    "CheckpointError",
    "Completion",
    "Error",
    "Model",
    "NumericalError",
    "Piece",
    "Program",
    "Recurrence",
    "Request",
    "RequestError",
    "Sampling",
    "SpecError",
    "ToolCall",
    "compare",
    "compile",
    "explain",
    "lower",
]

_HOMES = {
    "compare": "tools.profile.comparison",
    "compile": "api",
    "explain": "api",
    "lower": "api",
    "Program": "lower.program",
    "Recurrence": "ops.recurrence",
    "Model": "model",
    "Completion": "frontend.completion",
    "Piece": "frontend.completion",
    "ToolCall": "frontend.completion",
    "Request": "frontend.request",
    "Sampling": "frontend.sampling",
}


class _Package(types.ModuleType):
    """Imports each name at its first use, so that checking a spec does not wait for JAX."""

    def __getattr__(self, name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {quote(__name__)} has no attribute {quote(name)}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the subpackage `lower` must not hide the function of that name.
        if not (name in _HOMES and isinstance(value, types.ModuleType)):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return __all__


sys.modules[__name__].__class__ = _Package
