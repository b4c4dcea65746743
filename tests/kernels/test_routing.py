import math

import numpy as np
import pytest

from pallas_kernels.experts import Groups, OwnExperts, Router, route_unsupported_reason
from tests.kernels.backends import HOPPER
from tests.kernels.routing import route_for
from tests.tiers import slow

ODDS = [1, 8, 2, 2, 4, 3, 1e-9, 1e-9]  # Softmax: twentieths. Sigmoid: 1/2, 8/9, 2/3, 2/3, 4/5, 3/4.


def routed(router, logits, backend, *, bias=None, live=None, used=None, own=None, scale=None):
    """`[tokens, experts]`: the weight with which each token meets each expert, read back from the tiles."""
    tokens = len(logits)
    live = np.ones(tokens, bool) if live is None else live
    routes = route_for(backend, logits.astype(np.float32), bias, live, own, scale, router=router, used=used or tokens)
    weights = np.zeros(logits.shape)
    routing_weights = np.asarray(routes.weights)
    groups = np.asarray(routes.tiles.groups)
    tiles = None if routes.tiles.used is None else routes.tiles.used[0]
    for tile, targets in enumerate(np.asarray(routes.targets)[:tiles]):
        for row in np.flatnonzero(targets >= 0):
            choice, token = divmod(targets[row], tokens)
            assert token == (row if routes.sources is None else routes.sources[tile, row])
            assert routes.tiles.counts is None or row < routes.tiles.counts[tile]
            weights[token, groups[tile]] += routing_weights[choice, token]
    assert routes.touched[0] == weights.any(0).sum()
    assert not routing_weights[:, :tokens][:, ~live].any()
    return weights


@pytest.mark.slow
@pytest.mark.parametrize(
    ("router", "favoured", "expected"),
    [
        (Router(2), None, {1: 2 / 3, 4: 1 / 3}),
        (Router(4, renormalize=False), None, {1: 0.4, 4: 0.2, 5: 0.15, 2: 0.1}),
        (Router(2, sigmoid=True, renormalize=False, scale=9.0), None, {1: 8, 4: 7.2}),
        (Router(2, sigmoid=True), 0, {0: 9 / 25, 1: 16 / 25}),
        (Router(2, sigmoid=True, groups=Groups(4, 1, 2)), None, {4: 16 / 31, 5: 15 / 31}),
    ],
)
@pytest.mark.parametrize("used", [1, 8])
def test_choices_and_weights(router, favoured, expected, used, backend):
    bias = None if favoured is None else np.eye(8, dtype=np.float32)[favoured]
    weights = routed(router, np.log([ODDS] * 8), backend, bias=bias, live=np.arange(8) < used, used=used)
    np.testing.assert_allclose(weights[:used], [[expected.get(expert, 0) for expert in range(8)]] * used, rtol=1e-5)


@pytest.mark.slow
def test_an_experts_scale_applies_after_renormalising(backend):
    scale = np.arange(2, 10, dtype=np.float32)
    weights = routed(Router(2), np.log([ODDS] * 8), backend, live=np.arange(8) < 1, used=1, scale=scale)
    np.testing.assert_allclose(weights[0], [0, 3 * 2 / 3, 0, 0, 6 * 1 / 3, 0, 0, 0], rtol=1e-5)


def test_a_lone_token_that_is_padding_meets_no_expert(backend):
    assert not routed(Router(2), np.full((8, 8), np.nan), backend, live=np.zeros(8, bool), used=1).any()


@pytest.mark.slow
@pytest.mark.parametrize(("tokens", "experts"), [(8, 32), (16, 8), (32, 128), (40, 16), (300, 32)])
def test_each_live_token_meets_its_best_experts(tokens, experts, backend):
    logits = np.random.default_rng(0).normal(size=(tokens, experts))
    live = np.arange(tokens) % 5 != 3
    in_top_4 = logits >= np.sort(logits)[:, [-4]]
    expected = np.where(in_top_4, np.exp(logits), 0)
    expected /= expected.sum(1, keepdims=True)
    expected[~live] = 0
    logits[~live] = np.nan  # Padding can hold anything.
    np.testing.assert_allclose(routed(Router(4), logits, backend, live=live), expected, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("tokens", "experts", "own"), [(40, 8, None), (520, 8, None), (72, 16, (4, 6))])
def test_a_sort_of_uneven_loads_loses_no_route_and_wastes_no_tile(tokens, experts, own, backend):
    assert_sorted_into_tiles(tokens, experts, own, backend)


