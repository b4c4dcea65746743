"""The options of `compile` and `lower`: their checks, and the defaults that fit a device."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypedDict, Unpack

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from compiler.devices import Devices
from compiler.errors import CapabilityError
from compiler.ir.mesh import AXES, MeshShape
from compiler.ops.rope import Rotate
from compiler.quoting import quote, shortened
from compiler.spec.build import build_graph
from compiler.spec.faults import suggest
from compiler.spec.ops import LearnedPositions
from compiler.spec.tree import Spec
from compiler.state.sizing import Budget
from compiler.token_ids import as_python_scalar, is_integer

type Kernels = Literal["auto", "pallas", "xla"]

_DTYPES = ("float32", "bfloat16", "float16")
_CACHE_DTYPES = (*_DTYPES, "float8_e4m3fn")
_CPU_POOL_BYTES = 2**30
_H100_BYTES = 72 * 10**9


class Requested(TypedDict, total=False):
    dtype: DTypeLike | None
    kv_dtype: DTypeLike | None
    context: int | None
    max_sequences: int | None
    step_tokens: int | None
    page_size: int | None
    kv_pages: int | None
    prefix_cache: bool
    kernels: Kernels
    mesh: Mapping[str, int] | None
    value_dtype: DTypeLike | None


@dataclass(frozen=True)
class Options:
    dtype: jnp.dtype
    kv_dtype: jnp.dtype
    context: int
    max_sequences: int
    step_tokens: int
    page_size: int
    kv_pages: int | None
    prefix_cache: bool
    kernels: Kernels
    mesh: MeshShape | None
    value_dtype: jnp.dtype

    @property
    def kv_dtypes(self) -> tuple[jnp.dtype, jnp.dtype]:
        """Of the cache's keys, and of its values."""
        return self.kv_dtype, self.value_dtype

    @property
    def kv_itemsizes(self) -> tuple[int, int]:
        return self.kv_dtype.itemsize, self.value_dtype.itemsize


def resolve_options(spec: Spec, device: jax.Device, **given: Unpack[Requested]) -> Options:
    if unknown := given.keys() - Requested.__optional_keys__:
        name = min(unknown)
        raise CapabilityError(f"unknown option `{shortened(name)}`; {suggest(name, Requested.__annotations__)}")
    kernels, prefix_cache = given.get("kernels", "auto"), as_python_scalar(given.get("prefix_cache", True))
    if not isinstance(kernels, str) or kernels not in ("auto", "pallas", "xla"):
        raise CapabilityError(f"kernels={quote(kernels)} is unknown; use 'auto', 'pallas' or 'xla'")
    if not isinstance(prefix_cache, bool):
        raise CapabilityError(f"prefix_cache={quote(prefix_cache)} must be True or False")
    for_gpu = device.platform != "cpu" or kernels == "pallas"

    def count(name: str, default: int) -> int:
        value = given.get(name)
        return default if value is None else _count(name, value)

    def dtype_of(name: str, default: DTypeLike, allowed: tuple[str, ...]) -> jnp.dtype:
        value = given.get(name)
        return _dtype(name, default if value is None else value, allowed)

    dtype = dtype_of("dtype", "bfloat16" if for_gpu else "float32", _DTYPES)
    kv_dtype = dtype_of("kv_dtype", dtype, _CACHE_DTYPES)
    context = count("context", spec.context)
    if context > (longest := _longest_context(spec)):
        raise CapabilityError(f"context={context} exceeds the spec's {longest}; lower it, or raise the spec's")
    sequences = count("max_sequences", 512 if for_gpu else 32)
    step_tokens = count("step_tokens", max(sequences, 4096 if for_gpu else 256))
    return Options(
        dtype=dtype,
        kv_dtype=kv_dtype,
        context=context,
        max_sequences=min(sequences, step_tokens),
        step_tokens=step_tokens,
        page_size=count("page_size", 16),
        kv_pages=count("kv_pages", 0) or None,
        prefix_cache=prefix_cache,
        kernels=kernels,
        mesh=_mesh(given.get("mesh")),
        value_dtype=dtype_of("value_dtype", kv_dtype, _CACHE_DTYPES),
    )


def cache_budget(devices: Devices, kernels: Kernels, reserved: int) -> Budget:
    """What the KV cache may take of each device by default, once `reserved` more bytes are in use."""
    if devices.first.platform != "cpu":
        return Budget(int(0.95 * (devices.free_bytes() - reserved)))
    if kernels == "pallas":  # The program is meant for a GPU that is not here.
        return Budget(max(int(0.95 * (_H100_BYTES - reserved)), _CPU_POOL_BYTES), includes_windows=False)
    share = _CPU_POOL_BYTES // (devices.mesh.size if devices.mesh else 1)
    return Budget(min(share, devices.free_bytes() // 8), includes_windows=False)


def _longest_context(spec: Spec) -> int:
    """Model cards add YaRN to a config and leave its context alone, so YaRN's own reach counts too."""
    if any(isinstance(use.op, LearnedPositions) for use in spec.uses()):
        return spec.context
    ops = [node.op for _, node in build_graph(spec).nodes()]
    scalings = [op.rope.yarn for op in ops if isinstance(op, Rotate) and op.rope.yarn]
    return max([spec.context, *(int(yarn.factor * yarn.original_context) for yarn in scalings)])


def _count(name: str, given: object) -> int:
    value = as_python_scalar(given)
    if not is_integer(value) or not 0 < value < 2**31:
        raise CapabilityError(f"{name}={quote(value)} must be a positive integer below 2**31")
    return int(value)


def _mesh(sizes: object) -> MeshShape | None:
    if sizes is None or (isinstance(sizes, Mapping) and not sizes):
        return None
    if not isinstance(sizes, Mapping):
        raise CapabilityError(
            f'mesh={quote(sizes)} must give the size of each axis, as in {{"tensor": 2, "expert": 4}}'
        )
    if unknown := [axis for axis in sizes if axis not in AXES]:
        raise CapabilityError(f"mesh has the unknown axis {quote(unknown[0])}; the axes are 'tensor' and 'expert'")
    return MeshShape(**{axis: _count(f"mesh: {axis}", size) for axis, size in sizes.items()})


def _dtype(name: str, value: object, allowed: tuple[str, ...]) -> jnp.dtype:
    spelled = value if isinstance(value, str) else getattr(value, "name", getattr(value, "__name__", None))
    if spelled not in allowed:
        raise CapabilityError(f"{name}={quote(value)} is not supported; use one of {', '.join(allowed)}")
    return jnp.dtype(spelled)
