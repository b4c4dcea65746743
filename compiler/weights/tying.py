"""Tied heads that a checkpoint stores all the same: as a copy of the table, or with rows of their own."""

from dataclasses import replace

import numpy as np

from compiler.spec.ops import LmHead
from compiler.spec.tree import Block, Residual, Spec, Sum, Use
from compiler.weights.placement import Origin
from compiler.weights.reader import Reader

_CHUNK_VALUES = 1 << 22


def is_copy(head: Origin, table: Origin, reader: Reader) -> bool:
    """Whether all rows are equal, once one side is rounded to the other's type. A few are in memory at a time."""
    rows, columns = table.shape
    step = max(1, _CHUNK_VALUES // columns)
    for start in range(0, rows, step):
        window = [slice(start, start + step), slice(None)]
        head_rows = np.asarray(head.read(reader, window))
        table_rows = np.asarray(table.read(reader, window))
        if not (_rounds_to(head_rows, table_rows) or _rounds_to(table_rows, head_rows)):
            return False
    return True


def untied(spec: Spec, head: str) -> Spec:
    """The spec in which the head at that path has a matrix of its own."""
    return replace(
        spec,
        input=_untied(spec.input, head),
        layers=tuple(_untied(layer, head) for layer in spec.layers),
        output=_untied(spec.output, head),
    )


def _rounds_to(values: np.ndarray, expected: np.ndarray) -> bool:
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = values.astype(expected.dtype, copy=False)
        # Comparing bits is quick, and takes a NaN for itself. Comparing values takes -0 for 0.
        bits = f"u{expected.itemsize}"
        return np.array_equal(rounded.view(bits), expected.view(bits)) or np.array_equal(rounded, expected)


def _untied(block: Block, head: str) -> Block:
    steps = []
    for step in block:
        match step:
            case Use(path, LmHead() as op) if path == head:
                step = replace(step, op=op.model_copy(update={"tied": False}))
            case Residual(body):
                step = Residual(_untied(body, head))
            case Sum(branches):
                step = Sum(tuple(_untied(branch, head) for branch in branches))
        steps.append(step)
    return tuple(steps)
