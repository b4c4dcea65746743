"""Checks the token ids and scalars that a caller gives. Importing it does not load NumPy."""

import numbers
from typing import Any

from compiler.errors import RequestError
from compiler.quoting import quote


def as_python_scalar(value: Any) -> Any:
    """A NumPy or JAX scalar, or a 0-d array, as a plain Python value. Anything else is returned as it is."""
    if getattr(value, "ndim", None) != 0:
        return value
    try:
        return value.item()
    except (AttributeError, NotImplementedError, TypeError):  # A PRNG key or a tracer. The caller's check refuses it.
        return value


def is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def as_token_ids(given: object, vocab: int, place: str) -> list[int]:
    ids = given
    if hasattr(given, "__array__"):
        import numpy as np

        ids = np.asarray(given).tolist()
    if not isinstance(ids, list | tuple | range):
        raise RequestError(f"{place} must be a list of token ids, not {quote(given)}")
    if set(map(type, ids)) <= {int} and (not ids or 0 <= min(ids) <= max(ids) < vocab):
        return list(ids)  # The common case, at the speed of C.
    tokens = [as_python_scalar(token) for token in ids]
    for index, token in enumerate(tokens):
        if not (is_integer(token) and 0 <= token < vocab):
            raise RequestError(
                f"{place} has token {quote(token)} at index {index}; "
                f"the vocabulary's ids are the integers 0 to {vocab - 1}"
            )
    return [int(token) for token in tokens]
