"""Times a layer of Qwen3.5-35B-A3B's experts in FP8 beside vLLM's Triton kernel, on one Hopper GPU.

pip install vllm==0.26.0
python -m benchmarks.fp8_experts

Both sides route the same logits, run both matmuls on the same weights, and sum each token's experts. vLLM also rounds
the activations to FP8, so the outputs differ by that rounding. More than that stops the run.
"""

import functools
import os
import sys
from typing import NamedTuple

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch needs memory too.

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.shapes import Timer, best_of
from compiler.engine.programs import GPU_COMPILER_OPTIONS
from pallas_kernels.experts import Router, route, route_unsupported_reason, routed_experts
from pallas_kernels.hopper import Backend
from pallas_kernels.matmul import Activation, Matrices
from pallas_kernels.matmul.packed import Quantised, pack
from pallas_kernels.matmul.problem import interleave
from pallas_kernels.packing import Packing

HIDDEN = 2048
WIDTH = 512
EXPERTS = 256
DISTINCT_EXPERTS = 8
TOP_K = 8
GROUP = 128
FP8 = Packing("fp8", GROUP, scale_type="bfloat16")
"""Qwen's checkpoints have their scales in bfloat16. vLLM widens them."""
LAYERS = 40
TOKENS = (1, 32, 4096)
ACTIVATION_ROUNDING = 0.06
"""E4M3 errs by 2.7%, and that enters through the gate, the up and their product."""


class Matrix(NamedTuple):
    codes: np.ndarray
    """`[distinct experts, outputs, inputs]` bytes."""
    scales: np.ndarray
    """One for each 128 x 128 block."""


class Contender(NamedTuple):
    output: np.ndarray
    timer: Timer


@functools.cache
def random_matrix(outputs: int, inputs: int) -> Matrix:
    random = np.random.default_rng(outputs)
    values = 64 * random.standard_normal((DISTINCT_EXPERTS, outputs, inputs), np.float32)
    scales = random.uniform(0.5, 1.5, (DISTINCT_EXPERTS, outputs // GROUP, inputs // GROUP)) * inputs**-0.5 / 64
    return Matrix(values.astype(jnp.float8_e4m3fn).view(np.uint8), scales.astype(jnp.bfloat16).astype(np.float32))


def operands(tokens: int) -> tuple[np.ndarray, np.ndarray]:
    """The inputs, and each call's logits. Calls choose different experts, so the L2 cache does not hold them."""
    random = np.random.default_rng(0)
    calls = LAYERS if tokens <= 32 else 8
    inputs = random.standard_normal((tokens, HIDDEN), np.float32)
    return inputs, random.standard_normal((calls, tokens, EXPERTS), np.float32)


@functools.cache
def our_weights() -> tuple[Matrices, Matrices]:
    @functools.partial(jax.jit, static_argnums=1)
    def packed(matrix: Matrix, gated: bool) -> jax.Array:
        def one_expert(codes: jax.Array, scales: jax.Array) -> jax.Array:
            rows = codes, jnp.repeat(scales, GROUP, axis=0)
            return pack(FP8, Quantised(*(interleave(*jnp.split(each, 2)) if gated else each for each in rows)))

        return jnp.tile(jax.vmap(one_expert)(*matrix), (EXPERTS // DISTINCT_EXPERTS, 1, 1, 1))

    up, down = packed(random_matrix(2 * WIDTH, HIDDEN), True), packed(random_matrix(HIDDEN, WIDTH), False)
    return Matrices(up, packing=FP8), Matrices(down, packing=FP8)


def our_calls(tokens: int, x: jax.Array, logits: list[jax.Array], up: Matrices, down: Matrices) -> list[jax.Array]:
    """The outputs of the first call and of the last. Each is added to the next one's input, so they run in turn."""
    router = Router(TOP_K)
    routing = Backend.XLA if route_unsupported_reason(router, len(x), EXPERTS) else Backend.HOPPER
    live = np.arange(len(x)) < tokens
    outputs = []
    for each in logits:
        x, each = jax.lax.optimization_barrier((x, each))  # In a model, routing waits for the layer before.
        routes = route(each, None, live, router=router, used=tokens, backend=routing, matmul_backend=Backend.HOPPER)
        partials = routed_experts(
            x, routes, up, down, activation=Activation("silu", gated=True), backend=Backend.HOPPER
        )
        outputs.append(partials.total())
        x = (x + outputs[-1] / len(logits)).astype(x.dtype)
    return [outputs[0].astype(x.dtype), x]


def ours(tokens: int) -> Contender:
    inputs, logits = operands(tokens)
    padding = (0, -tokens % 8), (0, 0)
    given = np.pad(inputs, padding).astype(jnp.bfloat16), [np.pad(each, padding) for each in logits]
    in_turn = GPU_COMPILER_OPTIONS | {"xla_gpu_command_buffer_scheduling_mode": "SERIALIZE"}
    calls = jax.jit(functools.partial(our_calls, tokens), compiler_options=in_turn)
    program = functools.partial(calls, *jax.device_put(given), *our_weights())
    outputs = program()

    def launch() -> None:
        outputs[:] = program()

    def timer() -> float:
        return best_of(launch, lambda: jax.block_until_ready(outputs)) / len(logits)

    return Contender(np.asarray(outputs[0], np.float32)[:tokens], timer)


def theirs(tokens: int) -> Contender:
    import torch
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts
    from vllm.model_executor.layers.fused_moe.router.fused_topk_router import fused_topk

    from benchmarks.peers import replayed

    def for_every_expert(array: np.ndarray) -> torch.Tensor:
        return torch.tensor(array).cuda().repeat(EXPERTS // DISTINCT_EXPERTS, 1, 1)

    matrices = random_matrix(2 * WIDTH, HIDDEN), random_matrix(HIDDEN, WIDTH)
    up, down = (for_every_expert(matrix.codes).view(torch.float8_e4m3fn) for matrix in matrices)
    scales = (for_every_expert(matrix.scales) for matrix in matrices)
    config = fp8_w8a8_moe_quant_config(*scales, block_shape=[GROUP, GROUP])
    inputs, logits = (torch.tensor(array).cuda() for array in operands(tokens))
    inputs = inputs.bfloat16()

    def call(index: int) -> torch.Tensor:
        weights, choices, _ = fused_topk(inputs, logits[index], TOP_K, renormalize=True)
        return fused_experts(inputs, up, down, weights, choices, quant_config=config)

    return Contender(call(0).float().cpu().numpy(), replayed(call, len(logits)))


def report(tokens: int, mine: Contender, other: Contender) -> None:
    difference = np.linalg.norm(mine.output - other.output) / np.linalg.norm(other.output)
    if not difference < ACTIVATION_ROUNDING:
        sys.exit(f"at {tokens} tokens, the outputs differ by {difference:.1%}")
    our_time, their_time = mine.timer(), other.timer()
    times = f"{our_time * 1e6:,.1f} | {their_time * 1e6:,.1f} | {their_time / our_time:.2f}x"
    print(f"| {tokens:,} | {times} | {difference:.1%} |", flush=True)


if __name__ == "__main__":
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}\n")
    print("| Tokens | specjit, µs | vLLM, µs | Speed-up | Difference |\n|---|--:|--:|--:|--:|")
    for count in TOKENS:
        report(count, ours(count), theirs(count))
