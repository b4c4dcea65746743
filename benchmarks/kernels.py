"""Times specjit's kernels beside FlashAttention-3 and triton_kernels, in one process on one Hopper GPU.

pip download --no-deps vllm==0.26.0
python -m benchmarks.kernels vllm-0.26.0-*.whl
"""

import os
import sys
import tempfile
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch needs memory too.

import jax

from benchmarks import ours, peers
from benchmarks.shapes import CASES, Attention, Experts, Timer


def timers(case: Attention | Experts) -> tuple[Timer, Timer]:
    if isinstance(case, Experts):
        return ours.experts(case), peers.experts(case)
    return ours.attention(case), peers.attention(case)


def report(case: Attention | Experts, our_timer: Timer, their_timer: Timer) -> None:
    mine = our_timer()
    theirs = their_timer()
    print(f"| {case} | {mine * 1e6:,.1f} | {theirs * 1e6:,.1f} | {theirs / mine:.2f}x |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        peers.unpack(Path(sys.argv[1]), Path(folder))
        print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}\n")
        print("| Work | specjit, µs | Peer, µs | Speed-up |\n|---|--:|--:|--:|")
        for case in CASES:
            report(case, *timers(case))
