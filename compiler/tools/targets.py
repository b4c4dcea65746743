"""GPUs that can be planned for, and compiled for, without being present."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding

from compiler.devices import EVERYWHERE
from compiler.environment import MEMORY_FRACTION
from compiler.errors import CapabilityError
from compiler.ir.cost import Limits
from compiler.ir.mesh import AXES
from compiler.quoting import quote


@dataclass(frozen=True)
class Target:
    """It answers what lowering asks of a `jax.Device`."""

    device_kind: str
    memory: int
    limits: Limits
    """As `specjit bench` measures them."""
    platform: str = "gpu"
    compute_capability: str = "9.0"

    def memory_stats(self) -> dict[str, int]:
        return {"bytes_limit": int(MEMORY_FRACTION * self.memory), "bytes_in_use": 0}

    def compile(self, function: Any, *arguments: Any, donate: int | tuple[int, ...] = (), **options: Any) -> Any:
        """Needs JAX's CUDA plugin. Arrays give only their shapes and their division over a mesh of these GPUs.

        The result can be inspected, but not run.
        """
        divided = (leaf.sharding for leaf in jax.tree.leaves(arguments) if hasattr(leaf, "sharding"))
        shape = next((each.mesh.axis_sizes for each in divided if isinstance(each, NamedSharding)), None)
        devices = _compile_only_devices(self, math.prod(shape or ()))

        def moved(leaf: Any) -> jax.ShapeDtypeStruct:
            sharding = jax.sharding.make_single_device_sharding(devices[0])
            if shape:
                spec = getattr(getattr(leaf, "sharding", None), "spec", EVERYWHERE)
                sharding = NamedSharding(Mesh(np.reshape(devices, shape), AXES), spec)
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        traced = jax.jit(function, donate_argnums=donate).trace(*jax.tree.map(moved, arguments))
        with jax.default_device(devices[0]):
            return traced.lower().compile(options)


TARGETS = {
    "h100": Target("NVIDIA H100 80GB HBM3", 85_020_000_000, Limits(3.1e12, 790e12)),
    "h200": Target("NVIDIA H200", 150_110_000_000, Limits(4.0e12, 790e12)),
}


def target_named(name: str) -> Target:
    if not isinstance(name, str) or name.lower() not in TARGETS:
        raise CapabilityError(f"device={quote(name)} is unknown; use {' or '.join(TARGETS)}")
    return TARGETS[name.lower()]


@functools.cache
def _compile_only_devices(target: Target, count: int) -> list[jax.Device]:
    description = f"""
    platform_name: "CUDA"
    device_description_str: "{target.device_kind}"
    gpu_device_info {{
      name: "{target.device_kind}"
      cuda_compute_capability {{ major: 9 minor: 0 feature_extension: ACCELERATED_FEATURES }}
      driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
      core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
      registers_per_core_limit: 65536 registers_per_block_limit: 65536
      device_memory_size: {target.memory} memory_bandwidth: {int(target.limits.bytes_per_second)}
      l2_cache_size: {50 * 2**20} shared_memory_per_core: {228 * 1024}
      shared_memory_per_block: {48 * 1024} shared_memory_per_block_optin: {227 * 1024}
      threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
      thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
      block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
    }}"""
    return topologies.get_topology_desc(platform="cuda", target_config=description, topology=f"1x1x{count}").devices
