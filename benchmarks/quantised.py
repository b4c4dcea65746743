"""Times dense projections in FP8, int4 and NVFP4 beside bfloat16, at Qwen3.8-27B's sizes, on one Hopper GPU.

python -m benchmarks.quantised

A case is a pair of projections with the sum of split-K partials and a norm after it, as in a layer. Calls take turns
among more weights than the L2 cache holds. Each format compiles in its own process, and then they are timed in turn.
XLA has the options that it has in a model. An output that differs from float32's stops the run.
"""

import functools
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import Any, NamedTuple

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The processes share the GPU.

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.shapes import best_of
from compiler.engine.programs import GPU_COMPILER_OPTIONS
from pallas_kernels.hopper import Backend
from pallas_kernels.matmul import Activation
from pallas_kernels.matmul.linear import linear, unsupported_reason
from pallas_kernels.matmul.packed import Quantised, pack, unpack
from pallas_kernels.packing import NVFP4, Packing

HIDDEN = 5120
TOKENS = (1, 8, 32, 4096)
COPIES = 4
CALLS = 8
FORMATS = {
    "bf16": None,
    "FP8": Packing("fp8", 128, scale_type="bfloat16"),
    "AWQ int4, 128": Packing("int4", 128, zero_points=True, scale_type="float16"),
    "W4A16 int4, 32": Packing("int4", 32, scale_type="bfloat16"),
    "NVFP4": NVFP4,
}


class Pair(NamedTuple):
    name: str
    outputs: int
    """Of the first projection. The second takes `inputs` of its results."""
    inputs: int
    activation: Activation | None = None


PAIRS = (
    Pair("MLP", 2 * 17408, 17408, Activation("silu", gated=True)),
    Pair("linear attention's projections", 16384, 6144),
)

type Weights = tuple[jax.Array, jax.Array]
type Times = dict[tuple[Pair, int], float]


def random_matrix(packing: Packing | None, outputs: int, inputs: int) -> jax.Array:
    """512 random rows, repeated. Their products with unit inputs are of order one."""
    random = np.random.default_rng(inputs)
    deviation = inputs**-0.5
    values = random.standard_normal((512, inputs), np.float32)
    if packing is None:
        rows = jnp.asarray((values * deviation).astype(jnp.bfloat16))
    else:
        codes = random.integers(0, 256, (512, inputs // 2), np.uint8)
        scales = random.uniform(0.5, 1.5, (512, inputs // (packing.group or inputs))).astype(np.float32)
        zeros = random.integers(7, 9, scales.shape, np.uint8) if packing.zero_points else None
        matrix: Any = codes, scales * deviation / 4, zeros
        if packing.kind == "fp8":
            matrix = _e4m3(values * 64), scales * deviation / 64
        elif packing == NVFP4:
            matrix = codes, _e4m3(scales), None, np.full((512, 1), deviation / 3, np.float32)
        rows = jax.jit(pack)(packing, Quantised(*matrix))
    return jnp.repeat(rows[None], outputs // 512, axis=0).reshape(-1, *rows.shape[1:])


def _e4m3(values: np.ndarray) -> np.ndarray:
    return values.clip(-448, 448).astype(jnp.float8_e4m3fn).view(np.uint8)


def layer(pair: Pair, packing: Packing | None, backend: Backend, x: jax.Array, weights: Weights) -> jax.Array:
    project = functools.partial(linear, packing=packing, dtype=x.dtype, backend=backend)
    inner = project(x, weights[0], activation=pair.activation).values[0, :, : pair.inputs]
    total = project(inner, weights[1], split=True).total()
    return (total * jax.lax.rsqrt(jnp.mean(total**2, axis=1, keepdims=True))).astype(x.dtype)


def chain(
    pair: Pair, packing: Packing | None, backend: Backend, x: jax.Array, layers: list[Weights]
) -> tuple[jax.Array, jax.Array]:
    """The outputs of the first call and of the last."""
    first = x = layer(pair, packing, backend, x, layers[0])
    for call in range(1, CALLS):
        x = layer(pair, packing, backend, x, layers[call % COPIES])
    return first, x


@functools.partial(jax.jit, static_argnums=(0, 1), compiler_options=GPU_COMPILER_OPTIONS)
def in_float32(pair: Pair, packing: Packing | None, x: jax.Array, weights: Weights) -> jax.Array:
    first, second = (unpack(packing, each) if packing else each.astype(jnp.float32) for each in weights)
    return layer(pair, None, Backend.XLA, x.astype(jnp.float32), (first, second))


def measure(name: str, all_compiled: Any, gpu: Any) -> Times:
    """Seconds for one pair of projections in one format."""
    packing = FORMATS[name]
    inputs = np.random.default_rng(0).standard_normal((max(TOKENS), HIDDEN), np.float32).astype(jnp.bfloat16)
    programs = {}
    for pair in PAIRS:
        weights = random_matrix(packing, pair.outputs, HIDDEN), random_matrix(packing, HIDDEN, pair.inputs)
        layers = [jax.tree.map(jnp.copy, weights) for _ in range(COPIES)]
        expected = np.asarray(in_float32(pair, packing, inputs, weights))
        for tokens in TOKENS:
            in_xla = unsupported_reason(jax.ShapeDtypeStruct((pair.outputs, HIDDEN), jnp.bfloat16), tokens, packing)
            calls = functools.partial(chain, pair, packing, Backend.XLA if in_xla else Backend.HOPPER)
            run = jax.jit(calls, compiler_options=GPU_COMPILER_OPTIONS)
            program = functools.partial(run, jnp.asarray(inputs[:tokens]), layers)
            jax.block_until_ready(program())
            print(f"Compiled {name}: {pair.name}, {tokens} tokens", file=sys.stderr)
            programs[pair, tokens] = program, expected[:tokens]
    all_compiled.wait()
    with gpu:
        return {case: _checked_time(name, *program) for case, program in programs.items()}


def _checked_time(name: str, program: Any, expected: np.ndarray) -> float:
    outputs = program()
    error = np.linalg.norm(np.asarray(outputs[0], np.float32) - expected) / np.linalg.norm(expected)
    if not error < 0.01:
        raise ValueError(f"{name} at {len(expected)} tokens differs from float32 by {error:.2%}")

    def launch() -> None:
        nonlocal outputs
        outputs = program()

    return best_of(launch, lambda: jax.block_until_ready(outputs), launches=32 if len(expected) < 1024 else 2) / CALLS


def report(times: dict[str, Times]) -> None:
    baseline, *others = FORMATS
    print(f"| Work | {baseline}, µs | {' | '.join(others)} |\n|---|{'--:|' * len(FORMATS)}")
    for case, wide in times[baseline].items():
        pair, tokens = case
        cells = (f"{times[name][case] * 1e6:,.1f} ({wide / times[name][case]:.2f}x)" for name in others)
        print(f"| {pair.name}, {tokens} tokens | {wide * 1e6:,.1f} | {' | '.join(cells)} |")


def main() -> None:
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(FORMATS), context) as pool:
        all_compiled, gpu = manager.Barrier(len(FORMATS)), manager.Lock()
        jobs = {pool.submit(measure, name, all_compiled, gpu): name for name in FORMATS}
        try:
            times = {jobs[job]: job.result() for job in as_completed(jobs)}
        finally:
            all_compiled.abort()  # If one has failed, the others must not wait for it.
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}\n")
    report(times)


if __name__ == "__main__":
    main()
