"""How one array is cut from stored tensors: reshape, slice, transpose, split and stack, in that order."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from compiler.ir.weights import Shape
from compiler.spec.scheme import Slice
from compiler.weights.reader import Reader

FLOATS = ("BF16", "F16", "F32", "F64")


class MisfitError(Exception):
    """A layout has no rule for a parameter, or one that cannot apply."""


@dataclass(frozen=True)
class FusedPart:
    """One of the parameters in a fused tensor, whose `out` axis holds `groups` repeats of all the parts in turn.

    End to end is one group, per head is one for each KV head, and alternating is one for each row.
    """

    axis: int
    """The parameter's `out` axis."""
    sizes: tuple[int, ...]
    index: int
    groups: int

    def locate(self, rows: slice) -> slice | np.ndarray:
        """Where these rows of the parameter lie in the tensor: a slice if they are evenly spaced, to spare a copy."""
        per_group = [size // self.groups for size in self.sizes]
        group, within = np.divmod(np.arange(rows.start, rows.stop), per_group[self.index])
        places = group * sum(per_group) + sum(per_group[: self.index]) + within
        strides = np.diff(places)
        if (strides != strides[:1]).any():
            return places
        return slice(places[0], places[-1] + 1, strides[0] if len(strides) else 1)


@dataclass(frozen=True)
class Extraction:
    """One array of a parameter: its values, or for a quantised one its codes or its scales."""

    names: tuple[str, ...]
    shape: Shape
    """Of the array."""
    stacked: bool = False
    """Each index of the first axis has a tensor of its own."""
    reshape: bool | Shape = False
    """A shape applies before the slice. True applies after it, and stands for `needed_shape`."""
    span: Slice | None = None
    transpose: bool = False
    """The last two axes are stored the other way round."""
    part: FusedPart | None = None
    dtypes: tuple[str, ...] = FLOATS
    stored_shape: Shape | None = None
    """Of each tensor, if a quantised format has worked it out."""
    convert: Callable[[np.ndarray], np.ndarray] | None = None
    """Gives such a tensor a row for each output, before all else."""
    saved_shape: Shape | None = None
    """As the scheme's rule has it."""

    @property
    def needed_shape(self) -> Shape:
        """Of each tensor, once it is reshaped and sliced."""
        shape = list(self.shape)
        if self.part:
            shape[self.part.axis] = sum(self.part.sizes)
        if self.transpose:
            shape[-2], shape[-1] = shape[-1], shape[-2]
        return tuple(shape[1:] if self.stacked else shape)

    def shape_problem(self, stored: Shape) -> str | None:
        """Why a tensor of this shape does not fit, as the end of a sentence that has given the shape."""
        if self.stored_shape is not None:
            return None if stored == self.stored_shape else f"but the spec needs {list(self.stored_shape)}"
        shape = list(stored)
        if isinstance(self.reshape, tuple):
            rest = math.prod(stored) // abs(math.prod(self.reshape))
            shape = [rest if size == -1 else size for size in self.reshape]
            if math.prod(shape) != math.prod(stored):
                return f"which cannot be reshaped to {list(self.reshape)}"
        if span := self.span:
            reshaped = f"reshaped to {shape}, " if isinstance(self.reshape, tuple) else ""
            if span.axis >= len(shape):
                return f"{reshaped}which has no axis {span.axis} to slice"
            stop = span.stop or shape[span.axis]
            if not span.start < stop <= shape[span.axis]:
                return f"{reshaped}which is too short along axis {span.axis} for the slice {span}"
            shape[span.axis] = stop - span.start

        needed = list(self.needed_shape)
        taken = "" if shape == list(stored) else f"from which the scheme takes {shape}, "
        if self.reshape is True and math.prod(shape) != math.prod(needed):
            return f"{taken}which cannot be reshaped to the {needed} that the spec needs"
        if self.reshape is not True and shape != needed:
            return f"{taken}but the spec needs {needed}"
        return None

    def read(self, reader: Reader, window: Sequence[slice]) -> Any:
        """A view of the file where that is possible. Tensors that the reader has on a device stay there.

        `window` has a span for each leading dimension of `shape`. All are inside it, and none is empty.
        """
        index: list[slice | np.ndarray] = list(window)
        if self.part:
            index[self.part.axis] = self.part.locate(window[self.part.axis])
        if not self.stacked:
            return indexed(self._view(reader, self.names[0]), index)

        # One at a time, since each view holds a file open.
        names = self.names[window[0]]
        items = (indexed(self._view(reader, name), index[1:]) for name in names)
        first = next(items)
        if not isinstance(first, np.ndarray):
            return first.__array_namespace__().stack([first, *items])
        stack = np.empty((len(names), *first.shape), first.dtype)
        stack[0] = first
        for position, item in enumerate(items, start=1):
            stack[position] = item
        return stack

    def write(self, tensor: np.ndarray, values: np.ndarray) -> None:
        """The inverse of `read`, for one tensor: `values` is the whole array, or one item of a stack."""
        region = self._region(tensor)
        needed = region.reshape(self.needed_shape)
        oriented = needed.swapaxes(-1, -2) if self.transpose else needed
        if self.part:
            before = [slice(None)] * (self.part.axis - self.stacked)
            oriented[*before, self.part.locate(slice(0, self.shape[self.part.axis]))] = values
        else:
            oriented[...] = values
        if not np.may_share_memory(needed, region):  # Reshaping a slice can copy it.
            region[...] = needed.reshape(region.shape)

    def _view(self, reader: Reader, name: str) -> np.ndarray:
        tensor = reader.read(name)
        if self.convert:
            tensor = self.convert(tensor)
        tensor = self._region(tensor)
        if self.reshape is True:
            tensor = tensor.reshape(self.needed_shape)
        return tensor.swapaxes(-1, -2) if self.transpose else tensor

    def _region(self, tensor: np.ndarray) -> np.ndarray:
        if isinstance(self.reshape, tuple):
            tensor = tensor.reshape(self.reshape)
        if self.span:
            before = [slice(None)] * self.span.axis
            tensor = tensor[*before, self.span.start : self.span.stop]
        return tensor


def indexed(array: Any, index: Sequence[slice | np.ndarray]) -> Any:
    """The array itself if the index takes all of it: on a device, every slice is a copy."""
    leading = zip(index, array.shape, strict=False)
    whole = all(isinstance(span, slice) and span.indices(size) == (0, size, 1) for span, size in leading)
    return array if whole else array[*index, ...]
