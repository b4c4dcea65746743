"""The grouped GEMM for Hopper: a persistent, warp-specialised kernel that streams weights past a tile of tokens.

The weights are the wgmma's left operand, so a tile can be as narrow as 8 tokens, and packed ones expand in registers.
The producer copies by TMA, or gathers the tokens of an expert. Each consumer computes 64 outputs, with bias, activation
and scatter in its epilogue.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import hopper
from pallas_kernels.fragments import store_columns, swap_halves
from pallas_kernels.hopper import Backend, Ref, along_rows, divide
from pallas_kernels.matmul import evict_first, expansion, gather, scatter
from pallas_kernels.matmul.mxfp4 import BLOCK
from pallas_kernels.matmul.packed import LINE, Layout
from pallas_kernels.matmul.problem import Activation, Matrices, Tiles, count_tiles
from pallas_kernels.matmul.tiling import Tiling
from pallas_kernels.pipeline import Pipeline, warp_specialize


@dataclass(frozen=True)
class Config:
    """The kernel's static parameters."""

    tiling: Tiling
    activation: Activation | None
    width: int
    """Tokens in a tile."""
    most_tiles: int
    columns: int
    """Work items along the outputs. Each has 64 outputs for every consumer, except perhaps the last."""
    steps: int
    """Pipeline steps in a work item."""
    backend: Backend
    evict_first: bool
    """Most matrices meet one tile at most, so the L2 cache need not keep their weights."""
    early_steps: int
    """A block's first steps, whose weights the prologue copies."""

    @property
    def blocks(self) -> int:
        most_items = self.most_tiles * self.tiling.splits * self.columns
        resident = hopper.multiprocessors.value * self.tiling.blocks_per_multiprocessor
        return min(most_items, resident * self.tiling.waves)


class Inputs(NamedTuple):
    tokens: Ref
    """`[tiles, width, in]`, or `[1, width, in]` if all tiles have the same rows. With `sources`, `[tokens, in]`."""
    sources: Ref | None
    """`[tiles, width]`: the token in each row of each tile, or -1."""
    matrices: Ref
    """The refs of `Matrices`."""
    tiles: Ref | None
    """The refs of `Tiles`. None if there is one matrix."""
    targets: Ref | None
    """`[tiles, width or more]`: each token's row of the result, or -1. None if rows keep their order."""


class Scratch(NamedTuple):
    tokens: Ref
    """`[stages, width, depth * 64]`."""
    weights: Ref
    """`[stages, consumers * 64, depth * 64]`, or as many packed blocks."""
    staging: Ref | None
    """Where each consumer transposes a wide product."""
    pipeline: Pipeline
    weights_full: Ref | None
    """The barriers of weights that are copied by `evict_first`."""


class _WorkItem(NamedTuple):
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
    sources: jax.Array | None = None,
    out: jax.ShapeDtypeStruct,
    activation: Activation | None,
    tiling: Tiling,
    backend: Backend,
) -> jax.Array:
    """Launch `matmul_kernel`. Returns its split-K partials, `[splits, *out.shape]`."""
    out_features, in_features = matrices.sizes
    tiled = inputs if sources is None else sources
    most_tiles = count_tiles(tiled, targets, out.shape[0])
    steps = pl.cdiv(in_features, BLOCK * tiling.depth * tiling.splits)
    knows_its_weights = tiles is None and hopper.constant_weights.value
    config = Config(
        tiling,
        activation,
        width=tiled.shape[1],
        most_tiles=most_tiles,
        columns=pl.cdiv(out_features, BLOCK * tiling.warpgroups),
        steps=steps,
        backend=backend,
        evict_first=backend is Backend.HOPPER and most_tiles < 2 * len(matrices.weight),
        early_steps=min(steps, tiling.stages) if knows_its_weights else 0,
    )
    operands = Inputs(inputs, sources, matrices, tiles, targets)
    name = f"{matrices.layout.packing.kind}_matmul" if matrices.layout else "dense_matmul"
    if activation:
        name += f"_{activation.function}"
    # A profile tells the kernels of parallel branches apart by their names alone.
    name += "_" + "x".join(map(str, (len(matrices.weight), out_features, in_features)))
    run = hopper.launch(
        functools.partial(matmul_kernel, config),
        name,
        backend,
        blocks=config.blocks,
        warpgroups=tiling.warpgroups + 1,
        prologue=functools.partial(matmul_prologue, config),
        out_type=jax.ShapeDtypeStruct((tiling.splits, *out.shape), out.dtype),
        scratch_types=[declare_scratch(config, operands, out.dtype)],
    )
    return run(operands)


