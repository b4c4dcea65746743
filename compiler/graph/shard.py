"""The pass that turns a model's graph into the graph of one device of a mesh.

Heads, widths, experts and the vocabulary are divided. The residual stream stays whole on every device, so each op
that was divided ends in one exchange.
"""

from collections.abc import Iterator
from dataclasses import replace

from compiler.errors import CapabilityError, warn
from compiler.graph import ir
from compiler.graph.ir import Block, Graph, Node
from compiler.graph.rewrite import chain_to, consumers, named, producers, redirect, splice
from compiler.ir.mesh import AXES, Axis, MeshShape, Shard
from compiler.ir.weights import Parameter
from compiler.spec.rules import MXFP4_BLOCK
from pallas_kernels.matmul.problem import ALIGNMENT

_LEAST_ALIGNED_SHARE = 8 * ALIGNMENT  # Below this, padding for the matmul kernel would waste over an eighth.


def shard(graph: Graph) -> Graph:
    mesh = graph.mesh
    _check(graph)
    graph = graph.map_blocks(lambda block: _merge_exchanges(_shard_block(block, mesh)))
    if mesh.tensor == 1:
        return graph
    *body, (path, output) = graph.blocks
    return replace(graph, blocks=(*body, (path, _shard_head(output, mesh.tensor))))


def _shard_block(block: Block, mesh: MeshShape) -> Block:
    for name in [node.name for node in block]:
        node = named(block, name)  # Sharding the node before it may have redirected its input to an all-reduce.
        match node.op:
            case ir.Experts() if mesh.size > 1:
                block = _shard_experts(block, node, mesh)
            case ir.Attend() as op if mesh.tensor > 1:
                block = _shard_attention(block, node, op, mesh.tensor)
            case ir.Activate() if mesh.tensor > 1:
                width = _share(node.width, mesh.tensor)
                block = _update(block, *(_narrowed(part, width) for part in (*producers(block, node), node)))
                block = _shard_inputs(block, node.name, width)
            case ir.Embed("token") if mesh.tensor > 1:
                rows = _share(_matrix(node).shape[0], mesh.tensor)
                table = replace(_cut(node, "weight", 0, "tensor", rows), op=ir.Embed("token", divided=True))
                block = _summed(block, table, ("tensor",))
    return block


