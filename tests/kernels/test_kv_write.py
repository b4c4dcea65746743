import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import kv_cache_update, reshape_and_cache, store_decode
from pallas_kernels.attention import Scores, paged_attention
from pallas_kernels.hopper import Backend
from pallas_kernels.kv_write import write_slots
from tests.h100 import compile_for_h100, needs_cuda_compiler
from tests.hlo import kernel_calls
from tests.tiers import slow

DTYPES = ["float32", "float16", "bfloat16"]


def arrays(fresh, cache, dtype="float32", dims=(16, 8)):
    """Key, value, key cache and value cache, with different key and value sizes."""
    random = np.random.default_rng(0)
    return [random.normal(size=(*shape, d)).astype(jnp.dtype(dtype)) for shape in (fresh, cache) for d in dims]


def assert_written(results, inputs, places):
    """`places` maps an index of the caches to an index of the new keys and values. The rest is untouched."""
    for result, fresh, cache in zip(results, inputs[:2], inputs[2:], strict=True):
        expected = cache.copy()
        for target, source in places:
            expected[target] = fresh[source]
        assert result.dtype == cache.dtype
        np.testing.assert_array_equal(np.asarray(result, np.float32), expected.astype(np.float32))


@pytest.mark.parametrize("dtype", DTYPES)
def test_writes_slots_and_skips_those_outside(dtype, backend):
    inputs = arrays((25, 3), (8, 4, 3), dtype)
    slots = np.array([31, -1, 32, -32, 2**31 - 1, *range(20)], np.int32)
    places = [(divmod(slot, 4), token) for token, slot in enumerate(slots) if 0 <= slot < 32]
    assert_written(write_slots(*inputs, slots, backend=backend), inputs, places)


@pytest.mark.parametrize("dim", [128, slow(576)])
def test_writes_keys_alone(dim, backend):
    keys, _, cache, _ = arrays((3, 1), (2, 4, 1), "bfloat16", dims=(dim, 8))
    written, no_values = write_slots(keys, None, cache, None, np.array([6, -1, 1], np.int32), backend=backend)
    assert no_values is None
    expected = cache.copy()
    expected[1, 2] = keys[0]
    expected[0, 1] = keys[2]
    np.testing.assert_array_equal(np.asarray(written, np.float32), expected.astype(np.float32))


@pytest.mark.slow
def test_writes_heads_of_512(backend):
    inputs = arrays((2, 2), (2, 4, 2), "bfloat16", dims=(512, 512))
    results = write_slots(*inputs, np.array([6, 1], np.int32), backend=backend)
    assert_written(results, inputs, [((1, 2), 0), ((0, 1), 1)])


def test_fp8_pages_saturate(backend):
    fresh = jnp.tile(jnp.array([1e4, -1e4, 1.0, 0.3], jnp.bfloat16), (1, 1, 2))
    cache = jnp.zeros((1, 2, 1, 8), jnp.float8_e4m3fn)
    for result in write_slots(fresh, fresh, cache, cache, np.ones(1, np.int32), backend=backend):
        assert np.asarray(result, float)[0, 1, 0, :4].tolist() == [448, -448, 1, 0.3125]


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [Backend.XLA, Backend.HOPPER])
def test_the_top_page_of_a_huge_array_is_like_any_other(backend):
    pages = 2**18 + 8
    fresh = jnp.full((1, 8, 64), 3, jnp.bfloat16)
    write = jax.jit(write_slots, static_argnames="backend", donate_argnums=(2, 3))
    empty = [jnp.zeros((pages, 16, 8, 64), jnp.bfloat16) for _ in range(2)]
    caches = write(fresh, fresh, *empty, np.array([(pages - 1) * 16], np.int32), backend=backend)
    assert int(jax.jit(jnp.count_nonzero)(caches[1])) == 512
    tables = np.array([[pages - 1]], np.int32)
    rows = np.array([[0, 1, 1, 0]], np.int32)
    attended = paged_attention(fresh, *caches, tables, rows, scores=Scores(1.0), decode=True, backend=backend)
    assert (attended == 3).all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_reshape_and_cache(dtype):
    inputs = arrays((5, 2), (3, 4, 2), dtype)
    results = reshape_and_cache(*inputs, np.array([5, -1, 12, 11, 2**32 + 1]))
    assert_written(results, inputs, [((1, 1), 0), ((2, 3), 3)])


