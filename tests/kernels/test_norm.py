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
    random = np.random.default_rng(0)

    def normal(*shape, dtype=np.float32):
        return random.normal(0.3, 1, shape).astype(dtype)

    used = 2
    residual = normal(8, size)
    partials = normal(3, 8, size, dtype=jnp.bfloat16)
    weight = normal(size)
    bias = normal(size) if centered else None
    routing_weights = normal(3, 64) if weighted else None
    projection = (normal(outputs, size, dtype=jnp.bfloat16), normal(outputs)) if outputs else None

    addends = partials.astype(float)
    if weighted:
        routing_weights[1, 0] = 0
        partials[1, 0] = np.nan
        addends *= routing_weights[:, :8, None]
    total = residual + addends.sum(0)
    spread = total - total.mean(1, keepdims=True) if centered else total
    normed = spread / np.sqrt((spread**2).mean(1, keepdims=True) + 0.5) * weight
    if centered:
        normed += bias

    how = {"norm": Norm(size, 0.5, centered), "dtype": jnp.dtype("bfloat16"), "used": used, "backend": backend}
    results = add_normalize(residual, PartialSums(partials, routing_weights), weight, bias, projection, **how)
    ours = [np.asarray(result, float)[:used] for result in results]
    assert distance(ours[0], total[:used]) < 1e-6
    assert distance(ours[1], normed[:used]) < 3e-3
    if projection:
        assert distance(ours[2], ours[1] @ projection[0].astype(float).T + projection[1]) < 1e-5
