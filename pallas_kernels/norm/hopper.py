"""Residual sum, norm and a narrow projection, for Hopper. A block folds one token into a fragment."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import hopper
from pallas_kernels.fragments import load_rows, store_rows
from pallas_kernels.hopper import MMA_ROWS, Backend, Ref
from pallas_kernels.norm.reference import Norm
from pallas_kernels.terms import Terms

_MOST_COLUMNS = 128


def fold_width(size: int) -> int | None:
    """The fewest columns in which `size` features fill at most the 64 rows of a fragment."""
    return next((n for n in range(8, _MOST_COLUMNS + 1, 8) if size % n == 0 and size <= n * MMA_ROWS), None)


def add_normalize(
    residual: jax.Array,
    terms: Terms,
    weight: jax.Array,
    bias: jax.Array | None,
    projection: tuple[jax.Array, jax.Array | None] | None,
    *,
    norm: Norm,
    dtype: jnp.dtype,
    used: int,
    backend: Backend,
) -> tuple[jax.Array, ...]:
    """With a projection, several blocks repeat a token's norm, and each takes a few of the outputs."""
    tokens, columns = len(residual), fold_width(norm.size)
    assert columns
    height, outputs = norm.size // columns, len(projection[0]) if projection else 1
    most = max(1, 2 * hopper.MULTIPROCESSORS // used)
    sharers = max(count for count in range(1, most + 1) if outputs % count == 0)

    def kernel(gmem: dict[str, Ref], total_out: Ref, normed_out: Ref, *projected: Ref) -> None:
        token, sharer = hopper.divide(lax.axis_index("block"), sharers)
        row = hopper.row_numbers()
        inside = hopper.iota((MMA_ROWS, columns), 0) < height

        def load(name: str, vector: jax.Array | int = 0) -> jax.Array:
            return load_rows(gmem[name], vector * height + jnp.minimum(row, height - 1), backend).astype(jnp.float32)

        def add_up(fragment: jax.Array) -> jax.Array:
            return jnp.where(inside, fragment, 0).sum(axis=1).sum()

        # Every load comes first, so that they all wait for memory together.
        own = [sharer * (outputs // sharers) + index for index in range(outputs // sharers)] if projection else []
        directions = [load("projection", output) for output in own]
        offsets = [0.0 if gmem["offsets"] is None else gmem["offsets"][output] for output in own]
        gain, shift, total = load("weight"), 0.0 if bias is None else load("bias"), load("residual", token)
        for index in range(len(terms.values)):
            term = load("terms", index * tokens + token)
            if terms.shares is not None:
                share = gmem["shares"][index % len(terms.shares), token]
                term = jnp.where(jnp.full_like(term, share) != 0, term * share, 0)
            total += term

        centered = total - add_up(total) / norm.size if norm.centered else total
        normed = (centered * lax.rsqrt(add_up(centered * centered) / norm.size + norm.eps) * gain + shift).astype(dtype)
        target = jnp.where(row < jnp.where(sharer == 0, height, 0), token * height + row, -1)
        store_rows(total_out, target, total, backend)
        store_rows(normed_out, target, normed, backend)
        for output, direction, offset in zip(own, directions, offsets, strict=True):
            projected[0][token, output] = add_up(normed.astype(jnp.float32) * direction) + offset

    matrix, offsets = projection or (None, None)
    vectors = {"residual": residual, "terms": terms.values, "weight": weight, "bias": bias, "projection": matrix}
    out_type = [jax.ShapeDtypeStruct((tokens * height, columns), each) for each in (jnp.float32, dtype)]
    out_type += [jax.ShapeDtypeStruct((tokens, outputs), jnp.float32)] if projection else []
    name = "add_norm_project" if projection else "add_norm"
    run = hopper.launch(kernel, name, backend, blocks=used * sharers, warpgroups=1, out_type=out_type)
    folded = jax.tree.map(lambda array: array.reshape(-1, columns), vectors)
    return tuple(out.reshape(tokens, -1) for out in run(folded | {"shares": terms.shares, "offsets": offsets}))
