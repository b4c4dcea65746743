"""MLX's matrices: uint32 words of codes, with scales beside them. No weight keeps this encoding on the device."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from compiler.weights.extraction import Extraction, MisfitError
from compiler.weights.formats import mxfp4
from compiler.weights.formats.base import Candidate, Encoded, Encoding
from compiler.weights.formats.dense import DENSE

_AFFINE_BITS = (2, 3, 4, 5, 6, 8)
_CHUNK_VALUES = 1 << 18


class PackedWords(Encoding):
    def recognise(self, candidate: Candidate) -> Encoded | None:
        """The tensors' types and shapes tell how the matrix was quantised."""
        plain, packing = candidate.plain, candidate.layout.packed
        if packing is None or not candidate.is_matrix or plain.transpose:
            return None
        stored = candidate.headers.get(plain.names[0])
        if stored is None or stored.dtype != "U32" or not stored.shape:
            return None
        candidate.require_whole_rows()

        scales = _beside(plain, packing.scales)
        stored_scales = candidate.headers.get(scales.names[0])
        if stored_scales is None or not stored_scales.shape:
            raise MisfitError(f"{plain.names[0]} holds codes, but their scales, {scales.names[0]}, are missing")
        if stored_scales.dtype == "U8":
            return _microscaled(plain, scales, stay_packed=candidate.parameter.experts)
        return _affine(plain, scales, _beside(plain, packing.offsets), stored.shape[-1], stored_scales.shape[-1])


def _beside(plain: Extraction, last_part: str) -> Extraction:
    return replace(plain, names=tuple(f"{name.rpartition('.')[0]}.{last_part}" for name in plain.names))


def _microscaled(plain: Extraction, scales: Extraction, *, stay_packed: bool) -> Encoded:
    *leading, inputs = plain.shape
    extractions = (
        replace(plain, shape=(*leading, inputs // 8), dtypes=("U32",)),
        replace(scales, shape=mxfp4.scales_shape(plain.shape), dtypes=("U8",)),
    )
    if stay_packed:
        return Encoded(plain.shape, extractions, _as_blocks, mxfp4.MXFP4)
    return Encoded(plain.shape, extractions, partial(_in_chunks, _dequantise_blocks, 4), DENSE)


def _affine(plain: Extraction, scales: Extraction, offsets: Extraction, words: int, groups: int) -> Encoded:
    """`words` and `groups` are those of one stored row."""
    *leading, inputs = plain.shape
    bits, spare_bits = divmod(32 * words, inputs)
    if bits not in _AFFINE_BITS or spare_bits or not groups or inputs % groups or inputs % 8:
        raise MisfitError(
            f"{plain.names[0]} has rows of {words} words in {groups} groups, which cannot hold {inputs} codes "
            f"of {', '.join(map(str, _AFFINE_BITS))} bits"
        )
    extractions = (
        replace(plain, shape=(*leading, words), dtypes=("U32",)),
        replace(scales, shape=(*leading, groups)),
        replace(offsets, shape=(*leading, groups)),
    )
    dequantise = partial(_dequantise_affine, bits)
    return Encoded(plain.shape, extractions, partial(_in_chunks, dequantise, bits), DENSE)


def _in_chunks(dequantise: Callable[..., np.ndarray], bits: int, *arrays: np.ndarray) -> np.ndarray:
    """Float32, a few rows at a time: the intermediate arrays are several times the result's size."""
    *leading, words = arrays[0].shape
    inputs = 32 * words // bits
    matrices = [array.reshape(-1, array.shape[-1]) for array in arrays]
    result = np.empty((len(matrices[0]), inputs), np.float32)
    step = max(1, _CHUNK_VALUES // inputs)
    for start in range(0, len(result), step):
        rows = slice(start, start + step)
        result[rows] = dequantise(*(matrix[rows] for matrix in matrices)).reshape(-1, inputs)
    return result.reshape(*leading, inputs)


def _as_blocks(words: np.ndarray, scales: np.ndarray) -> mxfp4.Mxfp4Tensor:
    """Little-endian words hold their codes in the same order as blocks of bytes do."""
    blocks = np.ascontiguousarray(words).view(np.uint8).reshape(*scales.shape, -1)
    return mxfp4.Mxfp4Tensor(blocks, scales)


def _dequantise_blocks(words: np.ndarray, scales: np.ndarray) -> np.ndarray:
    return mxfp4.dequantise(_as_blocks(words, scales))


def _dequantise_affine(bits: int, words: np.ndarray, scales: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    codes = _codes(bits, words).reshape(*scales.shape, -1)
    return codes * scales[..., None].astype(np.float32) + offsets[..., None].astype(np.float32)


def _codes(bits: int, words: np.ndarray) -> np.ndarray:
    """A row is one stream of bits, lowest first, so every `bits` bytes hold eight whole codes."""
    runs = np.ascontiguousarray(words).view(np.uint8).reshape(-1, bits)
    widened = np.pad(runs, [(0, 0), (0, 8 - bits)]).view("<u8")
    shifts = np.arange(0, 8 * bits, bits, dtype=np.uint64)
    return (widened >> shifts).astype(np.uint8) & (2**bits - 1)
