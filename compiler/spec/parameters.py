"""The learned parameters that a spec implies. Every matrix is `[out, in]`, or `[expert, out, in]`."""

from compiler.ir.weights import Parameter, Shape
from compiler.spec.build import build_graph
from compiler.spec.tree import Spec


def parameters(spec: Spec) -> dict[str, Parameter]:
    """By full path, such as `layers.7.attention.q.weight`, in the order of execution."""
    weights = build_graph(spec).weights().values()
    return {source.path: source for weight in weights for source in weight.sources if source.path}


def parameter_shapes(spec: Spec) -> dict[str, Shape]:
    return {path: parameter.shape for path, parameter in parameters(spec).items()}