def declare_scratch(config: Config, inputs: Inputs, out_dtype: jnp.dtype) -> Scratch:
    tiling = config.tiling
    dtype = inputs.tokens.dtype
    if layout := inputs.matrices.layout:
        lines = tiling.depth // layout.blocks * layout.lines
        weights = plgpu.SMEM((tiling.stages, tiling.warpgroups, lines, LINE), jnp.uint32)
    else:
        weights = hopper.swizzled((tiling.stages, tiling.warpgroups * BLOCK, tiling.depth * BLOCK), dtype)
    staged = scatter.applies(config.width, out_dtype) and config.backend is Backend.HOPPER
    return Scratch(
        tokens=hopper.swizzled((tiling.stages, config.width, tiling.depth * BLOCK), dtype),
        weights=weights,
        staging=scatter.declare_staging(tiling.warpgroups, out_dtype) if staged else None,
        pipeline=Pipeline.declare(tiling.stages, copies=1 if config.evict_first else 2, consumers=tiling.warpgroups),
        weights_full=evict_first.declare_barriers(tiling.stages) if config.evict_first else None,
    )


def matmul_prologue(config: Config, inputs: Inputs, _result: Ref, scratch: Scratch) -> None:
    """The small kernel before a projection leaves the memory idle, so its first weights come for free."""

    @pl.when(lax.axis_index("warpgroup") == config.tiling.warpgroups)
    def _producer() -> None:
        if config.evict_first:
            evict_first.initialize_barriers(scratch.weights_full)
        if config.early_steps:
            item = _work_item(config, None, lax.axis_index("block"))
            pl.loop(0, config.early_steps)(lambda step: _copy_weights(config, inputs, scratch, item, step, stage=step))


def matmul_kernel(config: Config, inputs: Inputs, result: Ref, scratch: Scratch) -> None:
    """The body, for `config.blocks` blocks of `config.tiling.warpgroups` consumers and a producer."""
    warpgroup = lax.axis_index("warpgroup")
    tiles = config.most_tiles
    if inputs.tiles is not None and inputs.tiles.used is not None:
        tiles = inputs.tiles.used[0]
    warp_specialize(
        functools.partial(_produce, config, inputs, scratch),
        functools.partial(_consume, config, inputs, result, scratch, warpgroup),
        scratch.pipeline,
        warpgroup,
        items=tiles * config.tiling.splits * config.columns,
        blocks=config.blocks,
        consumers=config.tiling.warpgroups,
        reallocate_registers=config.tiling.warpgroups > 1 and config.width > 64,
    )


def _work_item(config: Config, tiles: Ref | None, index: jax.Array) -> _WorkItem:
    band, within_band = divide(index, config.tiling.band * config.columns)
    column, place = divide(within_band, config.tiling.band)
    tile, split = divide(band * config.tiling.band + place, config.tiling.splits)
    group = 0 if tiles is None else tiles.groups[tile]
    return _WorkItem(tile, group, split, column)


