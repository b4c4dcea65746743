"""Warp specialisation for persistent kernels: a producer warpgroup issues TMA copies, and consumers run wgmma."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.hopper import Ref

type ItemBody = Callable[[jax.Array, jax.Array], jax.Array]
"""Takes a work item's index and the pipeline steps done before it, and returns the steps done after it."""

# Registers for each thread of the producer and of a consumer, by the number of consumers.
_REGISTERS = {2: (40, 232), 3: (32, 160)}


class Pipeline(NamedTuple):
    """The full and empty barriers of a circular buffer of shared-memory stages.

    Both sides count their steps from the start of the kernel, so copies run ahead across work items.
    """

    full: Ref
    empty: Ref

    @classmethod
    def declare(cls, stages: int, *, copies: int, consumers: int) -> Self:
        """The scratch for a pipeline in which `copies` TMA copies fill a stage."""
        return cls(
            full=plgpu.Barrier(num_arrivals=copies, num_barriers=stages),
            empty=plgpu.Barrier(num_arrivals=consumers, num_barriers=stages),
        )

    @property
    def stages(self) -> int:
        return self.full.shape[0]

    def acquire(self, step: jax.Array) -> tuple[jax.Array, Ref]:
        """Producer: wait until the step's stage is empty. Returns it, and the barrier that its copies complete on."""
        stage = lax.rem(step, self.stages)

        @pl.when(step >= self.stages)
        def _() -> None:
            plgpu.barrier_wait(self.empty.at[stage])

        return stage, self.full.at[stage]

    def arrive(self, step: jax.Array) -> None:
        """Producer: count a copy of the step that did not go through TMA, and has finished."""
        plgpu.barrier_arrive(self.full.at[lax.rem(step, self.stages)])

    def drain(self, steps: jax.Array) -> None:
        """Producer: await the last releases. Every phase of a barrier must be observed before the block ends."""

        @pl.loop(0, jnp.minimum(steps, self.stages))
        def _(stage: jax.Array) -> None:
            plgpu.barrier_wait(self.empty.at[stage])

    def wait(self, step: jax.Array) -> jax.Array:
        """Consumer: wait until the step's stage is full, and return it."""
        stage = lax.rem(step, self.stages)
        plgpu.barrier_wait(self.full.at[stage])
        return stage

    def release(self, stage: jax.Array) -> None:
        """Consumer: let the producer refill the stage."""
        plgpu.barrier_arrive(self.empty.at[stage])


def warp_specialize(
    produce: ItemBody,
    consume: ItemBody,
    pipeline: Pipeline,
    warpgroup: jax.Array,
    *,
    items: jax.Array | int,
    blocks: int,
    consumers: int,
    reallocate_registers: bool,
) -> None:
    """Run this block's work items: `consume` on the first `consumers` warpgroups, and `produce` on the next one.

    `reallocate_registers` hands most of the producer's registers to the consumers. The block must then have its
    multiprocessor alone.
    """

    @pl.when(warpgroup == consumers)
    def _producer() -> None:
        if reallocate_registers:
            registers, _ = _REGISTERS[consumers]
            plgpu.set_max_registers(registers, action="decrease")
        steps = _persistent_loop(produce, items, blocks)
        pipeline.drain(steps)

    @pl.when(warpgroup < consumers)
    def _consumer() -> None:
        if reallocate_registers:
            _, registers = _REGISTERS[consumers]
            plgpu.set_max_registers(registers, action="increase")
        _persistent_loop(consume, items, blocks)


def _persistent_loop(body: ItemBody, items: jax.Array | int, blocks: int) -> jax.Array:
    """Deal the work items to the blocks round-robin, and run this block's. Returns the pipeline steps they took."""
    block = lax.axis_index("block")
    waves = lax.div(items - block + (blocks - 1), blocks)
    return lax.fori_loop(0, waves, lambda wave, done: body(block + wave * blocks, done), jnp.int32(0))
