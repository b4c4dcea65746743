"""How a parameter's values are encoded in tensors: as they are, or quantised."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from compiler.errors import CheckpointError
from compiler.spec.ops import Format
from compiler.spec.rules import MXFP4_BLOCK
from compiler.spec.scheme import Mxfp4Suffixes, Packing
from compiler.weights.checkpoint import Header
from compiler.weights.reader import Reader
from compiler.weights.transforms import Extraction

_AFFINE_BITS = (2, 3, 4, 5, 6, 8)
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_CHUNK_VALUES = 1 << 18


class MisfitError(Exception):
    """A layout has no rule for a parameter, or one that cannot apply."""


class Mxfp4Tensor(NamedTuple):
    blocks: np.ndarray
    """uint8 `[..., out, in / 32, 16]`: two codes in a byte, low nibble first."""
    scales: np.ndarray
    """uint8 `[..., out, in / 32]`: each block is multiplied by `2 ** (scale - 127)`."""


@dataclass(frozen=True)
class Encoded:
    extractions: tuple[Extraction, ...]
    decode: Callable[..., np.ndarray | Mxfp4Tensor] = np.asarray
    """Makes the parameter from the extracted arrays."""
    format: Format = "dense"
    """Of what `decode` returns."""
    columns: int | None = None
    """How long the parameter's rows are, if the extractions' rows are shorter."""

    def read(self, reader: Reader, window: Sequence[slice] | None) -> np.ndarray | Mxfp4Tensor:
        """The part that lies in `window`, which may be nothing. Columns are read in the runs that decode together."""
        shape, grains = self.extractions[0].shape, [1, 1, 1]
        if self.columns:
            shape = *shape[: -len(self.extractions[0].row_shape)], self.columns
            runs = (self.columns // math.gcd(self.columns, each.row_shape[0]) for each in self.extractions)
            grains[len(shape) - 1] = math.lcm(*runs)
        wanted = [range(size)[span] for size, span in zip(shape, window or [slice(None)] * 3, strict=False)]
        covered = list(map(_cover, wanted, shape, grains))

        def extract(extraction: Extraction) -> np.ndarray:
            scales = zip(covered, extraction.shape, shape, strict=False)
            return extraction.read(reader, [slice(s.start * own // of, s.stop * own // of) for s, own, of in scales])

        decoded = self.decode(*map(extract, self.extractions))
        spans = [
            slice(want.start - got.start, want.stop - got.start) for want, got in zip(wanted, covered, strict=True)
        ]
        if isinstance(decoded, Mxfp4Tensor):
            spans[-1] = slice(spans[-1].start // MXFP4_BLOCK, spans[-1].stop // MXFP4_BLOCK)
            return Mxfp4Tensor(*(array[*spans] for array in decoded))
        return decoded[*spans, ...]


def _cover(wanted: range, size: int, grain: int) -> range:
    """The fewest whole grains that hold `wanted`, but at least one."""
    start = min(wanted.start // grain * grain, size - grain)
    return range(start, max(-(-wanted.stop // grain) * grain, start + grain))


def mxfp4_blocks(matrix: Extraction, suffixes: Mxfp4Suffixes) -> Encoded:
    if matrix.experts is None:
        raise MisfitError("only expert matrices can be stored as mxfp4 blocks")
    count = _block_count(matrix)
    blocks, scales = (
        replace(matrix, names=tuple(name + suffix for name in matrix.names), row_shape=row_shape, dtypes=("U8",))
        for suffix, row_shape in ((suffixes.blocks, (count, MXFP4_BLOCK // 2)), (suffixes.scales, (count,)))
    )
    return Encoded((blocks, scales), Mxfp4Tensor, "mxfp4", matrix.row_shape[0])


def packed_words(matrix: Extraction, packing: Packing, headers: Mapping[str, Header]) -> Encoded:
    """A matrix that may be uint32 words of codes. The tensors' types and shapes tell how it was quantised."""
    stored = headers.get(matrix.names[0])
    if stored is None or stored.dtype != "U32" or not stored.shape or matrix.transpose:
        return Encoded((matrix,))

    def beside(last_part: str) -> Extraction:
        return replace(matrix, names=tuple(f"{name.rpartition('.')[0]}.{last_part}" for name in matrix.names))

    [inputs], scales, offsets = matrix.row_shape, beside(packing.scales), beside(packing.offsets)
    if (stored_scales := headers.get(scales.names[0])) is None or not stored_scales.shape:
        raise MisfitError(f"{matrix.names[0]} holds codes, but their scales, {scales.names[0]}, are missing")
    if stored_scales.dtype == "U8":
        parts = (
            replace(matrix, row_shape=(inputs // 8,), dtypes=("U32",)),
            replace(scales, row_shape=(_block_count(matrix),), dtypes=("U8",)),
        )
        if matrix.experts:
            return Encoded(parts, _regrouped, "mxfp4", inputs)
        return Encoded(parts, partial(_by_rows, _fp4, 4), columns=inputs)

    words, groups = stored.shape[-1], stored_scales.shape[-1]
    if 32 * words / inputs not in _AFFINE_BITS or not groups or inputs % groups or inputs % 8:
        raise MisfitError(
            f"{matrix.names[0]} has rows of {words} words in {groups} groups, which cannot hold {inputs} codes "
            f"of {', '.join(map(str, _AFFINE_BITS))} bits"
        )
    codes = replace(matrix, row_shape=(words,), dtypes=("U32",))
    per_group = (replace(part, row_shape=(groups,)) for part in (scales, offsets))
    bits = 32 * words // inputs
    return Encoded((codes, *per_group), partial(_by_rows, partial(_affine, bits), bits), columns=inputs)


def _block_count(matrix: Extraction) -> int:
    count, remainder = divmod(matrix.row_shape[0], MXFP4_BLOCK)
    if remainder:
        raise MisfitError(f"mxfp4 needs rows that are a multiple of {MXFP4_BLOCK} long, not {matrix.row_shape[0]}")
    return count


def _regrouped(words: np.ndarray, scales: np.ndarray) -> Mxfp4Tensor:
    """Little-endian words hold their codes in the same order as blocks of bytes do."""
    return Mxfp4Tensor(np.ascontiguousarray(words).view(np.uint8).reshape(*scales.shape, -1), scales)


def _by_rows(expand: Callable[..., np.ndarray], bits: int, *parts: np.ndarray) -> np.ndarray:
    """Float32, a few rows at a time: the intermediate arrays are several times the result's size."""
    inputs = 32 * parts[0].shape[-1] // bits
    flat = [part.reshape(-1, part.shape[-1]) for part in parts]
    result = np.empty((len(flat[0]), inputs), np.float32)
    step = max(1, _CHUNK_VALUES // inputs)
    for start in range(0, len(result), step):
        rows = slice(start, start + step)
        result[rows] = expand(*(part[rows] for part in flat)).reshape(-1, inputs)
    return result.reshape(*parts[0].shape[:-1], inputs)


def _affine(bits: int, words: np.ndarray, scales: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    codes = _codes(bits, words).reshape(*scales.shape, -1)
    return codes * scales[..., None].astype(np.float32) + offsets[..., None].astype(np.float32)


def _fp4(words: np.ndarray, scales: np.ndarray) -> np.ndarray:
    if (scales == 255).any():
        raise CheckpointError("a matrix has the MXFP4 scale code 255, which means NaN; fetch the checkpoint again")
    values = np.concatenate([_E2M1, -_E2M1])[_codes(4, words)].reshape(*scales.shape, -1)
    return np.ldexp(values, scales[..., None].astype(np.int32) - 127)


def _codes(bits: int, words: np.ndarray) -> np.ndarray:
    """A row is one stream of bits, lowest first, so every `bits` bytes hold eight whole codes."""
    octets = np.pad(np.ascontiguousarray(words).view(np.uint8).reshape(-1, bits), [(0, 0), (0, 8 - bits)]).view("<u8")
    return (octets >> np.arange(0, 8 * bits, bits, dtype=np.uint64)).astype(np.uint8) & (2**bits - 1)
