"""YAML to a validated, resolved spec. Nothing here imports JAX or uses the network."""

from compiler.spec.bundled import bundled_specs
from compiler.spec.load import literal_spec, load_spec, load_with_notes
from compiler.spec.tree import Spec

__all__ = ["Spec", "bundled_specs", "literal_spec", "load_spec", "load_with_notes"]
