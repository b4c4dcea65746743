"""Streams a checkpoint to the devices. The host holds its own devices' parts of one array at a time."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from compiler.devices import Devices, Position
from compiler.errors import CheckpointError
from compiler.graph.ir import Weight
from compiler.progress import progress
from compiler.spec.parameters import Shape
from compiler.spec.rules import MXFP4_BLOCK
from compiler.weights.binding import Binding, Mxfp4Tensor
from compiler.weights.recipes import Parameter, anonymous, assemble, spec_of
from pallas_kernels.matmul.mxfp4 import EXACT_SCALES


def load_weights(
    weights: dict[str, Weight], binding: Binding, dtype: jnp.dtype, devices: Devices
) -> dict[str, jax.Array]:
    sizes = {name: sum(math.prod(source.shape) for source in weight.sources) for name, weight in weights.items()}
    loaded = {}
    with progress("Loading weights", sum(sizes.values())) as advance:
        for name, weight in weights.items():
            parameters = devices.distribute(weight.axes, functools.partial(_read_parts, binding, weight))
            # Waiting keeps uploads from queueing up, each with its host and device copies.
            loaded[name] = _assemble(anonymous(weight), dtype, devices, parameters).block_until_ready()
            advance(sizes[name])
    return loaded


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _assemble(weight: Weight, dtype: jnp.dtype, devices: Devices, parameters: list[Parameter]) -> jax.Array:
    return devices.on_each(functools.partial(assemble, weight, dtype), spec_of(weight), spec_of(weight))(parameters)


def _read_parts(binding: Binding, weight: Weight, position: Position) -> list[Parameter]:
    return [
        source.path and _read(binding, source.path, source.starts(position), source.shape) for source in weight.sources
    ]


def _read(binding: Binding, path: str, starts: list[int], shape: Shape) -> Parameter:
    tensor = binding.read(path, [slice(start, start + size) for start, size in zip(starts, shape, strict=True)])
    if not isinstance(tensor, Mxfp4Tensor):
        return _padded(tensor, shape)
    _check_scales(path, tensor)
    groups = *shape[:-1], shape[-1] // MXFP4_BLOCK
    return _padded(tensor.blocks, (*groups, MXFP4_BLOCK // 2)), _padded(tensor.scales, groups)


def _padded(array: np.ndarray, shape: Shape) -> np.ndarray:
    if array.shape == shape:
        return array
    return np.pad(array, [(0, wanted - size) for size, wanted in zip(array.shape, shape, strict=True)])


def _check_scales(path: str, tensor: Mxfp4Tensor) -> None:
    """A block of zeros is exact under any finite scale, and quantisers give it code 0."""
    outside = (tensor.scales < EXACT_SCALES[0]) | (tensor.scales > EXACT_SCALES[-1])
    if not outside.any():
        return
    codes = tensor.scales[outside]
    refused = codes[(codes == 255) | np.any(tensor.blocks[outside] & 0x77, axis=-1)]
    if refused.size:
        code = int(refused[0])
        raise CheckpointError(
            f"{path} has the MXFP4 scale code {code}, which means {'NaN' if code == 255 else f'2**{code - 127}'}; "
            f"codes {EXACT_SCALES[0]} to {EXACT_SCALES[-1]} are supported. The file is probably damaged: fetch it again"
        )
