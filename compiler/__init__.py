"""specjit compiles a YAML model spec into a jitted JAX program."""
