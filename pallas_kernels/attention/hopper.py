"""Paged attention for Hopper: one kernel for decode rows and prefill chunks.

An item of work is a tile of one sequence's queries against one KV head. The heads of a group share their keys, so
they are packed with the tile's tokens into the 64 rows of a wgmma. One warpgroup copies pages; the others compute.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import hopper
from pallas_kernels.attention.problem import COUNT, FIRST, LENGTH, TABLE, Scores, chunk_start, cut_into_tiles
from pallas_kernels.fragments import load_rows, store_rows
from pallas_kernels.hopper import MMA_ROWS, Backend, Ref, Stages, along_rows, divide

LOG2_E = math.log2(math.e)
_LOWEST = -1e30  # Finite, so that a query that has seen no key yet never computes inf - inf.


@dataclass(frozen=True)
class Tiling:
    warpgroups: int
    """How many compute, on 64 rows each."""
    keys: int
    """Keys per pipeline step, a multiple of 64."""
    stages: int
    blocks_per_multiprocessor: int = 1
    splits: int = 1
    """Items that share a tile's keys between them, so that a small batch still fills the chip."""
    fold_heads: bool = False
    """Decode only. One item takes all of a row's heads: it sees each KV head's key as one more key, and masks the
    pairs that do not belong together. That wastes no more than padding a group to 64 rows, and pages stay whole."""


@dataclass(frozen=True)
class _Item:
    first: jax.Array
    count: jax.Array
    length: jax.Array
    table: jax.Array
    head: jax.Array
    split: jax.Array
    first_key: jax.Array
    steps: jax.Array


class _Softmax(NamedTuple):
    """The running state of an online softmax, in base 2."""

    mixed: jax.Array
    peak: jax.Array
    total: jax.Array


