"""Compiles for an H100 on a machine that has none."""

import importlib.util

import pytest

from compiler.tools.targets import TARGETS

needs_cuda_compiler = pytest.mark.skipif(
    importlib.util.find_spec("jax_cuda13_plugin") is None, reason="JAX's CUDA plugin exists for Linux only"
)
compile_for_h100 = TARGETS["h100"].compile
