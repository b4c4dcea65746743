"""The grouped matmul for Hopper, which streams weights past a tile of tokens.

The weights are the wgmma's left operand, so a tile can be as narrow as 8 tokens, and MXFP4 is expanded in registers.
One warpgroup copies; each of the others computes 64 outputs.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import hopper
from pallas_kernels.fragments import store_columns, swap_halves
from pallas_kernels.hopper import Backend, Ref, Stages, along_rows, divide
from pallas_kernels.matmul import mxfp4
from pallas_kernels.matmul.mxfp4 import BLOCK, BLOCK_ROWS
from pallas_kernels.matmul.problem import Activation, Matrices, Tiles, count_tiles


@dataclass(frozen=True)
class Tiling:
    warpgroups: int
    """How many compute. It divides the outputs' blocks of 64."""
    depth: int
    """Blocks of 64 inputs per pipeline step. Those past the end are copied as zeros."""
    stages: int
    blocks_per_multiprocessor: int = 1
    narrower: tuple[int, ...] = ()
    """Widths, in rising order, at which a tile that is not full is computed."""
    splits: int = 1
    """The inputs are divided into this many parts, and each makes one term of the result."""


class _Item(NamedTuple):
    tile: jax.Array
    group: jax.Array | int
    split: jax.Array
    column: jax.Array


