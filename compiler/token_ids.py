"""Checks the token ids that a caller gives."""

import numbers

import numpy as np

from compiler.errors import RequestError
from compiler.quoting import quote


def is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def as_token_ids(given: object, vocab: int, place: str) -> list[int]:
    ids = np.asarray(given).tolist() if hasattr(given, "__array__") else given
    if not isinstance(ids, list | tuple | range):
        raise RequestError(f"{place} must be a list of token ids, not {quote(given)}")
    if set(map(type, ids)) <= {int} and (not ids or 0 <= min(ids) <= max(ids) < vocab):
        return list(ids)  # The common case, at the speed of C.
    for index, token in enumerate(ids):
        if not (is_integer(token) and 0 <= token < vocab):
            raise RequestError(
                f"{place} has token {quote(token)} at index {index}; "
                f"the vocabulary's ids are the integers 0 to {vocab - 1}"
            )
    return [int(token) for token in ids]
