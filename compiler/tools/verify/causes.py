"""The likely causes of a departure, from the pattern of its errors and the primitives that may hold it."""

import itertools

import numpy as np

from compiler.ops.activation import Activate
from compiler.ops.attend import Attend
from compiler.ops.causal_conv import CausalConv
from compiler.ops.elementwise import Elementwise
from compiler.ops.embed import Embed
from compiler.ops.experts import Experts
from compiler.ops.linear_attention import LinearAttention
from compiler.ops.norm import Normalize
from compiler.ops.rope import Rotate
from compiler.ops.route import Route
from compiler.ops.select_keys import SelectKeys
from compiler.tools.verify.distance import token_factors
from compiler.tools.verify.locate import Departure

_AT_ANY_TOKEN = {
    Embed: "the scheme names another table than transformers reads, or its rows start at an offset",
    Normalize: "a norm's `weight_offset`, `eps` or `bias`, or `rms_norm` in place of `layer_norm`",
    Activate: "the activation: its `kind`, `alpha`, `clamp` or `up_offset`",
    Route: "the routing rule: `score`, `top_k`, `renormalize`, `scale`, `selection_bias` or `groups`",
    Experts: "the experts' activation, or the order of their gate and up tensors",
    Attend: "attention's `sinks`, `value_scale` or `clamp`",
    CausalConv: "the convolution: the order of its taps, or its bias",
    LinearAttention: "the scale of the queries, or `beta`",
    Elementwise: "a constant, a gate or another elementwise function",
}
# The first token attends to itself alone, at an angle of zero, and finds every state empty.
_AFTER_THE_FIRST_TOKEN = {
    Rotate: "the rope: `theta`, `pairs`, `dims` or its scaling",
    Attend: "attention's `scale`, `soft_cap` or `qk_norm`, or whether this layer has a rope at all",
    CausalConv: "the convolution: the order of its taps",
    LinearAttention: "the state's decay, or the delta rule",
}


def likely_causes(departure: Departure) -> list[str]:
    """The likeliest first."""
    if not np.isfinite(departure.ours).all():
        return ["the spec's values are NaN or infinite: look for a division, `log`, `sqrt` or `exp` out of its range"]
    causes = _by_factor(departure) or _by_position(departure) or _at_any_token(departure)
    causes = _swapped_tensors(departure) + causes
    earlier = [f"`{name}`, which an earlier block shares, and which is not compared there" for name in departure.shared]
    return causes + earlier


def _swapped_tensors(departure: Departure) -> list[str]:
    """Two lines, each of which equals the module that is named like the other, as `k` and `v_proj` are."""
    stems = {line: name.rpartition(".")[2].partition("_")[0] for line, name in departure.lines.items() if name}
    return [
        f"the scheme swaps the tensors of {first} and {second}"
        for first, second in itertools.combinations(stems, 2)
        if stems[first] == second and stems[second] == first
    ]


def _by_factor(departure: Departure) -> list[str]:
    factors = token_factors(departure.ours, departure.theirs, departure.tolerance)
    if factors is None:
        return []
    kinds = {type(node.op) for node in departure.suspects}
    if np.allclose(factors, factors[0], rtol=departure.tolerance, atol=0):
        return [f"a `scale` that is missing or wrong: transformers' result is {factors.mean():.5g} times the spec's"]
    causes = {Normalize: "the norm's `eps`", Route: "the router's `renormalize`"}
    found = [cause for kind, cause in causes.items() if kind in kinds] or ["a missing gate, or a norm without weights"]
    return [f"{cause}: each token's result is off by a factor of its own" for cause in found]


def _by_position(departure: Departure) -> list[str]:
    wrong = departure.wrong_positions
    if wrong[0] == 0:
        return []
    first = int(wrong[0])
    kinds = {type(node.op) for node in departure.suspects}
    causes = []
    if Attend in kinds and first > 1:
        causes.append(
            f"`window` or `chunk`: the first {first} tokens agree, as if only one side had a limit of {first}"
        )
    if SelectKeys in kinds:
        causes.append("the selection of keys, or a tie among their scores, which transformers breaks arbitrarily")
    causes += [cause for kind, cause in _AFTER_THE_FIRST_TOKEN.items() if kind in kinds]
    if Route in kinds:
        causes.append("the choice of experts: `selection_bias` or `groups`")
        if len(wrong) == 1:
            causes.append("no mistake, but a near tie between two experts at one token; try another `--seed`")
    return causes


def _at_any_token(departure: Departure) -> list[str]:
    if not departure.ops:
        place = f"after `{departure.last_confirmed}`" if departure.last_confirmed else "at the start of the block"
        causes = [f"a missing op {place}, such as a norm, a `scale` or a `soft_cap`"]
        if departure.first_unconfirmed:
            causes.append(f"`{departure.first_unconfirmed}`, if no module of transformers shows its input")
        return [*causes, "the wiring: what `residual` and `sum` enclose"]
    kinds = dict.fromkeys(type(node.op) for node in departure.suspects)
    causes = [_AT_ANY_TOKEN[kind] for kind in kinds if kind in _AT_ANY_TOKEN]
    if any(node.roles for node in departure.suspects):
        causes.append("the scheme: tensors that are swapped, transposed or split in another way")
    return [*causes, "the wiring: transformers gives this op another input, or has another op before or after it"]
