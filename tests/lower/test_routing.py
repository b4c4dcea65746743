import jax.numpy as jnp
import numpy as np
import pytest

from compiler.lower.routing import route
from compiler.spec.ops import Router

LOGITS = np.log([[1, 8, 2, 2, 4, 3]])  # Softmax: twentieths. Sigmoid: 1/2, 8/9, 2/3, 2/3, 4/5, 3/4.


@pytest.mark.parametrize(
    ("fields", "bias", "choices", "weights"),
    [
        ({"top_k": 2}, None, [1, 4], [2 / 3, 1 / 3]),
        ({"top_k": 4, "renormalize": False}, None, [1, 4, 5, 2], [0.4, 0.2, 0.15, 0.1]),
        ({"top_k": 2, "score": "sigmoid", "renormalize": False, "scale": 9.0}, None, [1, 4], [8, 7.2]),
        ({"top_k": 2, "score": "sigmoid"}, [1, 0, 0, 0, 0, 0], [0, 1], [9 / 25, 16 / 25]),
        ({"top_k": 2, "score": "sigmoid", "groups": {"count": 3, "keep": 1}}, None, [4, 5], [16 / 31, 15 / 31]),
    ],
)
def test_choices_and_weights(fields, bias, choices, weights):
    chosen, weighed = route(Router(**fields), jnp.array(LOGITS), bias and jnp.array(bias), jnp.array([True]))
    assert chosen.tolist() == [choices]
    np.testing.assert_allclose(weighed[0], weights, rtol=1e-5)


def test_padding_chooses_nothing_and_nan_stays_in_range():
    chosen, _ = route(Router(top_k=2), jnp.full((2, 6), np.nan), None, jnp.array([False, True]))
    assert chosen[0].tolist() == [-1, -1]
    assert set(chosen[1].tolist()) <= set(range(-1, 6))
