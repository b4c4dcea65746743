"""The learned parameters that a spec implies. Every matrix is `[out, in]`, or `[expert, out, in]`."""

from compiler.ir.weights import Init, Parameter, Shape
from compiler.spec.ops import Attention, Embedding, LearnedPositions, LmHead, Mlp, Moe, Norm, Op
from compiler.spec.tree import Spec


def parameters(spec: Spec) -> dict[str, Parameter]:
    """By full path."""
    tied = any(isinstance(use.op, LmHead) and use.op.tied for use in spec.uses())
    found = {}
    for use in spec.uses():
        op = use.op
        for name, shape in _owned_by(op, spec).items():
            init = Init(0.0, shape[-1] ** -0.5, name in ("out.weight", "down.weight"))
            if name.endswith("bias"):
                init = Init(0.0, 0.02)
            elif len(shape) == 1:
                norm = op.qk_norm if isinstance(op, Attention) and name != "sinks" else op
                init = Init(1.0 - getattr(norm, "weight_offset", 0.0), 0.1)
            elif isinstance(op, Embedding):
                init = Init(0.0, spec.hidden**-0.5 if tied else 1.0)
            line = name.partition(".")[0]
            heads = (
                {"q": op.heads, "k": op.key_heads, "v": op.key_heads}.get(line) if isinstance(op, Attention) else None
            )
            experts = isinstance(op, Moe) and line != "router"
            found[f"{use.path}.{name}"] = Parameter(f"{use.path}.{name}", shape, init, experts, heads)
    return found


def parameter_shapes(spec: Spec) -> dict[str, Shape]:
    """Shapes by full path, such as `layers.7.attention.q.weight`."""
    return {f"{use.path}.{name}": shape for use in spec.uses() for name, shape in _owned_by(use.op, spec).items()}


def _owned_by(op: Op, spec: Spec) -> dict[str, Shape]:
    match op:
        case Embedding():
            return {"weight": (spec.vocab, spec.hidden)}
        case LearnedPositions():
            return {"weight": (spec.context, spec.hidden)}
        case Norm():
            return _affine("", (spec.hidden,), op.bias)
        case Attention():
            return _attention(op, spec.hidden)
        case Mlp():
            return _feed_forward(op, (), spec.hidden)
        case Moe():
            router = _affine("router.", (op.experts, spec.hidden), op.router.bias)
            if op.router.selection_bias:
                router["router.selection_bias"] = (op.experts,)
            return router | _feed_forward(op, (op.experts,), spec.hidden)
        case LmHead():
            head = _affine("", (spec.vocab, spec.hidden), op.bias)
            if op.tied:
                del head["weight"]
            return head
        case _:
            return {}


def _affine(prefix: str, weight: Shape, bias: bool) -> dict[str, Shape]:
    return {f"{prefix}weight": weight} | ({f"{prefix}bias": weight[:-1] or weight} if bias else {})


def _attention(op: Attention, hidden: int) -> dict[str, Shape]:
    q, k, v = op.heads * op.head_dim, op.key_heads * op.head_dim, op.key_heads * op.value_size
    shapes = (
        _affine("q.", (q, hidden), op.has_bias("q"))
        | _affine("k.", (k, hidden), op.has_bias("k"))
        | _affine("v.", (v, hidden), op.has_bias("v"))
        | _affine("out.", (hidden, op.heads * op.value_size), op.has_bias("out"))
    )
    if norm := op.qk_norm:
        for prefix, width in (("q_norm.", q), ("k_norm.", k)):
            shapes |= _affine(prefix, (op.head_dim if norm.over == "head" else width,), norm.bias)
    if op.sinks:
        shapes["sinks"] = (op.heads,)
    return shapes


def _feed_forward(op: Mlp | Moe, experts: Shape, hidden: int) -> dict[str, Shape]:
    gate = _affine("gate.", (*experts, op.width, hidden), op.bias) if op.activation.gated else {}
    up = _affine("up.", (*experts, op.width, hidden), op.bias)
    return gate | up | _affine("down.", (*experts, hidden, op.width), op.bias)
