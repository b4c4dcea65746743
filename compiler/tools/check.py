"""Checks a spec, and a checkpoint against it, without loading JAX or any weights."""

import math

from compiler.spec.parameters import parameter_shapes
from compiler.weights.sources import resolve


def check(source: str, weights: str | None) -> str:
    """A summary of the model. Raises `SpecError` or `CheckpointError` with every fault found."""
    spec, files = resolve(source, weights)
    parameters = sum(map(math.prod, parameter_shapes(spec).values()))
    layers = f"{len(spec.layers)} layer{'s' if len(spec.layers) > 1 else ''}"
    summary = f"{spec.name} is valid: {layers}, {parameters:,} parameters, a context of {spec.context:,} tokens."
    if files is None:
        return summary

    from compiler.weights.binding import layout_of  # Imports NumPy, which a spec alone does without.

    layout = layout_of(spec, files)
    return f"{summary}\n{files.name} holds every parameter{f', in the {layout} layout' if layout else ''}."
