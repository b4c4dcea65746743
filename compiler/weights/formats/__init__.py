"""Weight formats, a module each. To add one, implement `base.WeightFormat` or `base.Encoding` and list it here."""

from compiler.ir.weights import Format
from compiler.weights.formats.base import Candidate, Encoded, Encoding, WeightFormat
from compiler.weights.formats.dense import DENSE
from compiler.weights.formats.mlx import PackedWords
from compiler.weights.formats.mxfp4 import MXFP4

FORMATS: dict[Format, WeightFormat] = {each.name: each for each in (DENSE, MXFP4)}
"""What a weight can be on the device."""

__all__ = ["FORMATS", "WeightFormat", "recognise"]

_QUANTISED: tuple[Encoding, ...] = (MXFP4, PackedWords())


def recognise(candidate: Candidate) -> Encoded:
    """How a parameter is stored. What no quantised encoding claims is dense."""
    for encoding in _QUANTISED:
        if encoded := encoding.recognise(candidate):
            return encoded
    return DENSE.recognise(candidate)