def multiply(
    inputs: jax.Array,
    matrices: Matrices,
    tiles: Tiles | None,
    targets: jax.Array | None,
    *,
    out: jax.ShapeDtypeStruct,
    activation: Activation | None,
    tiling: Tiling,
    backend: Backend,
) -> jax.Array:
    (outputs, depth), packed, consumers = matrices.sizes, matrices.packed, tiling.warpgroups
    shared_inputs, width = len(inputs) == 1, inputs.shape[1]
    most_tiles = count_tiles(inputs, targets, out.shape[0])
    columns, steps = outputs // (BLOCK * consumers), -(-depth // (BLOCK * tiling.depth * tiling.splits))
    blocks = min(most_tiles * tiling.splits * columns, hopper.MULTIPROCESSORS * tiling.blocks_per_multiprocessor)
    narrower = tiling.narrower if tiles and tiles.counts is not None else ()
    gated = bool(activation and activation.gated)
    needs_registers = consumers > 1 and width > 64

    def kernel(inputs: Ref, matrices: Ref, tiles: Ref, targets: Ref, result: Ref, *scratch: Ref) -> None:
        x_slots, w_slots, barriers = scratch
        stages, warpgroup = Stages(*barriers), lax.axis_index("warpgroup")
        items = (most_tiles if tiles is None or tiles.used is None else tiles.used[0]) * tiling.splits * columns

        def describe(item: jax.Array) -> _Item:
            rest, column = divide(item, columns)
            tile, split = divide(rest, tiling.splits)
            return _Item(tile, tiles.groups[tile] if tiles else 0, split, column)

        def copy_item(item: jax.Array, done: jax.Array) -> jax.Array:
            tile, group, split, column = describe(item)
            weight, first = matrices.weight.at[group], split * steps
            rows, span = w_slots.shape[1:3]

            @pl.loop(0, steps)
            def _(step: jax.Array) -> None:
                slot, arrived = stages.claim(done + step)
                source = weight.at[pl.ds(column * rows, rows), pl.ds((first + step) * span, span)]
                plgpu.copy_gmem_to_smem(source, w_slots.at[slot], arrived)
                along = pl.ds((first + step) * x_slots.shape[2], x_slots.shape[2])
                plgpu.copy_gmem_to_smem(inputs.at[0 if shared_inputs else tile, :, along], x_slots.at[slot], arrived)

            return done + steps

        def weight_block(slot: jax.Array, index: int) -> Ref:
            if packed:
                return mxfp4.expand(w_slots.at[slot, warpgroup, pl.ds(index * BLOCK_ROWS, BLOCK_ROWS)], backend)
            return w_slots.at[slot, pl.ds(warpgroup * BLOCK, BLOCK), pl.ds(index * BLOCK, BLOCK)]

        def accumulate(done: jax.Array, accumulator: Ref) -> jax.Array:
            @pl.loop(0, steps)
            def _(step: jax.Array) -> None:
                slot = stages.take(done + step)
                for index in range(tiling.depth):
                    tokens = x_slots.at[slot, pl.ds(0, accumulator.shape[1]), pl.ds(index * BLOCK, BLOCK)]
                    plgpu.wgmma(accumulator, weight_block(slot, index), tokens.T)
                plgpu.wgmma_wait(0)
                stages.release(slot)

            return accumulator[...]

        def load_targets(tile: jax.Array, tokens: int) -> jax.Array:
            if targets is None:
                return tile * width + plgpu.broadcasted_iota(jnp.int32, (tokens,), 0, layout=hopper.PER_COLUMN)
            return plgpu.load(targets.at[tile, pl.ds(0, tokens)], layout=hopper.PER_COLUMN, optimized=False)

        def compute_tile(item: _Item, done: jax.Array, tokens: int) -> None:
            tile, block = item.tile, item.column * consumers + warpgroup
            # What the epilogue needs is loaded first, to hide its latency, unless registers are short.
            early_rows = load_targets(tile, tokens) if tokens <= 32 else None
            if matrices.bias is not None:
                own_bias = matrices.bias.at[item.group, pl.ds(block * BLOCK, BLOCK)]
                bias = plgpu.load(own_bias, layout=hopper.PER_ROW, optimized=False)
            product = pl.run_scoped(functools.partial(accumulate, done), plgpu.ACC((BLOCK, tokens), jnp.float32))
            rows = load_targets(tile, tokens) if early_rows is None else early_rows
            if packed:
                product *= mxfp4.REMAINING_FACTOR
            if matrices.bias is not None:
                product += along_rows(bias * (item.split == 0).astype(jnp.float32), product)
            if activation:
                product = activation(product, swap_halves(product, backend) if gated else None)
            start = block * (BLOCK // 2 if gated else BLOCK)
            store_columns(result.at[item.split], rows, start, product.astype(out.dtype), backend, upper_only=gated)

        def compute_item(index: jax.Array, done: jax.Array) -> jax.Array:
            item = describe(index)
            at_width = functools.partial(compute_tile, item, done)
            if narrower:
                choice = sum((tiles.counts[item.tile] > tokens).astype(jnp.int32) for tokens in narrower)
                lax.switch(choice, [functools.partial(at_width, tokens) for tokens in (*narrower, width)])
            else:
                at_width(width)
            return done + steps

        @pl.when(warpgroup == consumers)
        def _copy() -> None:
            if needs_registers:
                hopper.share_registers(consumers, producer=True)
            stages.close(hopper.for_own_items(items, blocks, copy_item, jnp.int32(0)))

        @pl.when(warpgroup < consumers)
        def _compute() -> None:
            if needs_registers:
                hopper.share_registers(consumers, producer=False)
            hopper.for_own_items(items, blocks, compute_item, jnp.int32(0))

    if packed:
        w_slots = plgpu.SMEM((tiling.stages, consumers, tiling.depth * BLOCK_ROWS, 32), jnp.uint32)
    else:
        w_slots = hopper.swizzled((tiling.stages, consumers * BLOCK, tiling.depth * BLOCK), inputs.dtype)
    return hopper.launch(
        kernel,
        f"{'mxfp4' if packed else 'dense'}_matmul{'_' + activation.function if activation else ''}",
        backend,
        blocks=blocks,
        warpgroups=consumers + 1,
        out_type=jax.ShapeDtypeStruct((tiling.splits, *out.shape), out.dtype),
        scratch_types=(
            hopper.swizzled((tiling.stages, width, tiling.depth * BLOCK), inputs.dtype),
            w_slots,
            Stages.barriers(tiling.stages, copies=2, consumers=consumers),
        ),
    )(inputs, matrices, tiles, targets)
