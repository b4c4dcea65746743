"""Streams a checkpoint to the devices. The host holds its own devices' parts of a few arrays at a time."""

import contextlib
import functools
import threading
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from compiler.devices import Devices, Position, bytes_per_device
from compiler.errors import CheckpointError
from compiler.ir.weights import Shape, Weight
from compiler.parallel import map_in_threads
from compiler.progress import progress
from compiler.spec.rules import MXFP4_BLOCK
from compiler.weights.binding import Binding, Mxfp4Tensor
from compiler.weights.recipes import Stored, abstract_weight, anonymous, assemble, spec_of
from pallas_kernels.matmul.mxfp4 import EXACT_SCALES

_THREADS = 8
_MOST_BYTES_IN_FLIGHT = 2**30


def load_weights(
    weights: dict[str, Weight], binding: Binding, dtype: jnp.dtype, devices: Devices
) -> dict[str, jax.Array]:
    """Threads overlap the reading, the copies to the device and the compilation of each recipe."""
    sizes = {name: bytes_per_device(abstract_weight(weight, dtype)) for name, weight in weights.items()}
    total = sum(sizes.values())
    in_flight = _ByteBudget(min(_MOST_BYTES_IN_FLIGHT, total // 4))
    threads = 1 if devices.spans_processes else _THREADS  # Processes must launch their programs in one order.

    def load(name: str) -> jax.Array:
        weight = weights[name]
        with in_flight.reserve(sizes[name]), jax.default_device(devices.first):
            parameters = devices.distribute(weight.axes, functools.partial(_read_parts, binding, weight))
            array = _assemble(anonymous(weight), dtype, devices, parameters).block_until_ready()
        advance(sizes[name])
        return array

    with progress("Loading weights", total) as advance:
        return dict(zip(weights, map_in_threads(load, weights, threads), strict=True))


class _ByteBudget:
    """Bounds the arrays that are on their way, each of which has a copy on the host and two on the device."""

    def __init__(self, size: int) -> None:
        self._size, self._reserved = size, 0
        self._released = threading.Condition()

    @contextlib.contextmanager
    def reserve(self, size: int) -> Iterator[None]:
        """An array that is larger than the whole budget goes alone."""
        with self._released:
            self._released.wait_for(lambda: self._reserved == 0 or self._reserved + size <= self._size)
            self._reserved += size
        try:
            yield
        finally:
            with self._released:
                self._reserved -= size
                self._released.notify_all()


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _assemble(weight: Weight, dtype: jnp.dtype, devices: Devices, parameters: list[Stored]) -> jax.Array:
    return devices.on_each(functools.partial(assemble, weight, dtype), spec_of(weight), spec_of(weight))(parameters)


def _read_parts(binding: Binding, weight: Weight, position: Position) -> list[Stored]:
    return [
        source.path and _read(binding, source.path, source.starts(position), source.shape) for source in weight.sources
    ]


def _read(binding: Binding, path: str, starts: list[int], shape: Shape) -> Stored:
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
    """Packing clamps the codes. That errs by less than 2**-90 for small ones, and not at all for a block of zeros."""
    outside = tensor.scales > EXACT_SCALES[-1]
    if not outside.any():
        return
    codes = tensor.scales[outside]
    refused = codes[(codes == 255) | np.any(tensor.blocks[outside] & 0x77, axis=-1)]
    if refused.size:
        code = int(refused[0])
        raise CheckpointError(
            f"{path} has the MXFP4 scale code {code}, which means {'NaN' if code == 255 else f'2**{code - 127}'}; "
            f"codes up to {EXACT_SCALES[-1]} are supported. The file is probably damaged: fetch it again"
        )
