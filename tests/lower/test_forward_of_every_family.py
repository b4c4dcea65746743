"""`Program.forward` traces with a gradient and a hook for every family. `test_forward.py` checks the values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import compiler
from compiler.spec.parameters import parameter_shapes
from tests.reference import families

TOKENS = np.array([[1, 2, 3]])


def forward_and_parameters(name):
    program = compiler.lower(families.config_of(name))
    return program.forward, {
        path: np.zeros(shape, np.float32) for path, shape in parameter_shapes(program.spec).items()
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", families.BUNDLED)
def test_a_gradient_passes_through_a_hook(name):
    forward, parameters = forward_and_parameters(name)

    def total(parameters):
        return forward(parameters, TOKENS, lambda path, value: jax.tree.map(jnp.copy, value)).sum()

    gradients = jax.eval_shape(jax.grad(total), parameters)
    assert jax.tree.map(jnp.shape, gradients) == jax.tree.map(jnp.shape, parameters)


def test_a_hook_is_a_function_and_parameters_are_floats():
    forward, parameters = forward_and_parameters("llama")
    with pytest.raises(compiler.RequestError, match="intercept must be a function"):
        forward(parameters, TOKENS, {"layers.0": 0})
    with pytest.raises(compiler.CheckpointError, match=r"output\.final_norm\.weight must hold floats, not int8"):
        forward(parameters | {"output.final_norm.weight": np.ones(64, np.int8)}, TOKENS)
