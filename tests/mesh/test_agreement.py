"""Meshes of CPU devices, against transformers' recorded answers and against one device."""

import jax
import numpy as np
import pytest
from typer.testing import CliRunner

import compiler
from compiler.cli import app
from compiler.engine import runner
from tests.hlo import cache_copies
from tests.reference import answers, distance, families, tiny
from tests.reference.agreement import SMALL, assert_agrees
from tests.reference.unpaged import Unpaged
from tests.runtime.checks import assert_exact, assert_idle, greedy, random_tokens
from tests.tiers import slow


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.mark.parametrize(
    ("name", "mesh"),
    [
        slow("llama", {"tensor": 2}),
        slow("gpt2", {"tensor": 4}),  # Tied, transposed and split end to end.
        slow("gpt_neox", {"tensor": 2}),  # Split by head, with parallel branches.
        slow("gemma2", {"tensor": 4}),  # A cap after the head.
        slow("qwen3", {"tensor": 4}),  # A norm for each head.
        slow("olmo2", {"tensor": 4}),  # A norm over all heads, some of them repeated.
        ("gpt_oss", {"tensor": 2, "expert": 4}),
        slow("glm4_moe", {"tensor": 2}),  # Shared experts.
        slow("mimo_v2_flash", {"tensor": 2, "expert": 2}),
        slow("mixtral", {"expert": 2}),
        slow("llama4_text", {"tensor": 2, "expert": 2}),  # Equations: a query temperature, and scaled inputs.
        slow("afmoe", {"tensor": 2}),  # A gate on attention.
        slow("stablelm", {"tensor": 2}),
        slow("opt", {"tensor": 2}),
        slow("glm_moe_dsa", {"tensor": 2}),  # A latent and an indexer on every device, and a shared selection.
    ],
    ids=str,
)
def test_families_agree_with_transformers(name, mesh, tmp_path):
    assert_agrees(compiler.compile(families.write_checkpoint(name, tmp_path), **SMALL, mesh=mesh), name)


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [{"tensor": 6}, {"expert": 8}], ids=str)
def test_mxfp4_experts_agree_with_transformers(tiny_gpt_oss, mesh):
    record, model = answers("gpt_oss"), compiler.compile(tiny_gpt_oss, **SMALL, mesh=mesh)
    assert distance(model.logits(record["tokens"]), record["logits"]) < 2e-4


@pytest.mark.slow
def test_batching_rings_prefixes_and_preemption(tmp_path, monkeypatch):
    """Three blocks of MXFP4 leave the fourth device none, and the vocabulary does not divide either."""
    monkeypatch.setattr(runner, "MULTI_STEP_PLATFORMS", {"cpu"})
    folder = tiny.gpt_oss(layers=2, heads=4, width=96, experts=4, top_k=2, vocab=389).write(tmp_path)
    options = SMALL | {"kv_pages": 20, "max_sequences": 3, "step_tokens": 16}
    model, unpaged = compiler.compile(folder, **options, mesh={"tensor": 4, "expert": 2}), Unpaged(None, folder)
    prompts = [[388, *random_tokens(seed, 18)] for seed in range(3)]
    for _ in range(2):
        for prompt, done in zip(prompts, model.generate(prompts, greedy(12)), strict=True):
            assert_exact(unpaged, prompt, done)
            prompt += done.tokens
    assert model.stats()["preemptions"] and model.stats()["checkpoint_restores"]
    assert 2 <= model.stats()["experts_per_layer"] <= 4
    assert_idle(model)


ODD_SIZES = """
version: 1
hidden: 32
vocab: 50
context: 64
ops:
  attention: {op: attention, heads: 6, kv_heads: 3, head_dim: 8, sinks: true,
    qk_norm: {op: layer_norm, over: projection}}
  mlp: {op: mlp, width: 22, bias: true}
  experts: {op: moe, experts: 2, width: 64, bias: true, format: mxfp4, router: {top_k: 1}}
layer_types:
  only: [residual: [sum: [attention, mlp, experts]]]
input: [{op: embedding}]
layers: [only]
output: [{op: lm_head, bias: true}]
"""


