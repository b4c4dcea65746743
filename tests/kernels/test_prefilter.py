import jax
import jax.numpy as jnp
import numpy as np
import pytest

import compiler
from pallas_kernels.hopper import Backend
from pallas_kernels.matmul.linear import linear
from pallas_kernels.prefilter import make_prefilter, prefiltered_logits
from tests.kernels.backends import HOPPER
from tests.reference import PUBLISHED
from tests.tiers import quick_only


def gaussian(random, head, inputs):
    return head, inputs


def near_ties(random, head, inputs):
    """Every row has the same codes, so only the exact pass can tell them apart."""
    head[:] = head[0] + random.uniform(-0.01, 0.01, head.shape)
    head[:, 0] = 127
    return head, inputs


def rounding_against_the_best(random, head, inputs):
    """The worst case of the bound: all of the best row's errors lower its logit, and all of its rival's raise it."""
    head[:] = 0
    head[[5, -5], 1] = 127
    head[5, 2:] = 0.49
    head[-5, 2:] = 0.51
    head[5, 0] = 10
    inputs[:] = 1
    return head, inputs


def outliers(random, head, inputs):
    head[::7, 3] *= 1000
    inputs[:, 5] *= 1000
    return head * 10.0 ** random.uniform(-3, 0, (len(head), 1)), inputs


def tiny_weights(random, head, inputs):
    head[:64] = 0
    return near_ties(random, head, inputs)[0] * 1e-25, inputs


def tiny_inputs(random, head, inputs):
    head, inputs = rounding_against_the_best(random, head, inputs)
    return head, inputs * 1e-25


CASES = {
    each.__name__: each
    for each in (gaussian, near_ties, rounding_against_the_best, outliers, tiny_weights, tiny_inputs)
}


def operands(case, vocab, hidden, tokens):
    random = np.random.default_rng(0)
    pair = CASES[case](random, random.normal(size=(vocab, hidden)), random.normal(size=(tokens, hidden)))
    return (each.astype(jnp.bfloat16) for each in pair)


def prefiltered(head, inputs, backend, live=None, after=()):
    """The XLA back end would round the scaled codes to the dtype of the inputs."""
    live = np.ones(len(inputs), bool) if live is None else live
    prefilter = jax.jit(make_prefilter, static_argnums=1)(head, after)
    if backend is Backend.XLA:
        head, inputs = head.astype(np.float32), inputs.astype(np.float32)
    return np.asarray(prefiltered_logits(inputs, head, prefilter, live, backend=backend))


def assert_finds_the_largest(logits, head, inputs):
    exact = inputs.astype(float) @ head.astype(float).T
    np.testing.assert_array_equal(logits.argmax(1), exact.argmax(1))
    np.testing.assert_allclose(logits.max(1), exact.max(1), rtol=1e-5)


@pytest.mark.parametrize("case", quick_only(CASES, ["near_ties", "rounding_against_the_best"]))
@pytest.mark.parametrize("backend", [Backend.XLA, HOPPER], indirect=True)
def test_the_largest_logit_is_exact(case, backend):
    head, inputs = operands(case, 1024, 128, 3)
    assert_finds_the_largest(prefiltered(head, inputs, backend), head, inputs)


@pytest.mark.filterwarnings("error::FutureWarning")
def test_the_largest_logit_is_exact_with_64_bit_jax():
    head, inputs = operands("near_ties", 1024, 128, 1)
    with jax.enable_x64(True):
        assert_finds_the_largest(prefiltered(head, inputs, Backend.XLA), head, inputs)


@pytest.mark.slow
@pytest.mark.parametrize("backend", [Backend.INTERPRETER], indirect=True)
def test_the_kernels_find_the_largest_logit(backend):
    head, inputs = operands("rounding_against_the_best", 192, 64, 1)
    assert_finds_the_largest(prefiltered(head, inputs, backend), head, inputs)


@pytest.mark.slow
@pytest.mark.parametrize("where", ["head", "inputs"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_what_is_not_finite_shows_in_the_logits(where, value):
    arrays = dict(zip(("head", "inputs"), operands("gaussian", 1024, 128, 3), strict=True))
    arrays[where][1, 9] = value
    finite = np.isfinite(prefiltered(**arrays, backend=Backend.XLA)).all(1)
    assert finite.tolist() == ([False] * 3 if where == "head" else [True, False, True])


@pytest.mark.slow
@pytest.mark.parametrize("at", [30.0, 1.0], ids=["in range", "saturated"])
@pytest.mark.parametrize("backend", [Backend.XLA, HOPPER], indirect=True)
def test_the_first_of_the_largest_capped_logits_is_the_same(at, backend):
    def cap(logits):
        return at * jnp.tanh(logits / at)

    head, inputs = operands("gaussian", 4096, 128, 8)
    head[:1024] *= 0.1
    expected = np.asarray(cap((inputs.astype(float) @ head.astype(float).T).astype(np.float32)))
    assert ((expected == expected.max(1, keepdims=True)).sum(1) > 1).all() == (at == 1)
    logits = prefiltered(head, inputs, backend, after=(cap,))
    np.testing.assert_array_equal(cap(logits).argmax(1), expected.argmax(1))
    is_largest = expected == expected.max(1, keepdims=True)
    exact = inputs.astype(float) @ head.astype(float).T
    np.testing.assert_allclose(logits[is_largest], exact[is_largest], rtol=1e-4)


def recomputed_share(logits, head, inputs):
    exact = inputs.astype(float) @ head.astype(float).T
    return (np.abs(logits - exact) < 2e-6 * np.abs(exact).max()).reshape(len(logits), -1, 64).all(2).mean()


@pytest.mark.slow
def test_padding_asks_for_no_exact_logits():
    head, inputs = operands("gaussian", 1024, 128, 3)
    inputs[1:] = [[0], [np.nan]]
    logits = prefiltered(head, inputs, Backend.XLA, live=np.array([True, False, False]))
    assert 0 < recomputed_share(logits[:1], head, inputs[:1]) < 0.25


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 8])
def test_at_full_width_the_largest_logit_has_the_bits_of_the_whole_matmul(tokens):
    head, inputs = operands("gaussian", 65536, 2880, tokens)
    whole = np.asarray(linear(inputs, head, dtype=jnp.float32, backend=Backend.HOPPER).total())
    logits = prefiltered(head, inputs, Backend.HOPPER)
    np.testing.assert_array_equal(logits.argmax(1), whole.argmax(1))
    np.testing.assert_array_equal(logits.max(1), whole.max(1))


@pytest.mark.slow
@pytest.mark.hub
def test_a_trained_head_needs_few_exact_logits():
    model = compiler.compile(PUBLISHED["smollm2"], dtype="float32", kv_pages=16)
    parameters = model.parameters()
    text = "The bound holds for any weights, but it saves time only if few tokens come near the best. " * 2
    values = {}
    model.program.forward(
        parameters, [model.tokenizer.encode(text).ids], lambda path, value: values.setdefault(path, value)
    )
    head = np.asarray(parameters["input.embedding.weight"]).astype(jnp.bfloat16)
    inputs = np.asarray(values["output.final_norm"])[0].astype(jnp.bfloat16)
    prefilter, wide = jax.jit(make_prefilter)(head), head.astype(np.float32)
    rows = inputs.astype(np.float32)[:, None]
    logits = np.concatenate(
        [prefiltered_logits(row, wide, prefilter, np.ones(1, bool), backend=Backend.XLA) for row in rows]
    )
    assert_finds_the_largest(logits, head, inputs)
    print(recomputed_share(logits, head, inputs))
    assert recomputed_share(logits, head, inputs) < 0.05
