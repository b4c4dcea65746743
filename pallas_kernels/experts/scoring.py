"""Chooses each token's experts, without a sort."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp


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
    picked = _ranks(merit)[:, None, :] == jnp.arange(router.top_k)[:, None]
    choices = jnp.where(picked & live[:, None, None], jnp.arange(logits.shape[1]), -1).max(-1)
    if router.renormalize and not router.sigmoid:
        return choices, jax.nn.softmax(jnp.where(picked, logits[:, None], 0).sum(-1)) * router.scale
    weights = jnp.where(picked, scores[:, None], 0).sum(-1)
    if router.renormalize:
        weights /= weights.sum(-1, keepdims=True) + 1e-20
    return choices, weights * router.scale


def _ranks(values: jax.Array) -> jax.Array:
    """0 for the largest along the last axis. Of equals, the first wins."""
    index, mine, other = jnp.arange(values.shape[-1]), values[..., :, None], values[..., None, :]
    return ((other > mine) | ((other == mine) & (index < index[:, None]))).sum(-1)


def _within_best_groups(groups: Groups, merit: jax.Array) -> jax.Array:
    grouped = merit.reshape(len(merit), groups.count, -1)
    group_merit = jnp.where(_ranks(grouped) < groups.score_top, grouped, 0).sum(-1)
    return jnp.where(_ranks(group_merit)[..., None] < groups.keep, grouped, -jnp.inf).reshape(merit.shape)
