"""How one parameter is cut from stored tensors: first as shapes, then as values."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from compiler.spec.parameters import Shape
from compiler.weights.reader import Reader

FLOATS = ("BF16", "F16", "F32", "F64")


@dataclass(frozen=True)
class Rows:
    """A parameter's share of a tensor's `out` axis, which holds `groups` repeats of all the parts in turn.

    End to end is one group, per head is one for each KV head, and alternating is one for each row.
    """

    sizes: tuple[int, ...]
    part: int = 0
    groups: int = 1

    def stored(self, rows: slice) -> np.ndarray:
        """Where these rows of the parameter lie in the tensor."""
        group, within = np.divmod(np.arange(rows.start, rows.stop), self.sizes[self.part] // self.groups)
        return (group * sum(self.sizes) + sum(self.sizes[: self.part])) // self.groups + within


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

    @property
    def shape(self) -> Shape:
        return *(() if self.experts is None else (self.experts,)), self.rows.sizes[self.rows.part], *self.row_shape

    def read(self, reader: Reader, window: Sequence[slice]) -> np.ndarray:
        """`window` has a span for each leading dimension of `shape`. All are inside it, and none is empty."""
        if self.experts is None:
            return np.ascontiguousarray(self._matrix(reader, self.names[0], (), *window))
        # One expert at a time, so that a fused tensor is never copied whole.
        experts = range(self.experts)[window[0]]
        first = self._expert(reader, experts[0], window[1:])
        result = np.empty((len(experts), *first.shape), first.dtype)
        for place, expert in enumerate(experts):
            result[place] = self._expert(reader, expert, window[1:]) if place else first
        return result

    def _expert(self, reader: Reader, expert: int, window: Sequence[slice]) -> np.ndarray:
        if self.stacked:
            return self._matrix(reader, self.names[expert], (), *window)
        return self._matrix(reader, self.names[0], (slice(expert, expert + 1),), *window)

    def _matrix(self, reader: Reader, name: str, entry: tuple[slice, ...], rows: slice, *columns: slice) -> np.ndarray:
        stored_rows = self.rows.stored(rows)
        spans = slice(stored_rows[0], stored_rows[-1] + 1), *columns
        stored = reader.read(name, *entry, *(spans[::-1] if self.transpose else spans))[(0,) * len(entry)]
        stored = stored.T if self.transpose else stored
        return stored if len(stored) == len(stored_rows) else stored[stored_rows - stored_rows[0]]
