"""Gathers and scatters between global memory and tensor-core fragments, which Pallas cannot express on Hopper.

In a `[64, n]` fragment, a thread holds two rows that lie 8 apart, and two adjacent columns of every 8.
The interpreter cannot run inline Mosaic, so each operation has a reference in plain Pallas beside it.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, memref, vector

from pallas_kernels.hopper import FRAGMENT, MMA_ROWS, PER_COLUMN, PER_ROW, Backend, Ref, along_rows, iota

# JAX 0.12 refuses a kernel that might write to an input. Before it, there was no way to promise otherwise.
READ_ONLY = plgpu.RefType(write=False) if hasattr(plgpu.RefType, "write") else plgpu.RefType()


def load_rows(ref: Ref, rows: jax.Array, backend: Backend) -> jax.Array:
    """`ref[rows]`, for 64 valid row numbers and a ref of one or two dimensions."""
    if backend is Backend.INTERPRETER:
        return ref[...][rows]
    shape = (MMA_ROWS, *ref.shape[1:])
    layout = FRAGMENT if len(shape) == 2 else PER_ROW

    @plgpu.inline_mgpu(
        arg_types=(READ_ONLY, PER_ROW), return_type=plgpu.ShapeDtypeStruct(shape, ref.dtype, layout=layout)
    )
    def gather(_: Any, source: ir.Value, rows: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        own = list(_scalars(rows))
        if len(shape) == 1:
            loaded = [_load(source, row, 0, 1) for row in own]
        else:
            loaded = [_load(source, row, column, 2) for column in _own_columns(shape[1]) for row in own]
        return from_registers(loaded, shape, layout, ref.dtype)

    return gather(ref, rows)


def store_rows(ref: Ref, rows: jax.Array, values: jax.Array, backend: Backend) -> None:
    """`ref[rows] = values` for a `[64, n]` fragment. Negative rows are skipped."""
    if backend is Backend.INTERPRETER:
        _store_each(ref, rows, slice(None), values)
        return

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), PER_ROW, FRAGMENT))
    def scatter(_: Any, target: ir.Value, rows: mgpu.FragmentedArray, values: mgpu.FragmentedArray) -> None:
        registers_by_row = values.registers.reshape(-1, 2).T
        for row, pairs in zip(_scalars(rows), registers_by_row, strict=True):
            with mgpu.when(is_row(row)):
                for column, pair in zip(_own_columns(values.shape[1]), pairs, strict=True):
                    _store(target, row, column, pair)

    scatter(ref, rows, values)


def store_columns(
    ref: Ref, rows: jax.Array, start: jax.Array | int, values: jax.Array, backend: Backend, *, upper_only: bool = False
) -> None:
    """`ref[rows, start:start + 64] = values.T`. Negative rows are skipped.

    With `upper_only`, only the first 8 of every 16 rows of `values` are stored, 32 in all.
    """
    kept = 1 if upper_only else 2
    if backend is Backend.INTERPRETER:
        values = values.reshape(4, 2, 8, -1)[:, :kept].reshape(32 * kept, -1)
        _store_each(ref, rows, pl.ds(start, len(values)), values.T)
        return

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), PER_COLUMN, FRAGMENT))
    def scatter(_: Any, target: ir.Value, rows: mgpu.FragmentedArray, values: mgpu.FragmentedArray) -> None:
        warp = arith.divui(thread(), i32(32))
        lane = arith.remui(thread(), i32(32))
        quad = arith.divui(lane, i32(4))
        first = arith.addi(arith.muli(warp, i32(8 * kept)), quad)
        registers = values.registers.reshape(-1, 2)
        for index, row in enumerate(_scalars(rows)):
            pair, element = divmod(index, 2)
            with mgpu.when(is_row(row)):
                for half in range(kept):
                    value = mgpu.utils.vector_slice(registers[pair, half], slice(element, element + 1))
                    _store(target, row, arith.addi(first, i32(8 * half)), value)

    scatter(ref.at[:, pl.ds(start, 32 * kept)], rows, values)


def scatter(ref: Ref, indices: jax.Array, values: jax.Array, layout: Any, backend: Backend) -> None:
    """`ref[indices] = values`, for a ref of one dimension and arrays in any layout. Negative indices are skipped."""
    if backend is Backend.INTERPRETER:
        _store_each(ref, indices.ravel(), ..., values.ravel())
        return

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout, layout))
    def store(_: Any, target: ir.Value, indices: mgpu.FragmentedArray, values: mgpu.FragmentedArray) -> None:
        for index, value in zip(_scalars(indices), _scalars(values), strict=True):
            with mgpu.when(is_row(index)):
                memref.store(value, target, [arith.index_cast(ir.IndexType.get(), index)])

    store(ref, indices, values)


def swap_halves(values: jax.Array, backend: Backend) -> jax.Array:
    """Exchange the first and second 8 of every 16 rows. It is free: a thread holds both."""
    if backend is Backend.INTERPRETER:
        return values.reshape(4, 2, 8, -1)[:, ::-1].reshape(values.shape)
    shape = values.shape
    dtype = values.dtype

    @plgpu.inline_mgpu(arg_types=(FRAGMENT,), return_type=plgpu.ShapeDtypeStruct(shape, dtype, layout=FRAGMENT))
    def swap(_: Any, values: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        swapped = values.registers.reshape(-1, 2)[:, ::-1]
        return from_registers(list(swapped.flat), shape, FRAGMENT, dtype)

    return swap(values)


def count_ones_before(mask: jax.Array, backend: Backend) -> jax.Array:
    """For each element of a boolean fragment of up to 32 columns, how many to its left in its row are true."""
    bit = 1 << iota(mask.shape, 1)
    word = along_rows(jnp.where(mask, bit, 0).sum(axis=1), mask)
    return _count_ones(word & (bit - 1), backend)


def _count_ones(words: jax.Array, backend: Backend) -> jax.Array:
    """The population count of an int32 fragment, which Pallas does not lower."""
    if backend is Backend.INTERPRETER:
        return lax.population_count(words)
    shape = words.shape

    @plgpu.inline_mgpu(arg_types=(FRAGMENT,), return_type=plgpu.ShapeDtypeStruct(shape, words.dtype, layout=FRAGMENT))
    def count(_: Any, words: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        return from_registers([llvm.intr_ctpop(each) for each in words.registers.flat], shape, FRAGMENT, jnp.int32)

    return count(words)


def i32(value: int) -> ir.Value:
    return mgpu.c(value, ir.IntegerType.get_signless(32))


def divmod_i32(value: ir.Value, by: int) -> tuple[ir.Value, ir.Value]:
    """For a value that is never negative."""
    return arith.divui(value, i32(by)), arith.remui(value, i32(by))


def thread() -> ir.Value:
    """This CUDA thread's number in its warpgroup."""
    return arith.remui(mgpu.thread_idx(), i32(128))


