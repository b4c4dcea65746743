"""The primitives, a module each: shape rule, parameters, state, JAX code, kernel, sharding rule and cost.

None imports JAX until it is lowered.
"""