def _produce(config: Config, inputs: Inputs, scratch: Scratch, index: jax.Array, done: jax.Array) -> jax.Array:
    """Copy a work item's weights and tokens into the pipeline."""
    item = _work_item(config, inputs.tiles, index)
    first_step = item.split * config.steps
    tile = 0 if len(inputs.tokens) == 1 else item.tile
    features = scratch.tokens.shape[2]

    def finish_gather(step: jax.Array | int, in_flight: int) -> None:
        gather.wait_for_gathers(in_flight, config.backend)
        scratch.pipeline.arrive(done + step)

    def copy_item(width: int) -> None:
        @pl.loop(0, config.steps)
        def _(step: jax.Array) -> None:
            stage, full = scratch.pipeline.acquire(done + step)
            is_due = done + step >= config.early_steps if config.early_steps else True
            pl.when(is_due)(functools.partial(_copy_weights, config, inputs, scratch, item, step, stage))
            first_feature = (first_step + step) * features
            if inputs.sources is None:
                tokens = inputs.tokens.at[tile, pl.ds(0, width), pl.ds(first_feature, features)]
                plgpu.copy_gmem_to_smem(tokens, scratch.tokens.at[stage, pl.ds(0, width)], full)
            else:
                sources = inputs.sources.at[item.tile]
                gather.start_gather(inputs.tokens, sources, first_feature, scratch.tokens.at[stage], config.backend)
                pl.when(step > 0)(functools.partial(finish_gather, step - 1, in_flight=1))

    if inputs.sources is None:
        _at_narrowest_width(config, inputs.tiles, item.tile, copy_item)
    else:
        copy_item(config.width)
        finish_gather(config.steps - 1, in_flight=0)
    return done + config.steps


def _copy_weights(
    config: Config, inputs: Inputs, scratch: Scratch, item: _WorkItem, step: jax.Array, stage: jax.Array
) -> None:
    matrices = inputs.matrices
    rows, columns = scratch.weights.shape[1:3]
    row = item.column * rows
    column = (item.split * config.steps + step) * columns
    if matrices.layout and matrices.layout.header:
        column += matrices.layout.header
    if config.evict_first:
        evict_first.start_copy(matrices.weight, (item.group, row, column), scratch.weights, scratch.weights_full, stage)
    else:
        source = matrices.weight.at[item.group, pl.ds(row, rows), pl.ds(column, columns)]
        plgpu.copy_gmem_to_smem(source, scratch.weights.at[stage], scratch.pipeline.full.at[stage])


def _at_narrowest_width(config: Config, tiles: Ref | None, tile: jax.Array, body: Callable[[int], None]) -> None:
    """Run `body` at the narrowest of the tiling's widths that holds the tile's tokens."""
    narrower = config.tiling.narrower
    if not narrower or tiles is None or tiles.counts is None:
        body(config.width)
        return
    too_narrow = sum((tiles.counts[tile] > width).astype(jnp.int32) for width in narrower)
    lax.switch(too_narrow, [functools.partial(body, width) for width in (*narrower, config.width)])


def _consume(
    config: Config,
    inputs: Inputs,
    result: Ref,
    scratch: Scratch,
    warpgroup: jax.Array,
    index: jax.Array,
    done: jax.Array,
) -> jax.Array:
    """Compute this warpgroup's outputs of a work item."""
    item = _work_item(config, inputs.tiles, index)
    compute = functools.partial(_compute_item, config, inputs, result, scratch, warpgroup, item, done)
    _at_narrowest_width(config, inputs.tiles, item.tile, compute)
    return done + config.steps


