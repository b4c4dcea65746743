"""Runs a spec block by block on the reference's residual stream, up to the first block that departs from it."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from compiler.lower.program import Program
from compiler.tools.verify.distance import error
from compiler.tools.verify.recording import Recording
from compiler.tools.verify.sketch import Sketch, sketch, sketch_routes
from pallas_kernels.experts.differentiable import Choices


@dataclass
class Trace:
    errors: dict[str, float] = field(default_factory=dict)
    """Of each block that ran, by spec path."""
    departing: str | None = None
    result: np.ndarray = field(default_factory=lambda: np.zeros(0))
    """Of the departing block."""
    probes: list[Sketch | None] = field(default_factory=list)
    """Its ops' and equations' results, in the order of execution. None stands for integers."""


class _DepartedError(Exception):
    """Ends the forward pass."""


def trace_blocks(program: Program, parameters: Mapping[str, jax.Array], recording: Recording) -> Trace:
    """Teacher forcing keeps one block's rounding out of the next, so that a tolerance need not grow with the depth."""
    trace = Trace()
    pending: list[Any] = []

    def intercept(path: str, value: Any) -> Any:
        if path not in recording.blocks:
            pending.append(value)
            return value
        result = np.asarray(value[0])
        trace.errors[path] = error(result, recording.blocks[path])
        if trace.errors[path] > recording.rounding.tolerance(path):
            trace.departing = path
            trace.result = result
            trace.probes = [_sketch(each) for each in pending]
            raise _DepartedError
        pending.clear()
        return recording.blocks[path][None]

    with contextlib.suppress(_DepartedError):
        program.forward(parameters, recording.tokens[None], intercept)
    return trace


def _sketch(value: Any) -> Sketch | None:
    if isinstance(value, Choices):
        return sketch_routes(np.asarray(value.experts[0]), np.asarray(value.weights[0]))
    array = np.asarray(value[0])
    return sketch(array) if array.dtype.kind == "f" else None
