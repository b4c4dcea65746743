import numpy as np
import pytest

import compiler
from compiler import passes
from tests.reference import distance

SPEC = """
version: 1
hidden: 48
vocab: 50
context: 64
ops:
  norm: {op: layer_norm, bias: true}
  final_norm: {op: rms_norm}
  attention: {op: attention, heads: 4, kv_heads: 2, head_dim: 16, bias: [q, v], rope: {dims: 8, pairs: adjacent}}
  normed: {op: attention, heads: 2, kv_heads: 1, head_dim: 24, qk_norm: {weight_offset: 1}, rope: {dims: 16}}
  gated: {op: mlp, width: 24, bias: true, activation: {kind: swiglu, clamp: 0.5}}
  odd: {op: mlp, width: 21, activation: geglu}
  plain: {op: mlp, width: 20, activation: relu2}
layer_types:
  parallel: [residual: [norm, sum: [[attention], [gated], [odd], [plain]]]]
  serial: [residual: [norm, normed], residual: [final_norm, gated]]
input: [{op: embedding}]
layers: [serial, parallel, parallel]
output: [final_norm, {op: lm_head}]
"""


@pytest.fixture
def spec(tmp_path):
    (tmp_path / "spec.yaml").write_text(SPEC)
    return tmp_path / "spec.yaml"


def test_projections_of_one_op_become_one_matmul(spec):
    graph = compiler.lower(spec, kernels="xla").graph
    first, second = (dict(graph.blocks)[f"layers.{index}"] for index in (1, 2))
    matmuls = [node.name for node in first if node.kind == "Linear"]
    assert matmuls == [
        *("attention/qkv", "attention/out", "gated/activated", "gated/down"),
        *("odd/gate_up", "odd/down", "plain/activated", "plain/down"),
    ]
    assert [node.name for node in first] == [node.name for node in second][:-1]


def test_a_layer_of_gpt_oss_is_eight_nodes_and_traced_once_for_each_type():
    graph = compiler.lower("gpt-oss-20b", kernels="pallas").graph
    assert [(node.kind, node.on_kernel) for node in dict(graph.blocks)["layers.3"]] == [
        (name, True)
        for name in ["AddNormalize", "Linear", "RotateAndStore", "Attend", "Linear", "AddNormalize", "Route", "Experts"]
    ]
    assert "layers.1, layers.3, layers.5" in str(graph)


@pytest.mark.parametrize("name", [name for name in passes.PASSES if name != "keep_sampled_rows"])
def test_a_pass_keeps_the_result(spec, name, monkeypatch):
    def logits():
        return compiler.compile(spec, "random", dtype="float32", kernels="xla").logits(np.arange(20))

    with_pass = logits()
    monkeypatch.setitem(passes.PASSES, name, lambda graph: graph)
    assert distance(logits(), with_pass) < 1e-5