def _compute_item(
    config: Config,
    inputs: Inputs,
    result: Ref,
    scratch: Scratch,
    warpgroup: jax.Array,
    item: _WorkItem,
    done: jax.Array,
    width: int,
) -> None:
    matrices = inputs.matrices
    layout = matrices.layout
    block = item.column * config.tiling.warpgroups + warpgroup
    # A consumer past the last output multiplies the zeros that TMA gives it, and stores nothing.
    blocks = matrices.sizes[0] // BLOCK
    exists = None
    if blocks % config.tiling.warpgroups:
        exists = block < blocks
        block = jnp.minimum(block, blocks - 1)

    # What the epilogue needs is loaded before the main loop, to hide its latency, unless registers are short.
    rows = None
    if width <= 32:
        rows = _load_targets(config, inputs.targets, item.tile, width)
    bias = None
    if matrices.bias is not None:
        own_bias = matrices.bias.at[item.group, pl.ds(block * BLOCK, BLOCK)]
        bias = plgpu.load(own_bias, layout=hopper.PER_ROW, optimized=False)
    row_scales = None
    if layout and layout.header:
        row_scales = expansion.load_row_scales(matrices.weight.at[item.group, block], config.backend)

    main_loop = functools.partial(_main_loop, config, scratch, layout, warpgroup, done)
    product = pl.run_scoped(main_loop, plgpu.ACC((BLOCK, width), jnp.float32))

    if layout:
        product *= expansion.remaining_factor(layout)
    if row_scales is not None:
        product *= along_rows(row_scales, product)
    if bias is not None:
        bias *= (item.split == 0).astype(jnp.float32)  # One split alone adds it.
        product += along_rows(bias, product)

    def store() -> None:
        gated = config.activation is not None and config.activation.gated
        values = _activated(config, product).astype(result.dtype)
        start = block * (BLOCK // 2 if gated else BLOCK)
        partial = result.at[item.split]
        if scratch.staging is not None and scatter.applies(width, result.dtype):
            targets = item.tile * config.width if inputs.targets is None else inputs.targets.at[item.tile]
            scatter.store_transposed(partial, targets, start, values, scratch.staging.at[warpgroup], upper_only=gated)
        else:
            targets = _load_targets(config, inputs.targets, item.tile, width) if rows is None else rows
            store_columns(partial, targets, start, values, config.backend, upper_only=gated)

    if exists is None:
        store()
    else:
        pl.when(exists)(store)


def _main_loop(
    config: Config, scratch: Scratch, layout: Layout | None, warpgroup: jax.Array, done: jax.Array, accumulator: Ref
) -> jax.Array:
    """Accumulate `[64, width]`: this warpgroup's weights times the transposed tokens."""
    width = accumulator.shape[1]

    @pl.loop(0, config.steps)
    def _(step: jax.Array) -> None:
        stage = scratch.pipeline.wait(done + step)
        if config.evict_first:
            evict_first.wait_for_copy(scratch.weights_full, done + step)
        for index in range(config.tiling.depth):
            features = pl.ds(index * BLOCK, BLOCK)
            tokens = scratch.tokens.at[stage, pl.ds(0, width), features]
            if layout:
                slab, block = divmod(index, layout.blocks)
                words = scratch.weights.at[stage, warpgroup, pl.ds(slab * layout.lines, layout.lines)]
                weights = expansion.expand(layout, words, block, config.backend)
            else:
                weights = scratch.weights.at[stage, pl.ds(warpgroup * BLOCK, BLOCK), features]
            plgpu.wgmma(accumulator, weights, tokens.T)
            if config.tiling.reuse_registers and 0 < index < config.tiling.depth - 1:
                plgpu.wgmma_wait(1)
        plgpu.wgmma_wait(0)
        scratch.pipeline.release(stage)

    return accumulator[...]


def _load_targets(config: Config, targets: Ref | None, tile: jax.Array, width: int) -> jax.Array:
    if targets is None:
        return tile * config.width + plgpu.broadcasted_iota(jnp.int32, (width,), 0, layout=hopper.PER_COLUMN)
    return plgpu.load(targets.at[tile, pl.ds(0, width)], layout=hopper.PER_COLUMN, optimized=False)


def _activated(config: Config, product: jax.Array) -> jax.Array:
    """A gated activation leaves its 32 outputs in the gates' rows: the first 8 of every 16."""
    if not config.activation:
        return product
    return config.activation(product, swap_halves(product, config.backend) if config.activation.gated else None)