@pytest.mark.parametrize("hopper", [HOPPER])
@pytest.mark.parametrize(("tokens", "experts", "own"), [(4096, 32, None), (4104, 512, None), (1024, 256, (64, 64))])
def test_a_sort_of_thousands_of_tokens(tokens, experts, own, hopper):
    assert_sorted_into_tiles(tokens, experts, own, hopper)


def assert_sorted_into_tiles(tokens, experts, own, backend):
    logits = np.random.default_rng(tokens).normal(size=(tokens, experts)).astype(np.float32)
    logits[:, 5] += 20  # Every token, and so several tiles.
    logits[:, 6] -= 20
    live = np.arange(tokens) % 7 != 3
    first, count = own or (0, experts)
    own = own and OwnExperts(np.array([first], np.int32), count)
    routes = route_for(backend, logits, None, live, own, None, router=Router(4), used=tokens)

    chosen = np.argsort(-logits)[:, :4].T - first
    chosen[:, ~live] = -1
    [used] = routes.tiles.used
    targets, sources, groups, counts = (
        np.asarray(each)[:used] for each in (routes.targets, routes.sources, routes.tiles.groups, routes.tiles.counts)
    )
    width = targets.shape[1]
    np.testing.assert_array_equal(targets >= 0, np.arange(width) < counts[:, None])
    np.testing.assert_array_equal(sources, np.where(targets >= 0, targets % tokens, -1))
    for expert in range(count):
        expected = np.flatnonzero(chosen == expert)
        tiles = targets[groups == expert]
        assert len(tiles) == math.ceil(len(expected) / width)
        np.testing.assert_array_equal(np.sort(tiles[tiles >= 0]), expected)
    assert routes.touched[0] == len(set(groups))


def by_sorting(router, logits, bias, scale):
    """The same as `routed`, in NumPy."""
    scores = 1 / (1 + np.exp(-logits)) if router.sigmoid else np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    selection = scores + bias
    if router.groups:
        grouped = selection.reshape(len(logits), router.groups.count, -1)
        group_scores = np.sort(grouped)[..., -router.groups.score_top :].sum(-1)
        kept = group_scores >= np.sort(group_scores)[:, [-router.groups.keep]]
        selection = np.where(kept[..., None], grouped, -np.inf).reshape(logits.shape)
    weights = np.where(selection >= np.sort(selection)[:, [-router.top_k]], scores, 0)
    return weights / weights.sum(1, keepdims=True) * router.scale * scale


MANY_EXPERTS = Router(10)
DEEPSEEK_V3 = Router(8, sigmoid=True, scale=2.5, groups=Groups(8, 4, 2))


@pytest.mark.parametrize(
    ("router", "experts", "used"),
    [
        slow(MANY_EXPERTS, 512, 1),
        slow(MANY_EXPERTS, 512, 5),
        slow(Router(8), 256, 20),
        slow(DEEPSEEK_V3, 256, 1),
        slow(DEEPSEEK_V3, 64, 37),
        slow(Router(6, groups=Groups(8, 3, 1)), 160, 8),
        slow(Router(3, sigmoid=True, groups=Groups(3, 2, 5)), 24, 3),
        slow(MANY_EXPERTS, 512, 32),
        slow(DEEPSEEK_V3, 256, 24),
        slow(Router(4, groups=Groups(1, 1, 2)), 64, 16),
        slow(Router(4, groups=Groups(16, 6, 1)), 16, 8),
    ],
)
def test_many_experts_and_groups_of_them(router, experts, used, backend):
    tokens = used + -used % 8
    assert route_unsupported_reason(router, tokens, experts) is None
    random = np.random.default_rng(experts)
    logits = random.normal(size=(tokens, experts))
    bias = random.normal(-1, 0.02, experts).astype(np.float32)  # Scores below zero must sort as well.
    scale = random.normal(1, 0.1, experts).astype(np.float32)
    live = np.arange(tokens) < used
    weights = routed(router, logits, backend, bias=bias, live=live, used=used, scale=scale)
    np.testing.assert_allclose(weights, by_sorting(router, logits, bias, scale) * live[:, None], rtol=1e-4)


@pytest.mark.parametrize("used", [1, 8])
def test_a_device_keeps_the_routes_to_its_own_experts(used, backend):
    own = OwnExperts(np.array([2], np.int32), 3)
    weights = routed(
        Router(4, renormalize=False), np.log([ODDS] * 8), backend, live=np.arange(8) < used, used=used, own=own
    )
    np.testing.assert_allclose(weights[:used], [[0.1, 0, 0.2, 0, 0, 0, 0, 0]] * used, rtol=1e-5)