@pytest.fixture
def odd_sizes(tmp_path):
    (tmp_path / "odd.yaml").write_text(ODD_SIZES)
    return tmp_path / "odd.yaml"


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [{"tensor": 3}, {"tensor": 3, "expert": 2}], ids=str)
def test_random_weights_and_the_callers_own_step_do_not_depend_on_the_mesh(odd_sizes, mesh):
    expected = compiler.compile(odd_sizes, "random", **SMALL).logits([49, 0, 17, 33])[-1:]
    model = compiler.compile(odd_sizes, "random", **SMALL, mesh=mesh)
    program, kv = model.program, model.program.new_kv()
    logits, _ = jax.jit(program.step, donate_argnums=1)(model.weights, kv, program.batch([[49, 0, 17, 33]]))
    np.testing.assert_allclose(logits, expected, atol=1e-5)
    assert all(array.is_deleted() for array in jax.tree.leaves(kv))


@pytest.mark.slow
@pytest.mark.parametrize("branch", ["attention, experts", "mlp, experts, {like: experts, as: more}"])
def test_experts_straight_after_a_sharded_op(odd_sizes, branch):
    spec = ODD_SIZES.replace("sum: [attention, mlp, experts]", branch)
    odd_sizes.write_text(spec.replace("[{op: embedding}]", "[{op: embedding}, experts]"))
    one, several = (
        compiler.compile(odd_sizes, "random", **SMALL, mesh=mesh).logits([49, 0, 17, 33])
        for mesh in (None, {"tensor": 3, "expert": 2})
    )
    np.testing.assert_allclose(several, one, atol=1e-5)


@pytest.mark.slow
@pytest.mark.optimised
def test_branches_share_an_exchange_and_the_cache_stays_in_place(odd_sizes):
    program = compiler.lower(odd_sizes, kv_pages=1009, mesh={"tensor": 3})
    assert [node.kind for node in dict(program.graph.blocks)["layers.0"]].count("AllReduce") == 1
    arguments = program.abstract_weights, program.abstract_kv, program.batch([[1, 2, 3]])
    compiled = jax.jit(program.step, donate_argnums=1).lower(*arguments).compile()
    one_head = 2 * 1009 * 16 * 8 * 4
    assert compiled.memory_analysis().alias_size_in_bytes == one_head + program.abstract_kv.tables.size * 4
    assert cache_copies(compiled.as_text(), program) == []


@pytest.mark.slow
def test_a_mesh_starts_at_the_default_device(odd_sizes):
    devices = jax.devices("cpu")
    with jax.default_device(devices[4]):
        model = compiler.compile(odd_sizes, "random", **SMALL, mesh={"expert": 2})
    assert {device for array in model.weights.values() for device in array.devices()} == set(devices[4:6])


@pytest.mark.slow
def test_the_commands_take_a_mesh(odd_sizes, tmp_path):
    def run(command):
        return CliRunner().invoke(app, command, catch_exceptions=False).stdout

    generate = f"generate {odd_sizes} '1 2 3' --ids --weights random --seed 0 --max-tokens 8"
    assert run(f"{generate} --mesh 'tensor=3, expert=2'") == run(generate) != ""
    assert "embedding.sum" in run(f"profile {odd_sizes} --out {tmp_path} --work 1x4+3 --mesh tensor=3")
    with pytest.raises(compiler.CapabilityError, match="as in tensor=2,expert=4, not 'tensor:3'"):
        run(f"{generate} --mesh tensor:3")


@pytest.mark.parametrize(
    ("mesh", "message"),
    [
        ({"tensor": 2}, r"6 heads and 3 KV heads of layers\.0\.attention; the sizes that work are 1, 3, 6$"),
        ({"expert": 3}, r"2 experts of layers\.0\.experts; the sizes that work are 1, 2$"),
        ({"tensor": 6, "expert": 2}, "needs 12 devices, but JAX has 8.*JAX_NUM_CPU_DEVICES=12"),
    ],
)
def test_a_mesh_that_cannot_work_is_refused(odd_sizes, mesh, message):
    with pytest.raises(compiler.CapabilityError, match=message):
        compiler.compile(odd_sizes, "random", mesh=mesh)


def test_an_expert_axis_without_experts_is_reported():
    with pytest.warns(UserWarning, match="no experts"):
        compiler.lower("gemma-3-1b", mesh={"expert": 2})
