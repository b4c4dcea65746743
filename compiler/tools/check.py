"""Checks a spec, and a checkpoint against it, without loading JAX or any weights."""

import math

from compiler.spec.parameters import parameter_shapes
from compiler.weights.sources import resolve


def check(source: str, weights: str | None, revision: str | None = None) -> str:
    """A summary of the model. Raises `SpecError` or `CheckpointError` with every fault found."""
    spec, files = resolve(source, weights, revision)
    parameters = sum(map(math.prod, parameter_shapes(spec).values()))
    layers = f"{len(spec.layers)} layer{'s' if len(spec.layers) > 1 else ''}"
    summary = f"{spec.name} is valid: {layers}, {parameters:,} parameters, a context of {spec.context:,} tokens."
    if files is None:
        return summary

    # These import NumPy and tokenizers, which a spec alone does without.
    from compiler.runtime.vocabulary import load_vocabulary
    from compiler.weights.binding import layout_of

    layout = layout_of(spec, files)
    load_vocabulary(files)
    return f"{summary}\n{files.name} holds every parameter{f', in the {layout} layout' if layout else ''}."
