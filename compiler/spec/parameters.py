"""The learned parameters that a spec implies. Every matrix is `[out, in]`, or `[expert, out, in]`."""

import functools
from collections.abc import Sequence
from fnmatch import fnmatchcase

from compiler.errors import CheckpointError
from compiler.ir.weights import Parameter, Shape
from compiler.quoting import quote
from compiler.spec.build import build_graph
from compiler.spec.tree import Spec


def parameters(spec: Spec) -> dict[str, Parameter]:
    """By full path, such as `layers.7.attention.q.weight`, in the order of execution."""
    return dict(_parameters(spec))


@functools.lru_cache(maxsize=4)  # Binding a checkpoint asks several times, and each would build the graph.
def _parameters(spec: Spec) -> dict[str, Parameter]:
    weights = build_graph(spec).weights().values()
    return {source.path: source for weight in weights for source in weight.sources if source.path}


def parameter_shapes(spec: Spec) -> dict[str, Shape]:
    return {path: parameter.shape for path, parameter in parameters(spec).items()}


def matching_paths(spec: Spec, patterns: Sequence[str]) -> list[str]:
    """Those that match any of the shell patterns, or all if there are none."""
    paths = list(parameters(spec))
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise CheckpointError(f"a pattern is text, such as 'layers.0.*', not {quote(pattern)}")
        if not any(fnmatchcase(path, pattern) for path in paths):
            example = quote(paths[len(paths) // 2])
            raise CheckpointError(
                f"no parameter matches {quote(pattern)}; a pattern spans a whole path, like {example}"
            )
    return [path for path in paths if not patterns or any(fnmatchcase(path, pattern) for pattern in patterns)]
