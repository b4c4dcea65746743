"""Chooses each token's experts, in plain JAX."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax


@dataclass(frozen=True)
class Groups:
    """Experts come from the best `keep` of `count` groups, as ranked by the sum of their best `score_top`."""

    count: int
    keep: int
    score_top: int


@dataclass(frozen=True)
class Router:
    top_k: int
    sigmoid: bool = False
    """Scores are sigmoids of the logits, instead of their softmax."""
    renormalize: bool = True
    scale: float = 1.0
    groups: Groups | None = None


def choose(
    router: Router, logits: jax.Array, selection_bias: jax.Array | None, live: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Choices and weights, `[tokens, top_k]`. Tokens that are not live choose -1."""
    scores = jax.nn.sigmoid(logits) if router.sigmoid else jax.nn.softmax(logits)
    # Both scores rise with the logits, which tell experts apart even where the scores round to the same number.
    merit = logits if selection_bias is None and not router.groups else scores
    if selection_bias is not None:
        merit += selection_bias
    if router.groups:
        merit = _within_best_groups(router.groups, merit)
    # Ranking all pairs of 128 experts instead makes a Triton kernel that JAX 0.11 takes minutes to compile.
    _, best = lax.top_k(merit, router.top_k)
    choices = jnp.where(live[:, None], best, -1)
    if router.renormalize and not router.sigmoid:
        return choices, jax.nn.softmax(jnp.take_along_axis(logits, best, axis=1)) * router.scale
    weights = jnp.take_along_axis(scores, best, axis=1)
    if router.renormalize:
        weights /= weights.sum(-1, keepdims=True) + 1e-20
    return choices, weights * router.scale


def _within_best_groups(groups: Groups, merit: jax.Array) -> jax.Array:
    grouped = merit.reshape(len(merit), groups.count, -1)
    group_merit = lax.top_k(grouped, groups.score_top)[0].sum(-1)
    _, best = lax.top_k(group_merit, groups.keep)
    kept = (best[:, :, None] == jnp.arange(groups.count)).any(1)
    return jnp.where(kept[..., None], grouped, -jnp.inf).reshape(merit.shape)
