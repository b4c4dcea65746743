import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.norm import Norm, add_normalize
from pallas_kernels.partial_sums import PartialSums
from tests.reference import distance


@pytest.mark.parametrize(
    ("size", "centered", "weighted", "outputs"), [(2880, False, True, 0), (192, True, False, 0), (576, False, False, 4)]
)
def test_sum_norm_and_projection(size, centered, weighted, outputs, backend):
    def normal(*shape, dtype=np.float32):
        return random.normal(0.3, 1, shape).astype(dtype)

    random, used = np.random.default_rng(0), 2
    residual, values, weight = normal(8, size), normal(3, 8, size, dtype=jnp.bfloat16), normal(size)
    bias, shares = normal(size) if centered else None, normal(3, 64) if weighted else None
    projection = (normal(outputs, size, dtype=jnp.bfloat16), normal(outputs)) if outputs else None
    if weighted:
        shares[1, 0] = 0
    total = residual + (values.astype(float) * (shares[:, :8, None] if weighted else 1)).sum(0)
    if weighted:
        values[1, 0] = np.nan
    spread = total - centered * total.mean(1, keepdims=True)
    normed = spread / np.sqrt((spread**2).mean(1, keepdims=True) + 0.5) * weight + (bias if centered else 0)

    how = {"norm": Norm(size, 0.5, centered), "dtype": jnp.dtype("bfloat16"), "used": used, "backend": backend}
    results = add_normalize(residual, PartialSums(values, shares), weight, bias, projection, **how)
    ours = [np.asarray(result, float)[:used] for result in results]
    assert distance(ours[0], total[:used]) < 1e-6
    assert distance(ours[1], normed[:used]) < 3e-3
    if projection:
        assert distance(ours[2], ours[1] @ projection[0].astype(float).T + projection[1]) < 1e-5
