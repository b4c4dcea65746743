"""FP8: E4M3 codes, times a scale for each block, each row or the whole tensor."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import ml_dtypes
import numpy as np

from compiler.ir.weights import Shape
from compiler.weights.declared import Declared
from compiler.weights.extraction import FLOATS, MisfitError
from compiler.weights.formats.base import Candidate, Encoded
from compiler.weights.formats.dense import DENSE
from compiler.weights.formats.quantised import (
    Module,
    RowFormat,
    Rows,
    columns_for,
    damaged,
    in_groups,
    kernel_group,
    regrouped,
    require_finite,
)
from pallas_kernels.packing import Packing

if TYPE_CHECKING:
    import jax

    from compiler.weights.noise import Noise

_LARGEST = 448
_SCALES = {"fp8": "weight_scale_inv", "compressed-tensors": "weight_scale", "modelopt": "weight_scale"}
"""By method. Whatever its name, a scale multiplies the codes."""


class Fp8(RowFormat):
    def dequantise(self, values: Rows) -> np.ndarray:
        return e4m3_values(values.codes) * self.for_each_input(values.scales, values.codes.shape[-1])

    def check(self, path: str, values: Rows) -> None:
        require_finite(path, values.scales)
        if has_nan(values.codes):
            raise damaged(path, "an FP8 code that means NaN")

    def random(self, noise: Noise) -> Rows:
        return self.rounded(DENSE.random(noise))

    @property
    def can_round(self) -> bool:
        return True

    def rounded(self, values: jax.Array) -> Rows:
        """Each group's largest magnitude becomes the largest code."""
        import jax.numpy as jnp
        from jax import lax

        groups = in_groups(values, self.packing.group or values.shape[-1])
        scales = jnp.abs(groups).max(axis=-1, keepdims=True) / _LARGEST
        if self.packing.scale_type == "bfloat16":
            scales = lax.reduce_precision(scales, exponent_bits=8, mantissa_bits=7)
        codes = jnp.clip(groups / jnp.where(scales > 0, scales, 1), -_LARGEST, _LARGEST).astype(jnp.float8_e4m3fn)
        codes = codes.view(jnp.uint8).reshape(*values.shape[:-1], -1)
        return Rows(codes[..., : values.shape[-1]], scales[..., 0].astype(self.packing.scale_type))


def recognise(candidate: Candidate, declared: Declared) -> Encoded | None:
    module = Module(candidate)
    codes = module.header("weight")
    if codes is None or codes.dtype != "F8_E4M3" or declared.method not in _SCALES:
        return None
    leading, inputs, part = module.leading_shape(codes.shape), module.inputs, _SCALES[declared.method]
    if module.header(part) is None and module.header("weight_scale"):
        part = "weight_scale"  # AutoFP8 declares the method "fp8" too.
    *stack, rows = leading
    scales_shape = module.required(part).shape
    block = _block(scales_shape, (*leading, inputs), declared)
    if block is None:
        raise MisfitError(
            f"{module.name(part)} is {list(scales_shape)}, which is no scale for each declared block, "
            f"for each row or for the whole of {[*leading, inputs]}"
        )
    height, width = block
    group = width if width < inputs else None

    # Every row has a copy of its block's scale, so narrow ones stay narrow.
    narrow = group is not None and module.required(part).dtype == "BF16"
    packing = Packing("fp8", kernel_group(group), scale_type="bfloat16" if narrow else "float32")

    def for_each_row(scales: np.ndarray) -> np.ndarray:
        grid = scales.astype(packing.scale_type).reshape(*stack, columns_for(rows, height), -1)
        return np.repeat(regrouped(grid, group, inputs), height, axis=-2)[..., :rows, :]

    return module.encoded(
        Fp8(packing),
        module.rows("weight", (*leading, inputs), ("F8_E4M3",), inputs),
        module.rows(part, scales_shape, FLOATS, columns_for(inputs, packing.group), for_each_row),
    )


def _block(scales: Shape, matrix: Shape, declared: Declared) -> tuple[int, int] | None:
    """The rows and the inputs that share a scale. The last blocks may be short."""
    *stack, rows, inputs = matrix
    for height, width in [*sorted(declared.blocks), (1, inputs)]:
        if scales == (*stack, columns_for(rows, height), columns_for(inputs, width)):
            return height, width
    if scales == (*stack, rows):
        return 1, inputs
    return (rows, inputs) if scales[: len(stack)] == tuple(stack) and math.prod(scales[len(stack) :]) == 1 else None


def e4m3_values(codes: np.ndarray) -> np.ndarray:
    return codes.view(ml_dtypes.float8_e4m3fn).astype(np.float32)


def has_nan(codes: np.ndarray) -> bool:
    """Its two codes are the largest unsigned byte and the largest signed one. This way nothing is copied."""
    return bool(codes.max(initial=0) == 0xFF or codes.view(np.int8).max(initial=0) == 0x7F)
