import numpy as np
import pytest

import compiler
from tests.reference import tiny


@pytest.mark.slow
def test_activations_stay_finite_and_tokens_spread_over_the_experts(tmp_path):
    folder = tiny.gpt_oss(layers=12, experts=32, width=64).write(tmp_path)
    model = compiler.compile(folder, "random", kv_pages=32, kernels="xla")
    model.generate([[token] for token in range(8)], compiler.Sampling(max_tokens=20, temperature=0))
    assert 18 < model.stats()["experts_per_layer"] < 23  # Even routing of 8 tokens touches 21.
    assert 0.5 < model.logits(np.arange(128)).std() < 2


def test_weights_do_not_depend_on_the_dtype(tiny_gpt_oss):
    wide, narrow = (
        compiler.compile(tiny_gpt_oss, "random", dtype=d, kernels="xla", kv_pages=4) for d in ("float32", "bfloat16")
    )
    for name, array in wide.weights.items():
        np.testing.assert_array_equal(array, narrow.weights[name].astype(array.dtype))
    assert not np.array_equal(*(wide.weights[f"layers.{i}.attention.out.weight"] for i in (0, 1)))
