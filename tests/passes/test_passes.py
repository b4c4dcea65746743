from pathlib import Path

import pytest

import compiler
from compiler.spec.bundled import bundled
from tests.test_docs import examples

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
layers: [serial, parallel, parallel, serial]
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
    assert [node.name for node in first] == [node.name for node in second]


def test_a_parallel_last_layer_keeps_its_fused_norm(spec):
    spec.write_text(SPEC.replace("parallel, serial]", "parallel]"))
    last = dict(compiler.lower(spec, kernels="xla").graph.blocks)["layers.2"]
    assert last.nodes[0].kind == "AddNormalize"
    assert last.nodes[0].results[1] in next(node for node in last if node.kind == "KeepSampled").inputs


def test_a_layer_of_gpt_oss_is_eight_nodes_and_traced_once_for_each_type():
    graph = compiler.lower("gpt-oss-20b", kernels="pallas").graph
    assert [(node.kind, node.on_kernel) for node in dict(graph.blocks)["layers.3"]] == [
        (name, True)
        for name in ["AddNormalize", "Linear", "RotateAndStore", "Attend", "Linear", "AddNormalize", "Route", "Experts"]
    ]
    assert "layers.1, layers.3, layers.5" in str(graph)


def test_gemmas_norm_of_the_values_is_fused_and_its_narrow_matmuls_split():
    layer = dict(compiler.lower("gemma-4-26b-a4b", kernels="pallas").graph.blocks)["layers.1"]
    assert [node.op.norm_values for node in layer if node.kind == "RotateAndStore"] == [True]
    assert [node.name for node in layer if node.kind == "Linear" and node.op.sum_is_free] == [
        "attention/out",
        "mlp/down",
    ]


@pytest.mark.parametrize("mesh", [None, {"tensor": 4}, {"tensor": 16}], ids=str)
def test_a_users_equations_get_the_kernels_and_shards_of_the_built_in_ops(mesh):
    def described(source):
        graph = compiler.lower(source, kernels="pallas", mesh=mesh).graph
        nodes = [(path, node.op, node.roles, node.kernel) for path, node in graph.nodes()]
        return nodes, next(iter(graph.states().values())).heads

    assert described(Path(__file__).parents[2] / "benchmarks/qwen3-8b-equations.yaml") == described("qwen3-8b")


def test_a_gate_leaves_attention_sharded_and_a_fused_projection_does_not(tmp_path):
    [example] = examples("equations.md", "yaml")
    (path := tmp_path / "spec.yaml").write_text(example)
    layer = dict(compiler.lower(path, mesh={"tensor": 2}).graph.blocks)["layers.0"]
    assert [node.result.shape for node in layer if node.kind in ("Attend", "AllReduce")] == [(8, 128), (2048,)]

    path.write_text(example.replace("v: linear(x, [kv_heads, head_dim])", "v: split(x, [2, 128], 1792)[0]"))
    with pytest.warns(UserWarning, match=r"layers\.0\.attention\.mixed and 7 more mix heads"):
        compiler.lower(path, mesh={"tensor": 2})


def test_each_bucket_has_its_own_kernels():
    def reasons(batch):
        nodes = compiler.explain("gpt-oss-20b", batch=batch).as_dict()["nodes"]
        return {node["op"]: node["why_xla"] for node in nodes if node["why_xla"]}

    assert reasons(8) == {}
    assert reasons(512).keys() == {"Linear"}
    assert "choose experts and make their tiles" in compiler.explain("gpt-oss-20b", batch=512).graph()


def test_a_router_of_too_many_experts_is_not_claimed_for_a_kernel(tmp_path):
    text = bundled("models")["gpt-oss-20b"].read_text()
    (path := tmp_path / "spec.yaml").write_text(text.replace("experts: 32", "experts: 520"))
    route = next(node for node in compiler.explain(path).as_dict()["nodes"] if node["op"] == "Route")
    assert (route["backend"], route["kernel"]) == ("xla", None)
    assert "up to 512" in route["why_xla"]
