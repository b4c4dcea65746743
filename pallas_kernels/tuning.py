"""Looks up measured tilings, which `tuning.yaml` keeps as data."""

import functools
from importlib import resources
from typing import Any

import yaml


def tuned(kernel: str, **problem: float) -> dict[str, int]:
    """The kernel's first entry whose `up_to` limits all hold for the problem."""
    for entry in _table()[kernel]:
        limits = entry.get("up_to", {})
        if all(problem[name] <= most for name, most in limits.items()):
            return entry
    raise LookupError(f"tuning.yaml has no entry of {kernel} for {problem}")


@functools.cache
def _table() -> dict[str, list[dict[str, Any]]]:
    return yaml.safe_load(resources.files("pallas_kernels").joinpath("tuning.yaml").read_text())
