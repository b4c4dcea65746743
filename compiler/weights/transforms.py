"""How one parameter is cut from stored tensors: first as shapes, then as values."""

from dataclasses import dataclass

import numpy as np

from compiler.spec.parameters import Shape
from compiler.weights.checkpoint import Reader

FLOATS = ("BF16", "F16", "F32", "F64")


@dataclass(frozen=True)
class Rows:
    """A parameter's share of a tensor's `out` axis, which holds `groups` repeats of all the parts in turn.

    End to end is one group, per head is one for each KV head, and alternating is one for each row.
    """

    sizes: tuple[int, ...]
    part: int = 0
    groups: int = 1

    def take(self, stored: np.ndarray) -> np.ndarray:
        start = sum(self.sizes[: self.part]) // self.groups
        grouped = stored.reshape(self.groups, -1, *stored.shape[1:])
        return grouped[:, start : start + self.sizes[self.part] // self.groups].reshape(-1, *stored.shape[1:])


@dataclass(frozen=True)
class Extraction:
    """One array of a parameter: `[experts, rows, *row_shape]`, or the same without experts."""

    names: tuple[str, ...]
    """One tensor, or one for each expert."""
    stacked: bool
    experts: int | None
    rows: Rows
    row_shape: Shape
    transpose: bool
    dtypes: tuple[str, ...] = FLOATS

    @property
    def stored_shape(self) -> Shape:
        matrix = (sum(self.rows.sizes), *self.row_shape)
        leading = () if self.experts is None or self.stacked else (self.experts,)
        return leading + (matrix[::-1] if self.transpose else matrix)

    def read(self, reader: Reader) -> np.ndarray:
        if self.experts is None:
            return np.ascontiguousarray(self._cut(reader.read(self.names[0])))
        # One expert at a time, so that a fused tensor is never copied whole.
        first = self._expert(reader, 0)
        result = np.empty((self.experts, *first.shape), first.dtype)
        for expert in range(self.experts):
            result[expert] = self._expert(reader, expert) if expert else first
        return result

    def _expert(self, reader: Reader, expert: int) -> np.ndarray:
        return self._cut(reader.read(self.names[expert]) if self.stacked else reader.read(self.names[0], expert))

    def _cut(self, stored: np.ndarray) -> np.ndarray:
        return self.rows.take(stored.T if self.transpose else stored)
