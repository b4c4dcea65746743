import numpy as np
import pytest

import compiler
from compiler.graph import passes
from tests.reference import distance

SPEC = """
version: 1
hidden: 48
vocab: 50
context: 64
ops:
  norm: {op: layer_norm, bias: true}
  final_norm: {op: rms_norm}
  attention: {op: attention, heads: 4, kv_heads: 2, head_dim: 16, value_dim: 8, bias: [q, v], rope: {dims: 8}}
  gated: {op: mlp, width: 24, bias: true, activation: {kind: swiglu, clamp: 0.5}}
  odd: {op: mlp, width: 21, activation: geglu}
  plain: {op: mlp, width: 20, activation: relu2}
layer_types:
  parallel: [residual: [norm, sum: [[attention], [gated], [odd], [plain]]]]
input: [{op: embedding}]
layers: [parallel, parallel]
output: [final_norm, {op: lm_head}]
"""


@pytest.fixture
def spec(tmp_path):
    (tmp_path / "spec.yaml").write_text(SPEC)
    return tmp_path / "spec.yaml"


def test_projections_of_one_op_become_one_matmul(spec):
    graph = compiler.lower(spec, kernels="xla").graph
    _, (_, first), (_, second), _ = graph.blocks
    matmuls = [node.name for node in first if type(node.op).__name__ == "Linear"]
    assert matmuls == [
        *("attention/qkv", "attention/out", "gated/activation", "gated/down"),
        *("odd/gateup", "odd/down", "plain/activation", "plain/down"),
    ]
    assert first == second
    assert "layers.0, layers.1:" in str(graph)


@pytest.mark.parametrize("name", ["fuse_activations", "merge_projections"])
def test_a_pass_keeps_the_result(spec, name, monkeypatch):
    def logits():
        return compiler.compile(spec, "random", dtype="float32", kernels="xla").logits(np.arange(20))

    with_pass = logits()
    monkeypatch.setitem(passes.PASSES, name, lambda graph: graph)
    assert distance(logits(), with_pass) < 1e-5
