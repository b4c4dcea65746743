"""JAX and NumPy, imported at their first use.

A primitive keeps its shape rule beside its JAX code, and `specjit check` needs only the former.
"""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["Array", "jax", "jnp", "lax", "np"]


class _Deferred:
    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module(self._module), name)


if TYPE_CHECKING:
    import jax
    import jax.numpy as jnp
    import numpy as np
    from jax import lax
else:
    jax = _Deferred("jax")
    jnp = _Deferred("jax.numpy")
    lax = _Deferred("jax.lax")
    np = _Deferred("numpy")

type Array = jax.Array