def attend(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    tables: jax.Array,
    rows: jax.Array,
    sinks: jax.Array | None,
    *,
    scores: Scores,
    decode: bool,
    tiling: Tiling,
    backend: Backend,
) -> jax.Array:
    fold = keys.shape[2] if tiling.fold_heads else 1
    if tiling.fold_heads:
        keys, values = (cache.reshape(len(cache), -1, 1, cache.shape[3]) for cache in (keys, values))
        scores = replace(scores, window=scores.window and scores.window * fold)
        scores = replace(scores, chunk=scores.chunk and scores.chunk * fold)
    tokens, heads, key_dim = queries.shape
    pages, page, kv_heads, value_dim = values.shape
    dtype, group, consumers = queries.dtype, heads // kv_heads, tiling.warpgroups
    tokens_per_warpgroup = MMA_ROWS // group
    piece = math.gcd(page, MMA_ROWS)  # Keys per copy.
    narrow = [name for name, cache in (("keys", keys), ("values", values)) if cache.dtype != dtype]
    tiles, used = (rows, None) if decode else cut_into_tiles(rows, tokens, consumers * tokens_per_warpgroup)
    items_per_tile = kv_heads * tiling.splits
    blocks = min(len(tiles) * items_per_tile, hopper.MULTIPROCESSORS * tiling.blocks_per_multiprocessor)

    def kernel(gmem: dict[str, Ref], *refs: Ref) -> None:
        *outputs, smem, (filled, drained), prepared = refs
        stages, warpgroup = Stages(filled, drained), lax.axis_index("warpgroup")
        items = (len(tiles) if decode else gmem["used"][0]) * items_per_tile

        def describe(index: jax.Array) -> _Item:
            tile, rest = divide(index, items_per_tile)
            split, head = divide(rest, kv_heads)
            first, count, length, table = (gmem["tiles"][tile, column] for column in (FIRST, COUNT, LENGTH, TABLE))
            length *= fold
            oldest = jnp.maximum(length - count + 1 - scores.window, 0) if scores.window else jnp.int32(0)
            if scores.chunk:
                oldest = jnp.maximum(oldest, chunk_start(length - count, scores.chunk))
            oldest -= lax.rem(oldest, piece)
            steps = lax.div(length - oldest + (tiling.keys - 1), tiling.keys)
            share = lax.div(steps + (tiling.splits - 1), tiling.splits)
            steps = jnp.maximum(jnp.minimum(steps - split * share, share), 0)
            return _Item(first, count, length, table, head, split, oldest + split * share * tiling.keys, steps)

        def copy_item(index: jax.Array, done: jax.Array) -> jax.Array:
            item = describe(index)

            @pl.loop(0, item.steps)
            def _(step: jax.Array) -> None:
                sources = []
                for offset in range(0, tiling.keys, piece):
                    key = item.first_key + step * tiling.keys + offset
                    entry, within = divide(jnp.minimum(key, item.length - 1), page)
                    # A page past the end of the array is copied as zeros, and costs no memory traffic.
                    number = jnp.where(key < item.length, gmem["tables"][item.table, entry], pages)
                    sources.append((number, pl.ds(lax.div(within, piece) * piece, piece), item.head))
                slot, arrived = stages.claim(done + step)
                for name in ("keys", "values"):
                    for position, source in enumerate(sources):
                        target = smem[name].at[slot, pl.ds(position * piece, piece)]
                        plgpu.copy_gmem_to_smem(gmem[name].at[source], target, arrived)

            return done + item.steps

        def take(item: _Item, step: jax.Array, done: jax.Array) -> jax.Array:
            """Wait until a step's keys and values are fit for the tensor cores."""
            slot, live = stages.take(done + step), item.length - item.first_key - step * tiling.keys

            @pl.when(True if narrow else (live < tiling.keys) & (lax.rem(live, piece) != 0))
            def _() -> None:
                pl.when(warpgroup == 0)(lambda: prepare(slot, live))
                if consumers > 1:
                    plgpu.barrier_wait(prepared.at[slot])

            return slot

        def prepare(slot: jax.Array, live: jax.Array) -> None:
            for name in narrow:
                for start in range(0, tiling.keys, MMA_ROWS):
                    span = (slot, pl.ds(start, MMA_ROWS))
                    _convert(
                        smem[name].at[span], smem[f"wide_{name}"].at[span], live - start if name == "values" else None
                    )
            if not narrow:
                block, within = divide(live, MMA_ROWS)
                last = smem["values"].at[slot, pl.ds(block * MMA_ROWS, MMA_ROWS)]
                _convert(last, last, within)
            plgpu.commit_smem()
            if consumers > 1:
                plgpu.barrier_arrive(prepared.at[slot])

        def attend_item(item: _Item, done: jax.Array, skipped: jax.Array) -> None:
            token, member = divide(hopper.row_numbers(), group)
            count = jnp.minimum(item.count - skipped, tokens_per_warpgroup)
            head = item.head * group + member
            row = jnp.where(token < count, (item.first + skipped + token) * heads + head, -1)
            peak, total = (plgpu.layout_cast(jnp.full(MMA_ROWS, x, jnp.float32), hopper.PER_ROW) for x in (_LOWEST, 0))
            if sinks is not None:
                counted = (item.split == 0).astype(jnp.float32)  # One split alone has the sink.
                peak, total = load_rows(gmem["sinks"], head, backend) * LOG2_E, total + counted
            own_queries = smem["queries"].at[warpgroup]
            own_queries[...] = load_rows(gmem["queries"], jnp.maximum(row, 0), backend)
            plgpu.commit_smem()
            earliest = item.length - item.count + skipped
            key_slots, value_slots = (smem[f"wide_{name}" if name in narrow else name] for name in ("keys", "values"))

            def step(index: jax.Array, state: _Softmax) -> _Softmax:
                slot, first_key = take(item, index, done), item.first_key + index * tiling.keys
                logits, factor = _logits(own_queries, key_slots.at[slot], scores)
                if fold > 1:
                    key_head = lax.rem(hopper.iota(logits.shape, 1), fold)
                    logits = jnp.where(key_head == along_rows(lax.div(member, group // fold), logits), logits, -jnp.inf)
                logits = _hide(logits, earliest, first_key, token, count, scores)
                state = _accumulate(state, logits, factor, value_slots.at[slot])
                stages.release(slot)
                return state

            mixed = plgpu.layout_cast(jnp.zeros((MMA_ROWS, value_dim), jnp.float32), hopper.FRAGMENT)
            mixed, peak, total = lax.fori_loop(0, item.steps, step, _Softmax(mixed, peak, total))
            mixed *= along_rows(1 / jnp.maximum(total, 1e-30), mixed)
            if tiling.splits == 1:
                store_rows(outputs[0], row, mixed.astype(dtype), backend)
            else:
                log_total = lax.broadcast_in_dim(peak + jnp.log(total) * LOG2_E, mixed.shape, [0])
                for output, result in zip(outputs, (mixed, log_total), strict=True):
                    store_rows(output.at[item.split], row, result, backend)

        def compute_item(index: jax.Array, done: jax.Array) -> jax.Array:
            item, skipped = describe(index), warpgroup * tokens_per_warpgroup
            lax.cond(
                skipped < item.count,
                lambda: attend_item(item, done, skipped),
                lambda: pl.loop(0, item.steps)(lambda step: stages.release(take(item, step, done))),
            )
            return done + item.steps

        @pl.when(warpgroup == consumers)
        def _copy() -> None:
            if consumers > 1:
                hopper.share_registers(consumers, producer=True)
            stages.close(hopper.for_own_items(items, blocks, copy_item, jnp.int32(0)))

        @pl.when(warpgroup < consumers)
        def _compute() -> None:
            if consumers > 1:
                hopper.share_registers(consumers, producer=False)
            hopper.for_own_items(items, blocks, compute_item, jnp.int32(0))

    smem = {"queries": hopper.swizzled((consumers, MMA_ROWS, key_dim), dtype)}
    for name, cache in (("keys", keys), ("values", values)):
        shape = tiling.stages, tiling.keys, cache.shape[3]
        smem[name] = hopper.swizzled(shape, cache.dtype)
        if name in narrow:
            smem[f"wide_{name}"] = hopper.swizzled(shape, dtype)
    if tiling.splits == 1:
        out_type = [jax.ShapeDtypeStruct((tokens * heads, value_dim), dtype)]
    else:
        out_type = [
            jax.ShapeDtypeStruct((tiling.splits, (len(rows) if decode else tokens) * heads, value_dim), jnp.float32)
        ] * 2
    operands = {"queries": queries.reshape(-1, key_dim), "keys": keys, "values": values, "sinks": sinks}
    outputs = hopper.launch(
        kernel,
        "decode_attention" if decode else "prefill_attention",
        backend,
        blocks=blocks,
        warpgroups=consumers + 1,
        out_type=out_type,
        scratch_types=(
            smem,
            Stages.barriers(tiling.stages, copies=2 * tiling.keys // piece, consumers=consumers),
            plgpu.Barrier(num_barriers=tiling.stages),
        ),
    )(operands | {"tables": tables, "tiles": tiles, "used": used})
    out = outputs[0] if tiling.splits == 1 else _join_splits(*outputs).astype(dtype)
    return jnp.pad(out, ((0, tokens * heads - len(out)), (0, 0))).reshape(tokens, heads, value_dim)


def _convert(source: Ref, target: Ref, live: jax.Array | None) -> None:
    """Copy 64 keys or values, with zeros past the `live` ones: an unused slot may hold NaN, and 0 * NaN is NaN."""
    block = plgpu.load(source, layout=hopper.FRAGMENT, optimized=source.dtype == target.dtype)
    if source.dtype != target.dtype:
        block = block.astype(jnp.float32).astype(target.dtype)
    target[...] = block if live is None else jnp.where(hopper.iota(block.shape, 0) < live, block, 0)


def _logits(queries: Ref, keys: Ref, scores: Scores) -> tuple[jax.Array, float]:
    """The logits in base 2, but for a factor that is cheaper to apply inside the exponential."""

    def product(accumulator: Ref) -> jax.Array:
        plgpu.wgmma(accumulator, queries, keys.T)
        return accumulator[...]

    logits = pl.run_scoped(product, plgpu.ACC((MMA_ROWS, keys.shape[0]), jnp.float32))
    if scores.soft_cap:
        return jnp.tanh(logits * (scores.scale / scores.soft_cap)), scores.soft_cap * LOG2_E
    return logits, scores.scale * LOG2_E


def _hide(
    logits: jax.Array, earliest: jax.Array, first_key: jax.Array, token: jax.Array, count: jax.Array, scores: Scores
) -> jax.Array:
    """Mask the keys that a query cannot see. The first query has the position `earliest`."""
    lead = earliest - first_key
    window = scores.window

    def mask(logits: jax.Array) -> jax.Array:
        key, own = hopper.iota((MMA_ROWS, logits.shape[1]), 1), token + lead
        visible = key <= along_rows(own, logits)
        if window:
            visible &= key > along_rows(own - window, logits)
        if scores.chunk:
            visible &= key >= along_rows(chunk_start(token + earliest, scores.chunk) - first_key, logits)
        return jnp.where(visible, logits, -jnp.inf)

    on_an_edge = lead < logits.shape[1] - 1
    if window:
        on_an_edge |= lead + count > window
    if scores.chunk:
        on_an_edge |= chunk_start(earliest + count - 1, scores.chunk) > first_key
    return lax.cond(on_an_edge, mask, lambda logits: logits, logits)


def _accumulate(state: _Softmax, logits: jax.Array, factor: float, values: Ref) -> _Softmax:
    peak = jnp.maximum(state.peak, logits.max(axis=1) * factor)
    decay = jnp.exp2(state.peak - peak)
    weights = jnp.exp2(logits * factor - along_rows(peak, logits))
    total = state.total * decay + weights.sum(axis=1)
    narrow = weights.astype(values.dtype)
    mix = pl.run_state(lambda accumulator: plgpu.wgmma(accumulator, narrow, values))
    return _Softmax(mix(plgpu.ACC.init(state.mixed * along_rows(decay, state.mixed))), peak, total)


def _join_splits(parts: jax.Array, log_totals: jax.Array) -> jax.Array:
    """Weigh each split by its share of the softmax. Unrolled and without a broadcast, XLA makes it one kernel."""
    peak = functools.reduce(jnp.maximum, log_totals)
    shares = [jnp.exp2(log_total - peak) for log_total in log_totals]
    return functools.reduce(jnp.add, map(jnp.multiply, shares, parts)) / functools.reduce(jnp.add, shares)
