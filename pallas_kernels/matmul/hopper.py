"""The grouped matmul for Hopper, which streams weights past a tile of tokens.

The weights are the wgmma's left operand, so a tile can be as narrow as 8 tokens, and MXFP4 is expanded in registers.
One warpgroup copies; each of the others computes 64 outputs.
"""

import functools
from dataclasses import dataclass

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
from pallas_kernels.matmul.problem import Activation, Matrices, Tiles


@dataclass(frozen=True)
class Tiling:
    warpgroups: int
    """How many compute. It divides the outputs' blocks of 64."""
    depth: int
    """Blocks of 64 inputs per pipeline step. It divides their number."""
    stages: int
    blocks_per_multiprocessor: int = 1
    narrower: tuple[int, ...] = ()
    """Widths, in rising order, at which a tile that is not full is computed."""


def multiply(
    inputs: jax.Array,
    matrices: Matrices,
    tiles: Tiles,
    targets: jax.Array,
    *,
    out: jax.ShapeDtypeStruct,
    activation: Activation | None,
    tiling: Tiling,
    backend: Backend,
) -> jax.Array:
    (outputs, depth), packed, consumers = matrices.sizes, matrices.packed, tiling.warpgroups
    shared_inputs, width = len(inputs) == 1, inputs.shape[1]
    columns, steps = outputs // (BLOCK * consumers), depth // (BLOCK * tiling.depth)
    blocks = min(len(targets) * columns, hopper.MULTIPROCESSORS * tiling.blocks_per_multiprocessor)
    gated = bool(activation and activation.gated)
    needs_registers = consumers > 1 and width > 64

    def kernel(inputs: Ref, matrices: Ref, tiles: Ref, targets: Ref, result: Ref, *scratch: Ref) -> None:
        x_slots, w_slots, barriers = scratch
        stages, warpgroup, items = Stages(*barriers), lax.axis_index("warpgroup"), tiles.used[0] * columns

        def copy_item(item: jax.Array, done: jax.Array) -> jax.Array:
            tile, column = divide(item, columns)
            weight = matrices.weight.at[tiles.groups[tile]]
            rows, span = (w_slots.shape[1], w_slots.shape[2])

            @pl.loop(0, steps)
            def _(step: jax.Array) -> None:
                slot, arrived = stages.claim(done + step)
                source = weight.at[pl.ds(column * rows, rows), pl.ds(step * span, span)]
                plgpu.copy_gmem_to_smem(source, w_slots.at[slot], arrived)
                along = pl.ds(step * x_slots.shape[2], x_slots.shape[2])
                plgpu.copy_gmem_to_smem(inputs.at[0 if shared_inputs else tile, :, along], x_slots.at[slot], arrived)

            return done + steps

        def accumulate(done: jax.Array, accumulator: Ref) -> jax.Array:
            @pl.loop(0, steps)
            def _(step: jax.Array) -> None:
                slot = stages.take(done + step)
                for index in range(tiling.depth):
                    along = pl.ds(index * BLOCK, BLOCK)
                    if packed:
                        block = mxfp4.expand(
                            w_slots.at[slot, warpgroup, pl.ds(index * BLOCK_ROWS, BLOCK_ROWS)], backend
                        )
                    else:
                        block = w_slots.at[slot, pl.ds(warpgroup * BLOCK, BLOCK), along]
                    plgpu.wgmma(accumulator, block, x_slots.at[slot, pl.ds(0, accumulator.shape[1]), along].T)
                plgpu.wgmma_wait(0)
                if packed:
                    plgpu.commit_smem()  # Orders the loads above before the copy that refills the slot.
                stages.release(slot)

            return accumulator[...]

        def compute_tile(tile: jax.Array, block: jax.Array, done: jax.Array, tokens: int) -> None:
            if matrices.bias is not None:
                own_bias = matrices.bias.at[tiles.groups[tile], pl.ds(block * BLOCK, BLOCK)]
                bias = plgpu.load(own_bias, layout=hopper.PER_ROW, optimized=False)
            product = pl.run_scoped(functools.partial(accumulate, done), plgpu.ACC((BLOCK, tokens), jnp.float32))
            rows = plgpu.load(targets.at[tile, pl.ds(0, tokens)], layout=hopper.PER_COLUMN, optimized=False)
            if packed:
                product *= mxfp4.REMAINING_FACTOR
            if matrices.bias is not None:
                product += along_rows(bias, product)
            if activation:
                product = activation(product, swap_halves(product, backend) if gated else None)
            start = block * (BLOCK // 2 if gated else BLOCK)
            store_columns(result, rows, start, product.astype(out.dtype), backend, upper_only=gated)

        def compute_item(item: jax.Array, done: jax.Array) -> jax.Array:
            tile, column = divide(item, columns)
            at_width = functools.partial(compute_tile, tile, column * consumers + warpgroup, done)
            if tiling.narrower:
                choice = sum((tiles.counts[tile] > tokens).astype(jnp.int32) for tokens in tiling.narrower)
                lax.switch(choice, [functools.partial(at_width, tokens) for tokens in (*tiling.narrower, width)])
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
        out_type=out,
        scratch_types=(
            hopper.swizzled((tiling.stages, width, tiling.depth * BLOCK), inputs.dtype),
            w_slots,
            Stages.barriers(tiling.stages, copies=2, consumers=consumers),
        ),
    )(inputs, matrices, tiles, targets)
