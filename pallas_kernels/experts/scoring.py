"""The reference for top-k routing: chooses each token's experts, in plain JAX."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax


@dataclass(frozen=True)
class Groups:
    """Group-limited routing: to the best `keep` of `count` groups, ranked by the sum of their best `score_top`."""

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
    """Choices and routing weights, `[tokens, top_k]`. Tokens that are not live choose -1."""
    scores = jax.nn.sigmoid(logits) if router.sigmoid else jax.nn.softmax(logits)
    # Both scores rise with the logits, which tell experts apart even where the scores round to the same number.
    selection_scores = logits if selection_bias is None and not router.groups else scores
    if selection_bias is not None:
        selection_scores += selection_bias
    if router.groups:
        selection_scores = _within_best_groups(router.groups, selection_scores)
    # Ranking all pairs of 128 experts instead makes a Triton kernel that JAX 0.11 takes minutes to compile.
    _, best = lax.top_k(selection_scores, router.top_k)
    choices = jnp.where(live[:, None], best, -1)
    if router.renormalize and not router.sigmoid:
        weights = jax.nn.softmax(jnp.take_along_axis(logits, best, axis=1))
        return choices, weights * router.scale
    weights = jnp.take_along_axis(scores, best, axis=1)
    if router.renormalize:
        weights /= weights.sum(-1, keepdims=True) + 1e-20
    return choices, weights * router.scale


def _within_best_groups(groups: Groups, selection_scores: jax.Array) -> jax.Array:
    grouped = selection_scores.reshape(len(selection_scores), groups.count, -1)
    best_in_group, _ = lax.top_k(grouped, groups.score_top)
    group_scores = best_in_group.sum(-1)
    _, best = lax.top_k(group_scores, groups.keep)
    kept = (best[:, :, None] == jnp.arange(groups.count)).any(1)
    return jnp.where(kept[..., None], grouped, -jnp.inf).reshape(selection_scores.shape)
