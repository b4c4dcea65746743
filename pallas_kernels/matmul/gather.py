"""Gathers a tile's tokens into shared memory with `cp.async`, since Hopper's TMA copies only boxes."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, memref, nvvm

from pallas_kernels.fragments import READ_ONLY, address, divmod_i32, i32, is_row, thread
from pallas_kernels.hopper import Backend, Ref
from pallas_kernels.matmul.mxfp4 import BLOCK

_CHUNK = 8
"""The values in one copy of 16 bytes. Eight threads take a row of a block."""
ROWS_AT_ONCE = 16


def start_gather(tokens: Ref, sources: Ref, start: jax.Array, stage: Ref, backend: Backend) -> None:
    """Begin `stage[...] = tokens[sources, start : start + features]`, with zeros past the end of a row.

    A row whose source is negative keeps what it had.
    """
    width, features = stage.shape
    size = tokens.shape[1]
    if backend is Backend.INTERPRETER:
        padded = jnp.pad(tokens[...][sources[...]], ((0, 0), (0, features)))
        stage[...] = jax.lax.dynamic_slice_in_dim(padded, jnp.minimum(start, size), features, axis=1)
        return
    swizzled = plgpu.RefType((plgpu.TilingTransform((8, BLOCK)), plgpu.SwizzleTransform(128)))  # type: ignore[abstract]

    @plgpu.inline_mgpu(arg_types=(READ_ONLY, READ_ONLY, plgpu.Layout.WG_SPLAT, swizzled))
    def copy(_: Any, tokens: ir.Value, sources: ir.Value, start: mgpu.FragmentedArray, stage: ir.Value) -> None:
        own_row, chunk = divmod_i32(thread(), 8)
        first_column = arith.addi(start.registers.item(), arith.muli(chunk, i32(_CHUNK)))
        base = arith.addi(
            llvm.ptrtoint(first_column.type, mgpu.utils.memref_ptr(stage)), _offset(own_row, chunk, features)
        )
        first_rows = range(0, width, ROWS_AT_ONCE)
        rows = (arith.index_cast(ir.IndexType.get(), arith.addi(own_row, i32(first))) for first in first_rows)
        own_sources = [memref.load(sources, [row]) for row in rows]
        for first_row, source in zip(first_rows, own_sources, strict=True):
            for block in range(features // BLOCK):
                column = arith.addi(first_column, i32(block * BLOCK))
                in_row = arith.cmpi(arith.CmpIPredicate.ult, column, i32(size))
                target = arith.addi(base, i32(2 * (first_row * features + block * 8 * BLOCK)))
                bytes_read = arith.select(in_row, i32(2 * _CHUNK), i32(0))
                _copy_chunk(target, address(tokens, source, column), bytes_read, wanted=is_row(source))
        nvvm.cp_async_commit_group()

    copy(tokens, sources, start, stage)


def wait_for_gathers(in_flight: int, backend: Backend) -> None:
    """Until all but the last `in_flight` have arrived, where the tensor cores can read them."""
    if backend is not Backend.INTERPRETER:

        @plgpu.inline_mgpu()
        def wait(_: Any) -> None:
            nvvm.cp_async_wait_group(in_flight)

        wait()
    plgpu.commit_smem()


def _offset(row: ir.Value, chunk: ir.Value, features: int) -> ir.Value:
    """In bytes, within the first block. A tile has 8 rows of 128 bytes, and the swizzle permutes each row's chunks."""
    tile, row_in_tile = divmod_i32(row, 8)
    in_tile = arith.addi(arith.muli(row_in_tile, i32(128)), arith.muli(arith.xori(chunk, row_in_tile), i32(16)))
    return arith.addi(arith.muli(tile, i32(2 * 8 * features)), in_tile)


def _copy_chunk(target: ir.Value, source: ir.Value, bytes_read: ir.Value, *, wanted: ir.Value) -> None:
    instruction = "@$3 cp.async.cg.shared.global [$0], [$1], 16, $2;"
    llvm.inline_asm(
        ir.Type.parse("!llvm.void"), [target, source, bytes_read, wanted], instruction, "r,l,r,b", has_side_effects=True
    )
