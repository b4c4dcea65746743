"""Fits the matmul kernel's tiles to a problem's shape and to shared memory."""

from pallas_kernels.hopper import MULTIPROCESSORS, SHARED_MEMORY
from pallas_kernels.matmul.hopper import Tiling
from pallas_kernels.matmul.mxfp4 import BLOCK, BLOCK_ROWS
from pallas_kernels.matmul.problem import Matrices


def choose_tiling(matrices: Matrices, width: int, *, tiles: int, split: bool) -> Tiling:
    outputs, inputs = (size // BLOCK for size in matrices.sizes)
    warpgroups = _divisor(outputs, 3)
    blocks = 1 if warpgroups == 3 or width > 64 else 2
    splits = max(1, min(2, inputs, MULTIPROCESSORS * blocks * warpgroups // (tiles * outputs))) if split else 1
    block_bytes = warpgroups * (BLOCK_ROWS * 128 if matrices.packed else BLOCK * BLOCK * 2) + width * BLOCK * 2
    room = (SHARED_MEMORY // blocks - 4096) // block_bytes
    depth = _depth(-(-inputs // splits), max(1, min(5 if width <= 16 else 4, room // 3)))
    return Tiling(warpgroups, depth, min(8, room // depth), blocks, (width // 2,) if width >= 64 else (), splits)


def _depth(blocks: int, most: int) -> int:
    """The depth that costs least, where a step has the overhead of half a block and the last may be part empty."""
    return min(range(1, most + 1), key=lambda depth: -(-blocks // depth) * (depth + 0.5))


def _divisor(number: int, most: int) -> int:
    return max(divisor for divisor in range(1, most + 1) if number % divisor == 0)


def choose_dense_tiling(matrices: Matrices, width: int, *, split: bool) -> Tiling:
    outputs, inputs = (size // BLOCK for size in matrices.sizes)
    splits = _divisor(inputs, max(1, min(4, MULTIPROCESSORS // outputs))) if split else 1
    blocks = min(3, -(-outputs * splits // MULTIPROCESSORS))
    room = (SHARED_MEMORY // blocks - 4096) // ((BLOCK + width) * BLOCK * 2)
    depth = _divisor(inputs // splits, max(1, min(4, room // 3)))
    return Tiling(1, depth, min(8, room // depth), blocks, splits=splits)
