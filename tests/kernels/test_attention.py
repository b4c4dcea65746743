import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.attention import Scores, paged_attention, unsupported_reason
from pallas_kernels.attention.tiling import Tiling
from pallas_kernels.hopper import Backend
from tests.kernels.backends import slow_in_the_interpreter
from tests.tiers import quick_only


@dataclasses.dataclass
class Case:
    rows: list  # (queries, length) of each sequence
    group: int = 8
    kv_heads: int = 1
    key_dim: int = 64
    value_dim: int = 64
    page: int = 16
    window: int | None = None
    soft_cap: float | None = None
    chunk: int | None = None
    sinks: bool = False
    dtype: str = "bfloat16"
    kv_dtype: str | None = None
    value_dtype: str | None = None
    tiling: Tiling | None = None


CASES = {
    "decode": Case([(1, 150), (0, 0), (1, 1), (1, 64)], kv_heads=2, sinks=True, tiling=Tiling(1, 64, 2)),
    "decode split": Case([(1, 300), (1, 3)], sinks=True, tiling=Tiling(1, 64, 2, splits=3)),
    "decode split without sinks": Case([(1, 70)], group=24, tiling=Tiling(1, 64, 2, splits=3)),
    "decode window": Case([(1, 333), (1, 20)], window=100, group=3, page=8),
    "decode float16, soft cap": Case([(1, 90)], soft_cap=2.0, dtype="float16", group=7, window=200),
    "decode 256": Case([(1, 70)], key_dim=256, value_dim=256, group=4, window=128, page=128),
    "decode folded": Case(
        [(1, 37), (0, 0), (1, 1)], kv_heads=8, sinks=True, window=21, tiling=Tiling(1, 128, 2, fold_heads=True)
    ),
    "decode folded, split": Case(
        [(1, 75)], kv_heads=2, group=3, page=8, tiling=Tiling(1, 64, 2, 1, 2, fold_heads=True)
    ),
    "decode fp8": Case([(1, 150)], kv_dtype="float8_e4m3fn", window=140),
    "decode fp8 values": Case([(1, 150)], value_dtype="float8_e4m3fn", window=140),
    "mixed": Case([(1, 70), (30, 30), (0, 0), (27, 200)], sinks=True),
    "prefill past its window": Case([(60, 190)], window=21, sinks=True),
    "prefill 32, without GQA": Case([(70, 75)], group=1, kv_heads=2, key_dim=32, value_dim=32, dtype="float16"),
    "prefill 96, group 3": Case([(50, 61)], group=3, key_dim=96, value_dim=96, soft_cap=2.0, page=24),
    "prefill 192 and 128, group 7": Case([(20, 90)], group=7, key_dim=192, value_dim=128, window=50),
    "prefill 256, group 24": Case([(5, 80)], group=24, key_dim=256, value_dim=256, page=64),
    "prefill split": Case([(1, 70), (11, 200)], sinks=True, tiling=Tiling(2, 64, 2, splits=2)),
    "prefill 80": Case([(9, 9)], key_dim=80, value_dim=80),
    "prefill fp8": Case([(20, 140)], kv_dtype="float8_e4m3fn", sinks=True),
    "prefill fp8 values": Case([(20, 140)], value_dtype="float8_e4m3fn"),
}

CHUNKED_ATTENTION = {
    "decode": Case([(1, 200), (0, 0), (1, 201), (1, 290), (1, 7)], chunk=100),
    "folded and split": Case(
        [(1, 140), (1, 76)], kv_heads=2, chunk=75, sinks=True, tiling=Tiling(1, 64, 2, splits=2, fold_heads=True)
    ),
    "across a boundary": Case([(20, 310)], chunk=150, tiling=Tiling(2, 64, 2, splits=2)),
    "many in a tile": Case([(1, 33), (23, 60)], group=5, chunk=3),
    "in a window": Case([(40, 130)], group=2, chunk=50, window=21),
}


def dense_attention(q, k, v, sinks, case):
    """Float64, unpaged, straight from the definition."""
    k, v = (np.repeat(x, case.group, axis=1) for x in (k, v))
    logits = np.einsum("qhd,khd->hqk", q, k) * case.key_dim**-0.5
    if case.soft_cap:
        logits = case.soft_cap * np.tanh(logits / case.soft_cap)
    distance = np.arange(len(k) - len(q), len(k))[:, None] - np.arange(len(k))
    visible = (distance >= 0) & (distance < (case.window or np.inf))
    if case.chunk:
        chunks = np.arange(len(k)) // case.chunk
        visible &= chunks[-len(q) :, None] == chunks
    weights = np.exp(logits) * visible
    denominator = weights.sum(-1, keepdims=True) + (0 if sinks is None else np.exp(sinks)[:, None, None])
    return np.einsum("hqk,khd->qhd", weights / denominator, v)


