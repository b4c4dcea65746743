"""Streams a checkpoint to the device. The host holds the parameters of one array at a time."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from compiler.errors import CheckpointError
from compiler.graph.ir import Weight
from compiler.progress import progress
from compiler.weights.binding import Binding, Mxfp4Tensor
from compiler.weights.recipes import Parameter, anonymous, assemble
from pallas_kernels.matmul.mxfp4 import EXACT_SCALES


def load_weights(weights: dict[str, Weight], binding: Binding, dtype: jnp.dtype) -> dict[str, jax.Array]:
    sizes = {name: sum(math.prod(source.shape) for source in weight.sources) for name, weight in weights.items()}
    loaded = {}
    with progress("Loading weights", sum(sizes.values())) as advance:
        for name, weight in weights.items():
            parameters = [source.path and _read(binding, source.path) for source in weight.sources]
            # Waiting keeps uploads from queueing up, each with its host and device copies.
            loaded[name] = assemble(anonymous(weight), dtype, parameters).block_until_ready()
            advance(sizes[name])
    return loaded


def _read(binding: Binding, path: str) -> Parameter:
    tensor = binding.read(path)
    if isinstance(tensor, Mxfp4Tensor):
        _check_scales(path, tensor)
    return tensor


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
