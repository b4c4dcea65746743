"""How one parameter is cut from stored tensors: first as shapes, then as values."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from compiler.ir.weights import Shape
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

    def stored(self, rows: slice) -> slice | np.ndarray:
        """Where these rows of the parameter lie in the tensor: a slice if they are evenly spaced, to spare a copy."""
        group, within = np.divmod(np.arange(rows.start, rows.stop), self.sizes[self.part] // self.groups)
        places = (group * sum(self.sizes) + sum(self.sizes[: self.part])) // self.groups + within
        strides = np.diff(places)
        if (strides != strides[:1]).any():
            return places
        return slice(places[0], places[-1] + 1, strides[0] if len(strides) else 1)


@dataclass(frozen=True)
class Extraction:
    """One array of a parameter: `[experts, rows, *row_shape]`, or the same without experts."""

    names: tuple[str, ...]
    """One tensor, or one for each expert."""
    stacked: bool
    experts: int | None
    rows: Rows | None
    """None for a scalar."""
    row_shape: Shape
    transpose: bool
    dtypes: tuple[str, ...] = FLOATS

    @property
    def stored_shape(self) -> Shape:
        matrix = (sum(self.rows.sizes), *self.row_shape) if self.rows else ()
        leading = () if self.experts is None or self.stacked else (self.experts,)
        return leading + (matrix[:-2] + matrix[-2:][::-1] if self.transpose else matrix)

    @property
    def shape(self) -> Shape:
        experts = () if self.experts is None else (self.experts,)
        return (*experts, self.rows.sizes[self.rows.part], *self.row_shape) if self.rows else experts

    def read(self, reader: Reader, window: Sequence[slice]) -> np.ndarray:
        """A view of the file where that is possible.

        `window` has a span for each leading dimension of `shape`. All are inside it, and none is empty.
        """
        if self.experts is None:
            return self._cut(reader.read(self.names[0]), (), *window)
        experts, *within = window
        if not self.stacked:
            return self._cut(reader.read(self.names[0]), (experts,), *within)
        # One at a time, since each view holds a file open.
        names = self.names[experts]
        matrices = (self._cut(reader.read(name), (), *within) for name in names)
        first = next(matrices)
        stack = np.empty((len(names), *first.shape), first.dtype)
        stack[0] = first
        for index, matrix in enumerate(matrices, start=1):
            stack[index] = matrix
        return stack

    def _cut(self, tensor: np.ndarray, experts: tuple[slice, ...], *window: slice) -> np.ndarray:
        if self.rows is None:
            return tensor[*experts, ...]
        rows, *columns = window
        if self.transpose and self.row_shape:
            tensor = tensor.swapaxes(-1, -2)
        return tensor[*experts, self.rows.stored(rows), *columns]
