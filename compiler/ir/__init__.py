"""The typed graph that a spec becomes. Nothing here imports JAX."""
