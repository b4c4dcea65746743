"""Passes that make fewer and larger matmuls."""

from dataclasses import replace

from compiler.graph import ir
from compiler.graph.ir import Block, Node
from compiler.graph.rewrite import producers, splice
from compiler.ir.weights import Parameter, Weight


def fuse_activations(block: Block) -> Block:
    """An MLP's gate, up and activation become one matmul, whose rows interleave gate and up."""
    for node in block:
        if not isinstance(node.op, ir.Activate):
            continue
        parts = producers(block, node)
        if len(parts) == 1 or node.width % 8 == 0:
            weights = _joined(parts, interleaved=len(parts) == 2)
            fused = replace(node, op=ir.Linear(node.op.activation), inputs=parts[0].inputs, weights=weights)
            block = splice(block, [*parts, node], [fused])
    return block


def merge_projections(block: Block) -> Block:
    """An op's projections of one value, such as Q, K and V, become one matmul and slices of it."""
    siblings: dict[object, list[Node]] = {}
    for node in block:
        if node.op == ir.Linear():
            storage = dict(node.weights)["weight"].format
            siblings.setdefault((node.owner, node.inputs, node.precision, storage), []).append(node)
    for parts in siblings.values():
        if len(parts) > 1:
            name = f"{parts[0].owner}/{''.join(part.name.partition('/')[2] for part in parts)}"
            merged = replace(parts[0], name=name, width=sum(part.width for part in parts), weights=_joined(parts))
            slices = [
                Node(part.name, ir.Slice(sum(p.width for p in parts[:index])), (name,), part.width, part.precision)
                for index, part in enumerate(parts)
            ]
            block = splice(block, parts, [merged, *slices])
    return block


def _joined(linears: list[Node], *, interleaved: bool = False) -> tuple[tuple[str, Weight], ...]:
    weights = [dict(node.weights) for node in linears]
    joined = {"weight": Weight(tuple(each["weight"].sources[0] for each in weights), interleaved=interleaved)}
    if any("bias" in each for each in weights):
        biases = tuple(
            each["bias"].sources[0] if "bias" in each else Parameter(None, (node.width,))
            for each, node in zip(weights, linears, strict=True)
        )
        joined["bias"] = Weight(biases, "float32", interleaved=interleaved)
    return tuple(joined.items())
