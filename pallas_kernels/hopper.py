"""What every kernel knows about the Hopper GPU, and how a kernel is chosen and launched."""

import enum
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

type Ref = Any  # Pallas exports no type that covers both refs and their views.

MULTIPROCESSORS = 132
SHARED_MEMORY = 227 * 1024
MMA_ROWS = 64
MMA_DTYPES = (jnp.bfloat16, jnp.float16)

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


def launch(body: Callable[..., None], name: str, backend: Backend, *, blocks: int, warpgroups: int, **how: Any) -> Any:
    """A kernel of `blocks` blocks on the axis "block", each of `warpgroups` threads on the axis "warpgroup"."""
    kernel = plgpu.kernel(
        body,
        kernel_name=name,
        grid=(blocks,),
        grid_names=("block",),
        num_threads=warpgroups,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(approx_math=True),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if backend is Backend.INTERPRETER else None,
        **how,
    )
    return lambda *operands: kernel(*jax.tree.map(_own_buffer, operands))


def _own_buffer(operand: Any) -> Any:
    """XLA would pass a slice as a view, and the launch fails unless the view starts on a 256-byte boundary."""
    return operand if isinstance(operand, jax.Ref) else lax.optimization_barrier(operand)


def swizzled(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """Shared memory in the layout that the tensor cores read, with the widest swizzle that its rows allow."""
    itemsize = jnp.dtype(dtype).itemsize
    swizzle = math.gcd(shape[-1] * itemsize, 128)
    transforms = (plgpu.TilingTransform((8, swizzle // itemsize)), plgpu.SwizzleTransform(swizzle))  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def share_registers(consumers: int, *, producer: bool) -> None:
    """Hand the copying warpgroup's registers to the computing ones, in a block that has its multiprocessor alone."""
    kept, given = {2: (40, 232), 3: (32, 160)}[consumers]
    plgpu.set_max_registers(kept if producer else given, action="decrease" if producer else "increase")


def for_own_items[Carry](
    items: jax.Array | int, blocks: int, body: Callable[[jax.Array, Carry], Carry], carry: Carry
) -> Carry:
    """Deal `items` pieces of work to `blocks` persistent blocks in turn, and run this block's."""
    block = lax.axis_index("block")
    own = lax.div(items - block + (blocks - 1), blocks)
    return lax.fori_loop(0, own, lambda turn, carry: body(block + turn * blocks, carry), carry)


class Stages:
    """The barriers of a ring of shared-memory slots that one warpgroup fills and the others drain.

    Both sides count their steps from the start of the kernel, so copies run ahead across items of work.
    """

    def __init__(self, filled: Ref, drained: Ref) -> None:
        self._filled, self._drained = filled, drained
        self._depth = filled.shape[0]

    @staticmethod
    def barriers(depth: int, *, copies: int, consumers: int) -> tuple[Any, Any]:
        return (
            plgpu.Barrier(num_arrivals=copies, num_barriers=depth),
            plgpu.Barrier(num_arrivals=consumers, num_barriers=depth),
        )

    def claim(self, step: jax.Array) -> tuple[jax.Array, Ref]:
        """Wait for the step's slot to be free. Returns the slot, and the barrier that its copies complete on."""
        slot = lax.rem(step, self._depth)
        pl.when(step >= self._depth)(lambda: plgpu.barrier_wait(self._drained.at[slot]))
        return slot, self._filled.at[slot]

    def close(self, steps: jax.Array) -> None:
        """Await the last releases: every phase of a barrier must be observed before the block ends."""
        pl.loop(0, jnp.minimum(steps, self._depth))(lambda slot: plgpu.barrier_wait(self._drained.at[slot]))

    def take(self, step: jax.Array) -> jax.Array:
        """Wait for the step's data, and return its slot."""
        slot = lax.rem(step, self._depth)
        plgpu.barrier_wait(self._filled.at[slot])
        return slot

    def release(self, slot: jax.Array) -> None:
        plgpu.barrier_arrive(self._drained.at[slot])


def divide(value: jax.Array, by: int) -> tuple[jax.Array, jax.Array]:
    """`divmod` for values that are never negative, without the fix-ups that Python's rounding needs."""
    return lax.div(value, by), lax.rem(value, by)


def iota(shape: tuple[int, ...], axis: int) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=FRAGMENT)


def row_numbers() -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, (MMA_ROWS,), 0, layout=PER_ROW)


def along_rows(values: jax.Array, like: jax.Array) -> jax.Array:
    return lax.broadcast_in_dim(values, like.shape, [0])


def load_in_every_row(vector: Ref) -> jax.Array:
    values = plgpu.load(vector, layout=PER_COLUMN, optimized=False)
    return lax.broadcast_in_dim(values, (MMA_ROWS, *values.shape), [1])
