"""How much of a GPU profile's time is on the right node, going by a profile of the same work without CUDA graphs.

specjit profile gpt-oss-20b --work 32x128+9 --out graphs
XLA_FLAGS=--xla_gpu_enable_command_buffer= specjit profile gpt-oss-20b --work 32x128+9 --out plain
python -m benchmarks.attribution graphs plain

Without graphs, each kernel in the trace names its own instruction. A kernel's time counts as right as far as that run
has as many of that kernel on the same node of the same layer.
"""

import json
import sys
from pathlib import Path
from typing import Any

L2_BYTES = 50e6


def kernels_by_node(phase: dict[str, Any]) -> dict[tuple[str, str], dict[str, Any]]:
    rows = (row for row in phase["equations"] if row["name"] != "(unattributed)")
    return {(row["name"], kernel["name"]): kernel for row in rows for kernel in row["kernels"]}


def share_right(phase: dict[str, Any], reference: dict[str, Any]) -> float:
    truth = kernels_by_node(reference)
    right = sum(
        kernel["seconds"] * min(1, truth[key]["count"] / kernel["count"])
        for key, kernel in kernels_by_node(phase).items()
        if key in truth
    )
    return right / phase["seconds_per_step"]


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    graphs, plain = (json.loads(Path(folder, "report.json").read_bytes()) for folder in sys.argv[1:])
    for name, phase in graphs["phases"].items():
        best = max(row["share_of_limit"] for row in phase["equations"] if row["bytes"] > L2_BYTES)
        right = share_right(phase, plain["phases"][name])
        print(f"{name}: {right:.1%} on the right node; those that read more than the L2 cache reach {best:.0%} at most")