def paged_problem(case):
    """Pages in random order. Whatever no query can see is NaN, and table entries that none follows point to NaN."""
    random = np.random.default_rng(0)
    heads = case.group * case.kv_heads
    kv_dtype = jnp.dtype(case.kv_dtype or case.dtype)
    dtypes = kv_dtype, jnp.dtype(case.value_dtype or kv_dtype)
    width = max(length for _, length in case.rows) // case.page + 2
    free = list(1 + random.permutation(width * len(case.rows)))
    caches = [np.full((len(free) + 1, case.page, case.kv_heads, d), np.nan) for d in (case.key_dim, case.value_dim)]
    sinks = random.normal(2, 1, heads).astype(np.float32) if case.sinks else None
    tables = np.zeros((len(case.rows), width), np.int32)
    rows = []
    queries = []
    expected = []
    for table, (count, length) in enumerate(case.rows):
        rows.append((sum(map(len, queries)), count, length, table))
        if not count:
            continue
        q = random.normal(0, 2, (count, heads, case.key_dim)).astype(jnp.dtype(case.dtype)).astype(float)
        k, v = (
            random.normal(size=(length, *cache.shape[2:])).astype(dtype).astype(float)
            for cache, dtype in zip(caches, dtypes, strict=True)
        )
        oldest = max(0, length - count + 1 - (case.window or length))
        if case.chunk:
            oldest = max(oldest, (length - count) // case.chunk * case.chunk)
        for entry in range(oldest // case.page, -(-length // case.page)):
            page = free.pop()
            tables[table, entry] = page
            for cache, fresh in zip(caches, (k, v), strict=True):
                part = fresh[entry * case.page :][: case.page]
                cache[page, : len(part)] = part
        queries.append(q)
        expected.append(dense_attention(q, k, v, sinks, case))
    queries = jnp.asarray(np.concatenate(queries), case.dtype)
    operands = (queries, *map(jnp.asarray, caches, dtypes), tables, np.array(rows, np.int32), sinks)
    return operands, np.concatenate(expected)


def run(case, operands, backend):
    scores = Scores(case.key_dim**-0.5, case.window, case.soft_cap, case.chunk)
    decode = all(count <= 1 for count, _ in case.rows)
    return paged_attention(*operands, scores=scores, decode=decode, backend=backend, tiling=case.tiling)


def check_attention(case, backend):
    operands, expected = paged_problem(case)
    result = np.asarray(run(case, operands, backend), float)
    np.testing.assert_allclose(result, expected, atol=0.012, rtol=0.01)
    reference = np.asarray(run(case, operands, Backend.XLA), float)
    np.testing.assert_allclose(result, reference, atol=0.012, rtol=0.01)


@pytest.mark.parametrize("name", quick_only(CASES, ["decode", "mixed"]))
def test_agrees_with_dense_attention_and_with_the_jax_reference(name, backend):
    check_attention(CASES[name], backend)


@pytest.mark.slow
@slow_in_the_interpreter
@pytest.mark.parametrize("name", CHUNKED_ATTENTION)
def test_chunked_attention(name, backend):
    check_attention(CHUNKED_ATTENTION[name], backend)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        Case([(1, 40 * row + 1) for row in range(70)], kv_heads=8, sinks=True),
        Case([(1, 700 * row + 3) for row in range(8)], kv_heads=8, sinks=True),
        Case([(1, 40 * row + 1) for row in range(20)], kv_heads=8, kv_dtype="float8_e4m3fn"),
        Case([(1, 40 * row + 1) for row in range(20)], kv_heads=8, value_dtype="float8_e4m3fn"),
        Case([(1, 900), (700, 1500), (333, 333)], kv_heads=8, sinks=True, window=128),
        Case([(1, 900), (700, 1500), (333, 333)], kv_heads=8, group=4, key_dim=128, value_dim=128),
        Case([(1, 40 * row + 1) for row in range(70)], kv_heads=8, group=5, key_dim=128, value_dim=128, chunk=1000),
        Case([(1, 900), (700, 1500), (333, 333)], kv_heads=8, group=5, key_dim=128, value_dim=128, chunk=512),
    ],
)
def test_blocks_that_take_many_items(case):
    operands, expected = paged_problem(case)
    np.testing.assert_allclose(np.asarray(run(case, operands, Backend.HOPPER), float), expected, atol=0.015, rtol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("splits", [1, 4])
def test_a_sink_counts_once(splits, backend):
    cache = jnp.ones((1, 16, 1, 64), jnp.bfloat16)
    rows = np.array([[0, 1, 9, 0]], np.int32)
    operands = jnp.zeros((1, 8, 64), jnp.bfloat16), cache, cache, np.zeros((1, 1), np.int32), rows, jnp.zeros(8)
    result = run(Case([(1, 9)], window=1, tiling=Tiling(1, 64, 2, splits=splits)), operands, backend)
    np.testing.assert_array_equal(np.asarray(result, float), 0.5)


@pytest.mark.parametrize(
    ("change", "word"),
    [({"dtype": "float32"}, "float32"), ({"dims": (72, 72)}, "72"), ({"group": 71}, "71"), ({"page": 4}, "page_size")],
)
def test_the_unsupported_reason_names_the_cause(change, word):
    fine = {"dtype": "bfloat16", "kv_dtypes": ("bfloat16", "bfloat16"), "group": 8, "dims": (64, 64), "page": 16}
    assert unsupported_reason(**fine) is None
    assert word in unsupported_reason(**fine | change)
