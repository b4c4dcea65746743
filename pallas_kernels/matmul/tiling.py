"""Fits the matmul kernel's tuned tiles to a problem's shape and to shared memory."""

from pallas_kernels.hopper import MULTIPROCESSORS, SHARED_MEMORY
from pallas_kernels.matmul.hopper import Tiling
from pallas_kernels.matmul.mxfp4 import BLOCK, BLOCK_ROWS
from pallas_kernels.matmul.problem import Matrices
from pallas_kernels.tuning import tuned

_FEWEST_STAGES, _MOST_STAGES = 3, 8


def choose_tiling(matrices: Matrices, width: int, *, tiles: int, split: bool) -> Tiling:
    (outputs, inputs), best = _in_blocks(matrices), tuned("expert_matmul", width=width)
    warpgroups = _divisor(outputs, best["warpgroups"])
    blocks = 1 if warpgroups == best["warpgroups"] or width > 64 else 2
    idle = MULTIPROCESSORS * blocks * warpgroups // (tiles * outputs)
    splits = max(1, min(best["splits"], inputs, idle)) if split else 1
    depth, stages = _pipeline(matrices, width, warpgroups, blocks, splits, best)
    return Tiling(warpgroups, depth, stages, blocks, (width // 2,) if width >= 64 else (), splits)


def choose_dense_tiling(matrices: Matrices, width: int, *, split: bool) -> Tiling:
    (outputs, inputs), best = _in_blocks(matrices), tuned("dense_matmul", outputs=matrices.sizes[0])
    splits = _divisor(inputs, max(1, min(best["splits"], MULTIPROCESSORS // outputs))) if split else 1
    blocks = min(best["blocks"], -(-outputs * splits // MULTIPROCESSORS))
    return Tiling(1, *_pipeline(matrices, width, 1, blocks, splits, best), blocks, splits=splits)


def _pipeline(
    matrices: Matrices, width: int, warpgroups: int, blocks: int, splits: int, best: dict[str, int]
) -> tuple[int, int]:
    """The depth and the stages. A step has the overhead of about half a block, and the last may be partly empty."""
    weight_bytes = BLOCK_ROWS * 128 if matrices.packed else BLOCK * BLOCK * 2
    room = (SHARED_MEMORY // blocks - 4096) // (warpgroups * weight_bytes + width * BLOCK * 2)
    inputs = -(-_in_blocks(matrices)[1] // splits)
    depths = range(1, max(1, min(best["depth"], room // _FEWEST_STAGES)) + 1)
    depth = min(depths, key=lambda depth: -(-inputs // depth) * (depth + 0.5))
    return depth, min(_MOST_STAGES, min(room, best["ahead"]) // depth)


def _in_blocks(matrices: Matrices) -> tuple[int, int]:
    outputs, inputs = matrices.sizes
    return outputs // BLOCK, inputs // BLOCK


def _divisor(number: int, most: int) -> int:
    return max(divisor for divisor in range(1, most + 1) if number % divisor == 0)
