"""The pass that fuses everything between the Q/K/V projection and attention."""

from dataclasses import replace

from compiler.graph import ir
from compiler.graph.ir import Block, Node
from compiler.graph.rewrite import chain_to, producers, splice
from pallas_kernels import qk_norm_rope


def fuse_rotation_and_store(block: Block) -> Block:
    """Slices, per-head RMS norms, rotations and the KV write become one node, where its kernel takes their sizes."""
    for attend in block:
        if not isinstance(attend.op, ir.Attend):
            continue
        last, store = producers(block, attend)
        queries, keys, values = (chain_to(block, node) for node in (last, *producers(block, store)))
        if op := _fused_op(attend.op.cache, queries, keys, values):
            norms = zip(("query_gain", "key_gain"), (*queries[1:-1], *keys[1:-1]), strict=False)
            gains = tuple((role, dict(norm.weights)["weight"]) for role, norm in norms)
            fused = Node(store.name, op, queries[0].inputs, last.width, weights=gains)
            old = [*queries, *keys, *values, store, attend]
            block = splice(block, old, [fused, replace(attend, inputs=(fused.name,))])
    return block


def _fused_op(cache: ir.Cache, queries: list[Node], keys: list[Node], values: list[Node]) -> ir.RotateAndStore | None:
    match [node.op for node in queries], [node.op for node in values]:
        case [ir.Slice(), ir.Rotate() as rotate], [ir.Slice()]:
            eps = 0.0
        case [ir.Slice(), ir.Normalize(norm), ir.Rotate() as rotate], [ir.Slice()]:
            if norm.centered or norm.size != cache.key_dim or "bias" in dict(queries[1].weights):
                return None
            eps = norm.eps
        case _:
            return None
    alike = [node.op for node in queries[1:]] == [node.op for node in keys[1:]] and cache.key_dim == cache.value_dim
    fits = rotate.rope.pairs == "halves" and qk_norm_rope.fits(cache.key_dim, rotate.rope.dims or cache.key_dim)
    return ir.RotateAndStore(cache, rotate, eps) if alike and fits else None
