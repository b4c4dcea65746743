"""How far two values `[tokens, width]` are apart."""

import numpy as np


def token_errors(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Each token's relative error, which is infinite for a NaN. One norm over all would hide a single token."""
    theirs = theirs.astype(np.float64)
    with np.errstate(all="ignore"):
        distances = np.linalg.norm(ours - theirs, axis=1)
        errors = np.where(distances == 0, 0, distances / np.linalg.norm(theirs, axis=1))
    return np.where(np.isnan(errors), np.inf, errors)


def error(ours: np.ndarray, theirs: np.ndarray) -> float:
    return float(token_errors(ours, theirs).max())


def similarity(ours: np.ndarray, theirs: np.ndarray) -> float:
    """The mean of the tokens' cosines."""
    with np.errstate(all="ignore"):
        cosines = (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
    return float(np.nan_to_num(cosines).mean())


def token_factors(ours: np.ndarray, theirs: np.ndarray, tolerance: float) -> np.ndarray | None:
    """What each of our tokens must be multiplied by to give theirs. None if no factor does."""
    ours = ours.astype(np.float64)
    with np.errstate(all="ignore"):
        factors = (ours * theirs).sum(1) / (ours * ours).sum(1)
        scaled = ours * factors[:, None]
    return factors if error(scaled, theirs) <= tolerance else None
