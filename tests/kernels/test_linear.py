import math

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.matmul import Activation
from pallas_kernels.matmul.linear import linear
from tests.reference import distance

FUNCTIONS = {
    None: lambda x: x,
    "gelu": np.vectorize(lambda x: x * (1 + math.erf(x / math.sqrt(2))) / 2),
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: np.maximum(x, 0),
}


@pytest.mark.parametrize(
    ("tokens", "function", "split"),
    [(1, None, False), (8, None, True), (3, "gelu", True), (24, "gelu_tanh", False), (8, "relu", False)],
)
def test_projection(tokens, function, split, backend):
    random = np.random.default_rng(0)
    inputs, weight = (random.normal(0, 0.3, (rows, 512)).astype(jnp.bfloat16) for rows in (tokens, 128))
    bias = random.normal(size=128).astype(np.float32)
    activation = Activation(function, gated=False) if function else None
    partials = linear(
        inputs, weight, bias, activation=activation, dtype=jnp.dtype("float32"), split=split, backend=backend
    )
    expected = FUNCTIONS[function](inputs.astype(float) @ weight.astype(float).T + bias)
    assert distance(np.asarray(partials.total()), expected) < 1e-5
