"""Rotary positions: the angles under each kind of scaling."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from compiler.graph.ir import Rotate
from compiler.spec.ops import Llama3Scaling, Rope, YarnScaling
from pallas_kernels.qk_norm_rope import Angles


def frequencies(rope: Rope, head_dim: int, *, context: int, spec_context: int) -> tuple[np.ndarray, float]:
    """Radians per position for each pair of dimensions, and the factor on cos and sin."""
    dims = rope.dims or head_dim
    plain = rope.theta ** -(np.arange(0, dims, 2) / dims)
    if linear := rope.linear:
        return plain / linear.factor, 1.0
    if llama3 := rope.llama3:
        return _blend(plain, llama3.factor, _llama3_ramp(llama3, plain)), 1.0
    if yarn := rope.yarn:
        low, high = yarn_ramp_ends(yarn, rope.theta, dims)
        ramp = (np.arange(dims // 2) - low) / max(high - low, 1e-3)
        return _blend(plain, yarn.factor, ramp), yarn.magnitude or 1 + 0.1 * math.log(max(yarn.factor, 1))
    if longrope := rope.longrope:
        # Chosen once: factors that changed with a sequence's length would spoil its cached keys.
        factors = longrope.long_factors if context > longrope.original_context else longrope.short_factors
        stretch = max(spec_context / longrope.original_context, 1)
        magnitude = math.sqrt(1 + math.log(stretch) / math.log(max(longrope.original_context, 2)))
        return plain / np.array(factors), longrope.magnitude or magnitude
    return plain, 1.0


def yarn_ramp_ends(yarn: YarnScaling, theta: float, dims: int) -> tuple[float, float]:
    def pair_that_turns(times: float) -> float:
        return dims * math.log(yarn.original_context / (times * 2 * math.pi)) / (2 * math.log(theta))

    low, high = pair_that_turns(yarn.beta_fast), pair_that_turns(yarn.beta_slow)
    if yarn.truncate:
        low, high = math.floor(low), math.ceil(high)
    return max(low, 0), min(high, dims - 1)


def _llama3_ramp(scaling: Llama3Scaling, plain: np.ndarray) -> np.ndarray:
    turns = scaling.original_context * plain / (2 * math.pi)
    return (scaling.high_freq_factor - turns) / max(scaling.high_freq_factor - scaling.low_freq_factor, 1e-9)


def _blend(plain: np.ndarray, factor: float, ramp: np.ndarray) -> np.ndarray:
    slowed = np.clip(ramp, 0, 1)
    return plain * (1 - slowed + slowed / factor)


def angles(op: Rotate, positions: jax.Array, *, context: int, spec_context: int) -> Angles:
    """Cos and sin, `[tokens, pairs]`. A float32 product: anything narrower is wrong within 4,096 positions."""
    per_position, magnitude = frequencies(op.rope, op.head_dim, context=context, spec_context=spec_context)
    radians = positions[:, None].astype(jnp.float32) * per_position.astype(np.float32)
    return jnp.cos(radians) * magnitude, jnp.sin(radians) * magnitude
