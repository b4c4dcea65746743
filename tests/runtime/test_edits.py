"""`model.weights`, assigned or edited."""

import numpy as np
import pytest

import compiler
from tests.reference.unpaged import Unpaged
from tests.runtime.checks import assert_exact, assert_idle, greedy, logprob_error, random_tokens

NAME = "layers.0.attention.out.weight"


def deleted(array):
    array.delete()
    return array


@pytest.fixture
def edited(windowed):
    """The reference, with that weight negated."""
    reference = Unpaged(*windowed)
    reference.parameter(NAME)[...] *= -1
    return reference


@pytest.fixture(autouse=True)
def restored(model):
    original = dict(model.weights)
    yield
    model.weights = original


@pytest.mark.parametrize("how", ["assigned", "edited", "edited with NumPy"])
def test_new_weights_take_effect_and_empty_the_prefix_cache(model, unpaged, edited, how):
    prompt = random_tokens(200, 30)
    assert_exact(unpaged, prompt, model.generate([prompt], greedy(4))[0])
    negated = -(np.asarray(model.weights[NAME]) if "NumPy" in how else model.weights[NAME])
    if how == "assigned":
        model.weights = model.weights | {NAME: negated}
    else:
        model.weights[NAME] = negated
    first, second = (model.generate([prompt], greedy(4))[0] for _ in range(2))
    assert (first.cached_tokens, second.cached_tokens) == (0, 28)
    assert_exact(edited, prompt, first)
    assert_exact(edited, prompt, second)
    assert logprob_error(unpaged, prompt, first) > 0.01


@pytest.mark.slow
def test_a_running_request_leaves_no_stale_page(model, edited):
    prompt = random_tokens(201, 20)
    stream = model.stream(prompt, greedy(130))
    history = prompt + next(stream).tokens
    model.weights[NAME] *= -1
    model.logits([1])
    history += [token for piece in stream for token in piece.tokens]
    assert len(history) == 150
    assert_exact(edited, history, model.generate([history], greedy(4))[0])
    assert_idle(model)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: weights | {NAME: deleted(weights[NAME] + 0)}, "was deleted or donated"),
        (lambda weights: None, "must be a dict of arrays"),
        (lambda weights: weights | {"extra": weights[NAME]}, "unknown name 'extra'"),
        (lambda weights: {name: weights[name] for name in weights if name != NAME}, f"lacks '{NAME}'"),
        (lambda weights: weights | {NAME: 0}, "must be an array, not 0"),
        (lambda weights: weights | {NAME: weights[NAME].T}, r"float32\[128, 64\], but .* float32\[64, 128\]"),
        (lambda weights: weights | {NAME: weights[NAME].astype("bfloat16")}, "is bfloat16"),
    ],
)
def test_weights_that_do_not_fit_are_refused(model, change, message):
    model.weights = change(model.weights)
    with pytest.raises(compiler.CheckpointError, match=message):
        model.generate([[1]])
