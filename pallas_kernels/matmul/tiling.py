"""Fits the matmul kernel's tiles to a problem's shape and to shared memory."""

from pallas_kernels.hopper import SHARED_MEMORY
from pallas_kernels.matmul.hopper import Tiling
from pallas_kernels.matmul.mxfp4 import BLOCK, BLOCK_ROWS
from pallas_kernels.matmul.problem import Matrices


def choose_tiling(matrices: Matrices, width: int) -> Tiling:
    outputs, inputs = (size // BLOCK for size in matrices.sizes)
    warpgroups = _divisor(outputs, 1 if width <= 16 else 3)
    blocks = 3 if width <= 16 else 1
    block_bytes = warpgroups * (BLOCK_ROWS * 128 if matrices.packed else BLOCK * BLOCK * 2) + width * BLOCK * 2
    room = (SHARED_MEMORY // blocks - 4096) // block_bytes
    depth = _divisor(inputs, max(1, min(3, room // 3)))
    return Tiling(warpgroups, depth, min(8, room // depth), blocks, (width // 2,) if width >= 64 else ())


def _divisor(number: int, most: int) -> int:
    return max(divisor for divisor in range(1, most + 1) if number % divisor == 0)
