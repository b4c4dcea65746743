"""Looks up measured tilings, which `tuning.yaml` keeps as data."""

import functools
from importlib import resources
from typing import Any

import yaml


def tuned(kernel: str, **problem: float) -> dict[str, int]:
    entries = _table()[kernel]
    return next(
        entry for entry in entries if all(problem[name] <= most for name, most in entry.get("up_to", {}).items())
    )


@functools.cache
def _table() -> dict[str, list[dict[str, Any]]]:
    return yaml.safe_load(resources.files("pallas_kernels").joinpath("tuning.yaml").read_text())
