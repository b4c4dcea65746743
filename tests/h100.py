"""Compiles for an H100 on a machine that has none. The result can be inspected, but not run."""

import functools
import importlib.util

import jax
import pytest
from jax.experimental import topologies

needs_cuda_compiler = pytest.mark.skipif(
    importlib.util.find_spec("jax_cuda13_plugin") is None, reason="JAX's CUDA plugin exists for Linux only"
)

_TARGET = f"""
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
gpu_device_info {{
  name: "NVIDIA H100 80GB HBM3"
  cuda_compute_capability {{ major: 9 minor: 0 feature_extension: ACCELERATED_FEATURES }}
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  device_memory_size: {80 * 2**30} memory_bandwidth: {3350 * 10**9} l2_cache_size: {50 * 2**20}
  shared_memory_per_core: {228 * 1024} shared_memory_per_block: {48 * 1024}
  shared_memory_per_block_optin: {227 * 1024}
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
}}
"""


@functools.cache
def _device():
    return topologies.get_topology_desc(platform="cuda", target_config=_TARGET, topology="1x1x1").devices[0]


def compile_for_h100(function, *args, donate=()):
    """Arrays in `args` give only their shapes and dtypes."""
    sharding = jax.sharding.make_single_device_sharding(_device())
    args = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), args)
    traced = jax.jit(function, donate_argnums=donate).trace(*args)
    with jax.default_device(_device()):
        return traced.lower().compile()