def _shard_attention(block: Block, attend: Node, op: ir.Attend, devices: int) -> Block:
    cache, copies = op.cache, max(1, devices // op.cache.heads)
    own = replace(cache, heads=cache.heads * copies // devices)
    queries, store = producers(block, attend)
    for last, sharing in zip((queries, *producers(block, store)), (1, copies, copies), strict=True):
        width = last.width * sharing // devices
        for node in chain_to(block, last):
            match node.op:
                case ir.Normalize(norm) if norm.size == cache.key_dim:  # Every head has the same weights.
                    node = replace(node, width=width)
                case ir.Normalize(norm):
                    node = replace(_narrowed(node, width, sharing), op=ir.NormalizeAcross(replace(norm, size=width)))
                case _:
                    node = _narrowed(node, width, sharing)
            block = _update(block, node)
    op, width = replace(op, cache=own, heads=op.heads // devices), attend.width // devices
    attend = replace(_cut(attend, "sinks", 0, "tensor", op.heads), op=op, width=width)
    return _shard_inputs(_update(block, replace(store, op=ir.Store(own)), attend), attend.name, width)


def _shard_experts(block: Block, node: Node, mesh: MeshShape) -> Block:
    down = dict(node.weights)["down_weight"]
    experts, hidden, width = down.sources[0].shape
    if mesh.tensor > 1:
        grain = MXFP4_BLOCK if down.format == "mxfp4" else 1
        width = grain * -(-width // (grain * mesh.tensor))
        cuts = ("up_weight", 1, width), ("up_bias", 1, width), ("down_weight", 2, width), ("down_bias", 1, hidden)
        for role, dimension, size in cuts:
            node = _cut(node, role, dimension, "tensor", size)
    if mesh.expert > 1:
        for role, _ in node.weights:
            node = _cut(node, role, 0, "expert", experts // mesh.expert)
        route = producers(block, node)[-1]
        assert isinstance(route.op, ir.Route)
        block = _update(block, replace(route, op=replace(route.op, own=experts // mesh.expert)))
    return _summed(block, node, tuple(axis for axis, size in zip(AXES, mesh, strict=True) if size > 1))


def _shard_head(block: Block, devices: int) -> Block:
    head = [node for node in block if isinstance(node.op, ir.Linear)][-1]
    gather = Node(f"{head.owner}/gather", ir.AllGather(), (head.name,), head.width, head.precision)
    return _follow(block, _narrowed(head, _share(head.width, devices)), gather)


def _shard_inputs(block: Block, value: str, width: int) -> Block:
    """The projection of a divided value gives each device a term. A cut of the whole bias leaves it with the first."""
    [linear] = consumers(block, value)
    linear = _cut(_cut(linear, "weight", 1, "tensor", width), "bias", 0, "tensor", linear.width)
    return _summed(block, linear, ("tensor",))


def _merge_exchanges(block: Block) -> Block:
    """Branches that run side by side, such as shared and routed experts, are added up before they are exchanged."""
    for name in [node.name for node in block if isinstance(node.op, ir.Add)]:
        total = named(block, name)
        terms = [term for term in producers(block, total) if consumers(block, term.name) == [total]]
        match list({term.op for term in terms}):
            case [ir.AllReduce(axes)] if len(terms) == len(total.inputs):
                block = tuple(node for node in block if node not in terms)
                block = _summed(block, replace(total, inputs=tuple(term.inputs[0] for term in terms)), axes)
    return block


def _summed(block: Block, term: Node, axes: tuple[Axis, ...]) -> Block:
    name = f"{term.name}{'_' if '/' in term.name else '/'}sum"
    return _follow(block, term, Node(name, ir.AllReduce(axes), (term.name,), term.width, "wide"))


def _follow(block: Block, node: Node, exchange: Node) -> Block:
    return splice(redirect(block, node.name, exchange.name), [node], [node, exchange])


def _update(block: Block, *nodes: Node) -> Block:
    changed = {node.name: node for node in nodes}
    return tuple(changed.get(node.name, node) for node in block)


def _narrowed(node: Node, width: int, copies: int = 1) -> Node:
    """With this device's `width` of its outputs."""
    for role, _ in node.weights:
        node = _cut(node, role, 0, "tensor", width, copies)
    return replace(node, width=width)


def _cut(node: Node, role: str, dimension: int, axis: Axis, size: int, copies: int = 1) -> Node:
    def part(source: Parameter) -> Parameter:
        shape = *source.shape[:dimension], size, *source.shape[dimension + 1 :]
        return replace(
            source, shape=shape, shards=(*source.shards, Shard(dimension, axis, source.shape[dimension], copies))
        )

    weights = (
        (name, replace(w, sources=tuple(map(part, w.sources))) if name == role else w) for name, w in node.weights
    )
    return replace(node, weights=tuple(weights))


def _matrix(node: Node) -> Parameter:
    return node.weights[0][1].sources[0]


def _share(size: int, devices: int) -> int:
    share = -(-size // devices)
    return share if share < _LEAST_ALIGNED_SHARE else -(-share // ALIGNMENT) * ALIGNMENT


def _check(graph: Graph) -> None:
    """Heads and experts cannot be padded. The sizes that an error offers suit every layer."""
    limits = list(_limits(graph))
    for axis, size in zip(AXES, graph.mesh, strict=True):
        own = [(what, sizes) for limited, what, sizes in limits if limited == axis]
        if misfit := next((what for what, sizes in own if size not in sizes), None):
            fitting = ", ".join(map(str, sorted(set.intersection(*(sizes for _, sizes in own)))))
            raise CapabilityError(f"mesh: {axis}={size} cannot divide {misfit}; the sizes that work are {fitting}")
    if graph.mesh.expert > 1 and all(axis != "expert" for axis, *_ in limits):
        warn("mesh: the spec has no experts, so devices along `expert` repeat each other's work")


def _limits(graph: Graph) -> Iterator[tuple[Axis, str, set[int]]]:
    for path, node in graph.nodes() if graph.mesh.size > 1 else ():
        match node.op:
            case ir.Attend(ir.Cache(kv_heads), heads):
                sizes = {size for size in _divisors(heads) if kv_heads % size == 0 or size % kv_heads == 0}
                yield "tensor", f"the {heads} heads and {kv_heads} KV heads of {path}", sizes
            case ir.Experts():
                experts = _matrix(node).shape[0]
                yield "expert", f"the {experts} experts of {path}", _divisors(experts)


def _divisors(number: int) -> set[int]:
    return {divisor for divisor in range(1, number + 1) if number % divisor == 0}
