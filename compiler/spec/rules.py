"""What an op's fields must satisfy together, beyond their types."""

from collections.abc import Iterator

from compiler.spec.ops import Activation, Attention, Mlp, Moe, Op, Rope

type Breach = tuple[str, str]
"""The dotted path of the field at fault, and the message."""

MXFP4_BLOCK = 32
# An angle is a position, below 2**31, over a rope's factor. It must fit in float32.
_LEAST_ROPE_FACTOR = 1e-28
# YaRN divides by the logarithm of theta.
_LEAST_YARN_THETA = 1.000001


def breaches(op: Op, hidden: int | None) -> Iterator[Breach]:
    """`hidden` is None where the spec's own value is faulty."""
    match op:
        case Attention():
            if op.heads % op.key_heads:
                yield "kv_heads", f"`kv_heads` ({op.kv_heads}) must divide `heads` ({op.heads})"
            if op.rope:
                yield from _rope(op.rope, op.head_dim)
        case Mlp():
            yield from _activation(op.activation)
        case Moe():
            yield from _activation(op.activation)
            yield from _routing(op)
            for name, size in (("width", op.width), ("hidden", hidden)):
                if op.format == "mxfp4" and size and size % MXFP4_BLOCK:
                    yield "format", f"mxfp4 needs `{name}` ({size}) to be a multiple of 32; change it, or use `dense`"


def _rope(rope: Rope, head_dim: int) -> Iterator[Breach]:
    dims = rope.dims or head_dim
    if dims % 2 or dims > head_dim:
        yield (
            "rope.dims",
            f"{dims} dimensions cannot rotate; set `dims` to an even number up to `head_dim` ({head_dim})",
        )
    if rope.theta <= 1:
        yield "rope.theta", f"`theta` must be greater than 1, not {rope.theta:g}"
    elif rope.yarn and rope.theta < _LEAST_YARN_THETA:
        yield "rope.theta", f"`theta` must be at least {_LEAST_YARN_THETA} under `yarn`, not {rope.theta}"
    for field, factor in _rope_factors(rope):
        if factor < _LEAST_ROPE_FACTOR:
            yield field, f"a factor of {factor:g} makes the angles overflow; it must be at least {_LEAST_ROPE_FACTOR:g}"
    kinds = [kind for kind in ("linear", "llama3", "yarn", "longrope") if getattr(rope, kind)]
    if len(kinds) > 1:
        yield f"rope.{kinds[1]}", f"a rope takes one kind of scaling; keep `{kinds[0]}` or `{kinds[1]}`"
    if rope.llama3 and rope.llama3.high_freq_factor <= rope.llama3.low_freq_factor:
        yield "rope.llama3.high_freq_factor", "`high_freq_factor` must be greater than `low_freq_factor`"
    if rope.yarn and rope.yarn.beta_fast < rope.yarn.beta_slow:
        yield "rope.yarn.beta_fast", "`beta_fast` must be at least `beta_slow`; are they swapped?"
    for name in ("short_factors", "long_factors") if rope.longrope else ():
        if (count := len(getattr(rope.longrope, name))) != dims // 2:
            yield f"rope.longrope.{name}", f"`{name}` needs {dims // 2} values, one per rotated pair, not {count}"


def _rope_factors(rope: Rope) -> Iterator[tuple[str, float]]:
    for kind, scaling in (("linear", rope.linear), ("llama3", rope.llama3), ("yarn", rope.yarn)):
        if scaling:
            yield f"rope.{kind}.factor", scaling.factor
    if rope.longrope:
        yield "rope.longrope.short_factors", min(rope.longrope.short_factors, default=1)
        yield "rope.longrope.long_factors", min(rope.longrope.long_factors, default=1)


def _activation(activation: Activation) -> Iterator[Breach]:
    if activation.alpha != 1 and activation.function != "silu":
        yield "activation.alpha", f"`alpha` has no effect on `{activation.kind}`; remove it, or use `silu` or `swiglu`"
    if activation.up_offset and not activation.gated:
        yield (
            "activation.up_offset",
            f"`up_offset` has no effect on `{activation.kind}`; remove it, or use a gated kind",
        )


def _routing(op: Moe) -> Iterator[Breach]:
    top_k, groups = op.router.top_k, op.router.groups
    if top_k > op.experts:
        yield "router.top_k", f"`top_k` ({top_k}) must be at most `experts` ({op.experts})"
    if groups is None:
        return
    size, remainder = divmod(op.experts, groups.count)
    if remainder:
        yield "router.groups.count", f"`count` ({groups.count}) must divide `experts` ({op.experts})"
    elif groups.keep > groups.count:
        yield "router.groups.keep", f"`keep` ({groups.keep}) must be at most `count` ({groups.count})"
    elif groups.keep * size < top_k:
        yield "router.groups.keep", f"the kept groups hold {groups.keep * size} experts, fewer than `top_k` ({top_k})"
    elif groups.score_top > size:
        yield "router.groups.score_top", f"`score_top` ({groups.score_top}) must be at most a group's size ({size})"
