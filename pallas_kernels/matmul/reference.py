"""The reference for the grouped GEMM, in plain JAX. Matrices that no tile names are never read."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.matmul import packed
from pallas_kernels.matmul.dense import dense_product
from pallas_kernels.matmul.matvec import matvec
from pallas_kernels.matmul.problem import Activation, Matrices, Tiles, activate, count_tiles


def multiply(
    inputs: jax.Array,
    matrices: Matrices,
    tiles: Tiles,
    targets: jax.Array | None,
    *,
    out: jax.ShapeDtypeStruct,
    activation: Activation | None,
) -> jax.Array:
    operands = inputs, matrices, tiles, targets
    in_turn = functools.partial(multiply_in_turn, shape=out.shape, activation=activation)
    if inputs.shape[1] == 1:
        at_once = functools.partial(multiply_at_once, shape=out.shape, activation=activation)
        result = lax.platform_dependent(*operands, cpu=in_turn, default=at_once)
    else:
        result = in_turn(*operands)
    return result.astype(out.dtype)[None]


def multiply_in_turn(
    inputs: jax.Array,
    matrices: Matrices,
    tiles: Tiles,
    targets: jax.Array | None,
    *,
    shape: tuple[int, ...],
    activation: Activation | None,
) -> jax.Array:
    """A loop over the tiles in use. On a GPU, the host waits for each of its conditions."""

    def one_tile(tile: jax.Array, result: jax.Array) -> jax.Array:
        rows = inputs[tile % len(inputs)]
        product = _tile_product(rows, matrices, tiles.groups[tile], activation)
        if targets is None:
            return lax.dynamic_update_slice_in_dim(result, product, tile * len(rows), axis=0)
        return _scatter(result, targets[tile, : len(rows)], product)

    used = count_tiles(inputs, targets, shape[0]) if tiles.used is None else tiles.used[0]
    return lax.fori_loop(0, used, one_tile, jnp.zeros(shape, jnp.float32))


def multiply_at_once(
    inputs: jax.Array,
    matrices: Matrices,
    tiles: Tiles,
    targets: jax.Array | None,
    *,
    shape: tuple[int, ...],
    activation: Activation | None,
) -> jax.Array:
    """Tiles of one row, in use or not. On a GPU the gather of their matrices fuses; the CPU would copy them all."""
    count = count_tiles(inputs, targets, shape[0])
    inputs = jnp.broadcast_to(inputs, (count, *inputs.shape[1:]))
    products = jax.vmap(lambda rows, group: _tile_product(rows, matrices, group, activation))
    result = products(inputs, tiles.groups[:count])[:, 0]
    return result if targets is None else _scatter(jnp.zeros(shape, jnp.float32), targets[:, 0], result)


def _tile_product(rows: jax.Array, matrices: Matrices, group: jax.Array, activation: Activation | None) -> jax.Array:
    weight, bias, _ = jax.tree.map(lambda stack: lax.dynamic_index_in_dim(stack, group, keepdims=False), matrices)
    if matrices.layout and len(rows) == 1:
        product = matvec(matrices.layout, weight, rows[0])[None]
    else:
        if matrices.layout:
            weight = packed.unpack(matrices.layout.packing, weight).astype(rows.dtype)
        product = dense_product(rows, weight, jnp.float32)
    if bias is not None:
        product += bias
    return activate(product, activation) if activation else product


def _scatter(result: jax.Array, targets: jax.Array, rows: jax.Array) -> jax.Array:
    return result.at[jnp.where(targets < 0, len(result), targets)].set(rows, mode="drop")