def test_on_hopper_an_unsupported_head_size_goes_through_xla_with_a_warning(monkeypatch):
    monkeypatch.setattr("pallas_kernels.kv_write.public.is_hopper", lambda device: True)
    inputs = arrays((1, 2), (3, 4, 2), dims=(12, 8))
    with pytest.warns(UserWarning, match="multiples of 8"):
        results = reshape_and_cache(*inputs, np.array([5]))
    assert_written(results, inputs, [((1, 1), 0)])


@pytest.mark.slow
@needs_cuda_compiler
def test_on_hopper_64_bit_jax_gets_the_kernel(monkeypatch):
    monkeypatch.setattr("pallas_kernels.kv_write.public.is_hopper", lambda device: True)
    key, value, *caches = arrays((2, 3, 3), (2, 3, 6))
    with jax.enable_x64(True):
        compiled = compile_for_h100(kv_cache_update, *caches, key, value, np.int64(2))
    assert kernel_calls(compiled.as_text()) == {"kv_write": 1}


def test_store_decode():
    inputs = arrays((6, 2), (4, 4, 2))
    tables = np.array([[2, 1], [0, 3], [0, 3], [3, -1], [9, 9], [3, 0]])
    results = store_decode(*inputs, tables, np.array([6, 0, 9, 5, 1, 4]))
    assert_written(results, inputs, [((1, 1), 0), ((3, 3), 5)])


@pytest.mark.parametrize(("position", "kept"), [(2, [0, 1, 2]), (4, [0, 1]), (-2, [2]), (6, [])])
def test_a_traced_position_never_shifts_the_write(position, kept):
    inputs = arrays((2, 3, 3), (2, 3, 6))
    key, value, key_cache, value_cache = inputs
    results = jax.jit(kv_cache_update)(key_cache, value_cache, key, value, position)
    assert_written(results, inputs, [(np.s_[:, :, position + n], np.s_[:, :, n]) for n in kept])


@pytest.mark.parametrize("position", [4, -1, jnp.array(5), 1.0, [0]])
def test_a_concrete_position_must_fit(position):
    key, value, key_cache, value_cache = arrays((2, 3, 3), (2, 3, 6))
    with pytest.raises(ValueError, match="position"):
        kv_cache_update(key_cache, value_cache, key, value, position)


def test_donated_caches_are_written_in_place():
    key, value, *caches = map(jnp.asarray, arrays((1, 2), (300, 4, 2)))
    before = [cache.unsafe_buffer_pointer() for cache in caches]
    results = jax.jit(reshape_and_cache, donate_argnums=(2, 3))(key, value, *caches, jnp.array([7]))
    assert [result.unsafe_buffer_pointer() for result in results] == before


@pytest.mark.parametrize(
    ("argument", "spoil", "message"),
    [
        (0, lambda x: x[0], "key must be"),
        (0, lambda x: x[:0], "non-empty"),
        (1, lambda x: x[:2], "value has tokens = 2"),
        (2, lambda x: x[..., :8], "key_cache has dim = 8"),
        (3, lambda x: x[:, :, :1], "value_cache has heads = 1"),
        (3, lambda x: x.astype(np.float16), "must agree"),
        (0, lambda x: x.astype(np.int32), "use one of"),
        (4, lambda x: x[:2], "3 rows"),
        (4, lambda x: x.astype(np.float32), "use integers"),
    ],
)
def test_bad_arguments_are_named(argument, spoil, message):
    arguments = [*arrays((3, 2), (3, 4, 2)), np.arange(3)]
    arguments[argument] = spoil(arguments[argument])
    with pytest.raises(ValueError, match=message):
        reshape_and_cache(*arguments)
