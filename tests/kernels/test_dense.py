import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.matmul.dense import dense_product
from tests.reference import distance

product = jax.jit(dense_product, static_argnums=2)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("tokens", [1, 2])
def test_products_are_summed_in_float32(dtype, tokens):
    random = np.random.default_rng(0)
    inputs, weight = (random.normal(size=(rows, 1000)).astype(dtype) for rows in (tokens, 37))
    expected = inputs.astype(float) @ weight.astype(float).T
    assert distance(np.asarray(product(inputs, weight, jnp.float32)), expected) < 1e-5
    assert product(inputs, weight, dtype).dtype == dtype


@pytest.mark.optimised
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_the_cpu_makes_no_copy_of_a_matrix_for_one_token(dtype):
    row, weight = (jax.device_put(np.ones((rows, 512), dtype), jax.devices("cpu")[0]) for rows in (1, 1024))
    memory = product.lower(row, weight, dtype).compile().memory_analysis()
    assert memory.temp_size_in_bytes < weight.nbytes / 10
