import math

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.hopper import Backend, constant_weights, multiprocessors
from pallas_kernels.matmul import Activation
from pallas_kernels.matmul.linear import linear
from pallas_kernels.matmul.packed import pack
from pallas_kernels.matmul.tiling import Tiling
from tests.kernels.backends import HOPPER
from tests.kernels.quantised import PACKINGS, random_matrix
from tests.reference import distance
from tests.tiers import slow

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


@pytest.mark.parametrize("backend", [slow(Backend.INTERPRETER), HOPPER], indirect=True)
@pytest.mark.parametrize("name", [None, "int4-128-zeros", "fp8-128"])
@pytest.mark.parametrize("tiling", [Tiling(1, 2, stages=3), Tiling(1, 2, stages=3, splits=2)], ids=["long", "short"])
def test_constant_weights_are_copied_once_by_a_block_with_several_items(name, tiling, backend):
    random = np.random.default_rng(0)
    inputs = random.normal(0, 0.3, (8, 512)).astype(jnp.bfloat16)
    packing = PACKINGS.get(name)
    if packing:
        matrix, values = random_matrix(random, packing, 192, 512)
        weight = pack(packing, matrix)
    else:
        weight = values = random.normal(0, 0.3, (192, 512)).astype(jnp.bfloat16)
    results = []
    for constant in True, False:
        with constant_weights(constant), multiprocessors(2):
            partials = linear(inputs, weight, packing=packing, dtype=jnp.float32, backend=backend, tiling=tiling)
        results.append(np.asarray(partials.total()))
    np.testing.assert_array_equal(*results)
    bound = 2**-8 if packing else 1e-5  # The kernel rounds each scaled code to bfloat16.
    assert distance(results[0], inputs.astype(float) @ values.astype(float).T) < bound
