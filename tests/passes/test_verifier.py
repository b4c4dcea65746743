from dataclasses import replace

import pytest

import compiler
from compiler import passes
from compiler.ir.graph import Node
from compiler.ir.types import Tensor
from compiler.ir.verify import VerificationError
from compiler.ops.attend import Attend
from compiler.ops.linear import Linear


def with_nodes(change):
    """A faulty pass, which changes the list of the first layer's nodes."""

    def faulty(graph):
        first, (path, block), *rest = graph.blocks
        return replace(graph, blocks=(first, (path, replace(block, nodes=tuple(change(list(block.nodes))))), *rest))

    return faulty


def with_node(name, change):
    return with_nodes(lambda nodes: [change(node) if node.name == name else node for node in nodes])


def stale_cache(nodes):
    state = next(node for node in nodes if node.kind == "RotateAndStore").inputs[1]
    return [replace(node, inputs=(node.inputs[0], state)) if isinstance(node.op, Attend) else node for node in nodes]


def unused_node(nodes):
    return [*nodes, Node.make("spare", Linear(), nodes[1].inputs, nodes[1].weights)]


@pytest.mark.parametrize(
    ("faulty", "message"),
    [
        (with_nodes(lambda nodes: nodes[::-1]), "is used before it is defined"),
        (with_nodes(lambda nodes: [nodes[0], *nodes]), "attention_norm is defined twice"),
        (with_nodes(stale_cache), "reads state that was overwritten"),
        (with_nodes(unused_node), "nothing uses spare"),
        (with_node("attention/qkv", lambda node: replace(node, op=Linear((128,)))), "breaks its shape rule"),
        (
            with_node(
                "attention/out", lambda node: replace(node, inputs=(replace(node.inputs[0], type=Tensor((8,))),))
            ),
            r"is used as float32\[8\], which it is not",
        ),
        (lambda graph: replace(graph, blocks=graph.blocks[:1] + graph.blocks[2:]), "layers.1 does not take what"),
    ],
)
def test_a_faulty_pass_is_named(monkeypatch, faulty, message):
    monkeypatch.setitem(passes.PASSES, "faulty", faulty)
    with pytest.raises(VerificationError, match=f"after `faulty`.*{message}"):
        compiler.lower("gpt-oss-20b")
