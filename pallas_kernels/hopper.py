"""What every kernel knows about the Hopper GPU, and how a kernel is launched."""

import enum
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

type Ref = Any  # Pallas exports no type that covers both refs and their views.

multiprocessors = jax.make_user_context(132)
"""How many the GPU has: an H100 SXM's, unless set by `with multiprocessors(count)`. Jitted kernels follow it."""
lower_once = jax.make_user_context(False)
"""Under `with lower_once(True)`, a kernel is lowered as it is traced, so that JAX caches the result with the trace.

Otherwise it is lowered again for each program that has it, which is most of the time that a model takes to compile.
"""
constant_weights = jax.make_user_context(False)
"""`with constant_weights(True)` promises that the program takes its weights as arguments, and computes none.

A kernel may then begin to read them while the kernel before it still runs.
"""
SHARED_MEMORY = 227 * 1024
RESERVED_SHARED_MEMORY = 4096
"""What a tiling leaves free in each block, for barriers and alignment."""
REDUCTION_SCRATCH = 2048
"""The shared memory through which a block reduces across warps."""
WARPS = 4
"""In a warpgroup."""
LANES = 32
MMA_ROWS = 64
MMA_DTYPES = (jnp.bfloat16, jnp.float16)

_DEPENDENT_LAUNCH = jax.__version_info__ >= (0, 12)
"""Programmatic dependent launch (PDL), which earlier versions cannot put in a CUDA graph."""

FRAGMENT = plgpu.Layout.WGMMA
PER_ROW = FRAGMENT.reduce(1)
PER_COLUMN = FRAGMENT.reduce(0)


class Backend(enum.StrEnum):
    XLA = "xla"
    HOPPER = "hopper"
    INTERPRETER = "interpreter"
    """The Hopper kernel, simulated on the CPU with race detection."""


def is_hopper(device: jax.Device) -> bool:
    return device.platform == "gpu" and str(getattr(device, "compute_capability", "")).startswith("9.")


def launch(
    body: Callable[..., None],
    name: str,
    backend: Backend,
    *,
    blocks: int,
    warpgroups: int,
    reduction_scratch: int = REDUCTION_SCRATCH,
    auto_barriers: bool = True,
    in_place: bool = False,
    prologue: Callable[..., None] | None = None,
    release_early: bool = False,
    **how: Any,
) -> Any:
    """A kernel of `blocks` blocks on the axis "block", each of `warpgroups` threads on the axis "warpgroup".

    Without `auto_barriers`, the body must itself synchronise warps that pass values through memory. With `in_place`,
    it updates its last operand, which is returned beside its outputs.

    A kernel is launched while the one before it runs. Its `prologue` takes the body's refs and starts at once, so it
    may touch only shared memory and constants. The body waits for that kernel to end, and only then lets the next one
    launch, unless it is to `release_early`.
    """
    overlaps = _DEPENDENT_LAUNCH and backend is Backend.HOPPER

    def whole(*refs: Ref, **named_refs: Ref) -> None:
        if prologue:
            prologue(*refs, **named_refs)
        if overlaps and release_early:
            plgpu.griddepcontrol_launch_dependents()
        if overlaps:
            plgpu.griddepcontrol_wait()
        if overlaps and not release_early:
            plgpu.griddepcontrol_launch_dependents()
        body(*refs, **named_refs)

    kernel = plgpu.kernel(
        whole,
        kernel_name=name,
        grid=(blocks,),
        grid_names=("block",),
        num_threads=warpgroups,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(
            approx_math=True, reduction_scratch_bytes=reduction_scratch, unsafe_no_auto_barriers=not auto_barriers
        ),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if backend is Backend.INTERPRETER else None,
        **how,
    )

    def call(*operands: Any) -> Any:
        if not in_place:
            return kernel(*jax.tree.map(_own_buffer, operands))
        refs = jax.tree.map(jax.new_ref, operands[-1])
        outputs = kernel(*jax.tree.map(_own_buffer, operands[:-1]), refs)
        return outputs, jax.tree.map(jax.freeze, refs)

    if lower_once.value and backend is Backend.HOPPER:
        return lambda *operands: export_kernels(call, operands, "cuda").call(*operands)
    return call


def export_kernels(function: Callable[..., Any], operands: Sequence[Any], platform: str) -> jax.export.Exported:
    """Lower a function that may launch kernels. Only this version of JAX can run the result."""
    unstable = [jax.export.DisabledSafetyCheck.custom_call("mosaic_gpu_v2")]
    return jax.export.export(jax.jit(function), platforms=[platform], disabled_checks=unstable)(*operands)


def _own_buffer(operand: Any) -> Any:
    """XLA would pass a slice as a view, and the launch fails unless the view starts on a 256-byte boundary."""
    return lax.optimization_barrier(operand)


def swizzled(shape: tuple[int, ...], dtype: DTypeLike, widest: int = 128) -> Any:
    """Shared memory in the layout that the tensor cores read, with the widest swizzle in bytes that its rows allow."""
    itemsize = jnp.dtype(dtype).itemsize
    swizzle = math.gcd(shape[-1] * itemsize, widest)
    transforms = (plgpu.TilingTransform((8, swizzle // itemsize)), plgpu.SwizzleTransform(swizzle))  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def tiled_layout(tiles: Sequence[tuple[int, ...]], *, warp_dims: Sequence[int], lane_dims: Sequence[int]) -> Any:
    """A register layout, as in Mosaic's `TiledLayout`, whose last tile is a thread's vector.

    Warps and lanes that the dimensions leave over hold copies.
    """
    tiling = plgpu.Tiling(tuple(tiles))
    shape = tiling.tile_shape(tiles[0])

    def with_copies(dims: Sequence[int], count: int) -> tuple[Any, ...]:
        copies = count // math.prod(shape[dim] for dim in dims)
        return (plgpu.Replicated(copies), *dims) if copies > 1 else tuple(dims)

    warps = with_copies(warp_dims, WARPS)
    lanes = with_copies(lane_dims, LANES)
    layout = mgpu.TiledLayout(tiling, warps, lanes, -1, _check_canonical=False).canonicalize()
    return plgpu.Layout.TILED(layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim)


def per_lane() -> Any:
    """The layout of a vector that every warp holds whole, so that its sum needs no other warp."""
    return tiled_layout([(LANES,), (1,)], warp_dims=[], lane_dims=[-2])


def largest_divisor(number: int, most: int) -> int:
    return max(divisor for divisor in range(1, most + 1) if number % divisor == 0)


def divide(value: jax.Array, by: int) -> tuple[jax.Array, jax.Array]:
    """`divmod` for values that are never negative, without the fix-ups that Python's rounding needs."""
    return lax.div(value, by), lax.rem(value, by)


def iota(shape: tuple[int, ...], axis: int) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=FRAGMENT)


def row_numbers() -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, (MMA_ROWS,), 0, layout=PER_ROW)


def along_rows(values: jax.Array, like: jax.Array) -> jax.Array:
    """Broadcast one value for each row."""
    return lax.broadcast_in_dim(values, like.shape, [0])


def along_columns(values: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Broadcast one value for each column."""
    return lax.broadcast_in_dim(values, shape, [1])


def load_in_every_row(vector: Ref) -> jax.Array:
    values = plgpu.load(vector, layout=PER_COLUMN, optimized=False)
    return along_columns(values, (MMA_ROWS, *values.shape))


def sums_before(vector: Ref) -> jax.Array:
    """The exclusive prefix sums of 64 values, one for each row."""
    square = load_in_every_row(vector)
    return jnp.where(iota(square.shape, 1) < iota(square.shape, 0), square, 0).sum(axis=1)
