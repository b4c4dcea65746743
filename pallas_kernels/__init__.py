"""Mosaic GPU kernels for Hopper, each with a reference in plain JAX. Only the names below are public."""

from pallas_kernels.kv_write.public import kv_cache_update, reshape_and_cache, store_decode

__all__ = ["kv_cache_update", "reshape_and_cache", "store_decode"]