def from_registers(registers: list[ir.Value], shape: tuple[int, ...], layout: Any, dtype: Any) -> mgpu.FragmentedArray:
    tiled = layout.to_mgpu()
    array = np.empty(len(registers), object)
    array[:] = registers
    signed = jnp.issubdtype(dtype, jnp.signedinteger) if jnp.issubdtype(dtype, jnp.integer) else None
    return mgpu.FragmentedArray(
        _registers=array.reshape(tiled.registers_shape(shape)), _layout=tiled, _is_signed=signed
    )


def _store_each(ref: Ref, rows: jax.Array, columns: Any, values: jax.Array) -> None:
    @pl.loop(0, len(rows))
    def _(index: jax.Array) -> None:
        row = lax.dynamic_index_in_dim(rows, index, keepdims=False)

        @pl.when(row >= 0)
        def _() -> None:
            ref[row, columns] = lax.dynamic_index_in_dim(values, index, keepdims=False)


def _scalars(array: mgpu.FragmentedArray) -> Iterator[ir.Value]:
    for register in array.registers.flat:
        for lane in range(register.type.shape[0]):
            yield vector.extract(register, [], [lane])


def _own_columns(width: int) -> list[ir.Value]:
    first = arith.muli(arith.remui(thread(), i32(4)), i32(2))
    return [arith.addi(first, i32(offset)) for offset in range(0, width, 8)]


def is_row(row: ir.Value) -> ir.Value:
    return arith.cmpi(arith.CmpIPredicate.sge, row, i32(0))


def address(ref: ir.Value, row: ir.Value, column: ir.Value | int) -> ir.Value:
    """Offsets are 64 bits wide, since a KV array can hold more than 2**31 elements."""
    i64 = ir.IntegerType.get_signless(64)
    strides, _ = ref.type.get_strides_and_offset()
    offset = arith.muli(arith.extui(i64, row), mgpu.c(strides[0], i64))
    if not isinstance(column, int):
        offset = arith.addi(offset, arith.extui(i64, column))
    element = ir.IntegerType.get_signless(mgpu.bitwidth(ref.type.element_type))
    base = llvm.addrspacecast(llvm.PointerType.get(address_space=1), mgpu.utils.memref_ptr(ref))
    return mgpu.utils.getelementptr(base, [offset], element)


def _load(ref: ir.Value, row: ir.Value, column: ir.Value | int, count: int) -> ir.Value:
    kind = ir.VectorType.get((count,), ref.type.element_type)
    bits = llvm.load(_integers(kind), address(ref, row, column), alignment=mgpu.bytewidth(kind))
    return vector.bitcast(kind, bits)


def _store(ref: ir.Value, row: ir.Value, column: ir.Value, value: ir.Value) -> None:
    bits = vector.bitcast(_integers(value.type), value)
    llvm.store(bits, address(ref, row, column), alignment=mgpu.bytewidth(value.type))


def _integers(kind: ir.VectorType) -> ir.VectorType:
    """Memory is accessed as integers, because LLVM has no 8-bit floats."""
    return ir.VectorType.get(kind.shape, ir.IntegerType.get_signless(mgpu.bitwidth(kind.element_type)))
