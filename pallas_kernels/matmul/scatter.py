"""Stores a wide tile's product in whole cache lines, by transposing it in shared memory.

A thread holds the outputs of many tokens, so storing straight from its registers takes an instruction for every value.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, memref

from pallas_kernels.fragments import READ_ONLY, address, divmod_i32, i32, is_row, thread
from pallas_kernels.hopper import FRAGMENT, LANES, Ref

_CHUNK = 8
"""The values in a thread's 16 bytes."""
_BUFFER = 1280
"""Values. A round has 1,024, and a chunk of padding after each token keeps them out of each other's banks."""
STAGING_BYTES = 2 * _BUFFER * 2
"""For each consumer. With two buffers, a round needs only one barrier."""


def applies(width: int, dtype: jnp.dtype) -> bool:
    """The tokens must fill whole rounds, and `stmatrix` moves 16-bit values."""
    return width >= 64 and width % 32 == 0 and dtype.itemsize == 2


def declare_staging(consumers: int, dtype: jnp.dtype) -> Ref:
    return plgpu.SMEM((consumers, 2 * _BUFFER), dtype)


def store_transposed(
    result: Ref, rows: Ref | jax.Array, start: jax.Array, values: jax.Array, staging: Ref, *, upper_only: bool
) -> None:
    """As `fragments.store_columns`. `rows` is a ref of them in global memory, or the first of consecutive ones."""
    halves = 1 if upper_only else 2
    chunks_per_token = 4 * halves
    tokens_per_round = 128 // chunks_per_token
    pitch = (chunks_per_token + 1) * _CHUNK
    consecutive = rows.ndim == 0
    rows_type = plgpu.Layout.WG_SPLAT if consecutive else READ_ONLY

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), rows_type, FRAGMENT, plgpu.RefType()))
    def store(_: Any, result: ir.Value, rows: Any, values: mgpu.FragmentedArray, staging: ir.Value) -> None:
        def staged(buffer: int, token: ir.Value, chunk: ir.Value) -> ir.Value:
            offset = _sum(arith.muli(token, i32(pitch)), arith.muli(chunk, i32(_CHUNK)), i32(buffer * _BUFFER))
            return mgpu.utils.getelementptr(mgpu.utils.memref_ptr(staging), [offset], ir.IntegerType.get_signless(16))

        def row_of(token: ir.Value) -> ir.Value:
            if consecutive:
                return arith.addi(rows.registers.item(), token)
            return memref.load(rows, [arith.index_cast(ir.IndexType.get(), token)])

        # `stmatrix` writes four 8 x 8 matrices, and each lane says where one row of one of them goes.
        warp, lane = divmod_i32(thread(), LANES)
        matrix, token_in_matrix = divmod_i32(lane, 8)
        token_group, half = divmod_i32(matrix, halves)
        written = _sum(arith.muli(token_group, i32(8)), token_in_matrix), _sum(arith.muli(warp, i32(halves)), half)
        own_token, own_chunk = divmod_i32(thread(), chunks_per_token)

        rounds = values.registers.reshape(-1, 2)[:, :halves].reshape(-1, 4)
        own_rows = [row_of(_sum(own_token, i32(index * tokens_per_round))) for index in range(len(rounds))]
        chunk_type = ir.VectorType.get((4,), ir.IntegerType.get_signless(32))
        for index, (registers, row) in enumerate(zip(rounds, own_rows, strict=True)):
            _store_matrices(staged(index % 2, *written), list(registers))
            mgpu.warpgroup_barrier()
            chunk = llvm.load(chunk_type, staged(index % 2, own_token, own_chunk), alignment=16)
            with mgpu.when(is_row(row)):
                llvm.store(chunk, address(result, row, arith.muli(own_chunk, i32(_CHUNK))), alignment=16)
        if len(rounds) % 2:  # The next product begins with the same buffer.
            mgpu.warpgroup_barrier()

    store(result.at[:, pl.ds(start, chunks_per_token * _CHUNK)], rows, values, staging)


def _store_matrices(pointer: ir.Value, registers: list[ir.Value]) -> None:
    word = ir.IntegerType.get_signless(32)
    operands = [llvm.ptrtoint(word, pointer), *(llvm.bitcast(word, each) for each in registers)]
    instruction = "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [$0], {$1, $2, $3, $4};"
    llvm.inline_asm(ir.Type.parse("!llvm.void"), operands, instruction, "r,r,r,r,r,~{memory}", has_side_effects=True)


def _sum(first: ir.Value, *others: ir.Value) -> ir.Value:
    for other in others:
        first = arith.addi(first, other)
    return first
