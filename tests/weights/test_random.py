import jax
import numpy as np

import compiler
from compiler.lower import emit
from tests.reference import tiny


def test_activations_stay_finite_and_tokens_spread_over_the_experts(tmp_path, monkeypatch):
    routed, route = [], emit.route

    def spy(*arguments):
        choices, weights = route(*arguments)
        jax.debug.callback(lambda chosen: routed.append(np.asarray(chosen)), choices)
        return choices, weights

    monkeypatch.setattr(emit, "route", spy)
    folder = tiny.gpt_oss(layers=12, experts=32, width=64).write(tmp_path)
    logits = compiler.compile(folder, "random", kv_pages=8, kernels="xla").logits(np.arange(128))
    assert 0.5 < logits.std() < 2
    assert len(routed) == 12
    for choices in routed:
        assert len(np.unique(choices)) >= 30
        assert len(np.unique(choices[-8:])) >= 15


def test_weights_do_not_depend_on_the_dtype(tiny_gpt_oss):
    wide, narrow = (
        compiler.compile(tiny_gpt_oss, "random", dtype=d, kernels="xla", kv_pages=4) for d in ("float32", "bfloat16")
    )
    for name, array in wide.weights.items():
        np.testing.assert_array_equal(array, narrow.weights[name].astype(array.dtype))
    assert not np.array_equal(*(wide.weights[f"layers.{i}.attention.out.weight"] for i in (0, 1)))
