"""Every public name of the first release still exists. Add to these lists, but never take from them."""

import inspect
from operator import attrgetter

import pytest
import typer

import compiler
import pallas_kernels
from compiler.cli import app

SPEC = """
version: 1
hidden: 64
vocab: 64
context: 64
ops: {attention: {op: attention, heads: 2, head_dim: 32}}
layer_types: {only: [residual: [attention]]}
input: [{op: embedding}]
layers: [only]
output: [{op: lm_head}]
"""
ERRORS = "CapabilityError CheckpointError RequestError SpecError"
NAMES = f"{ERRORS} Error Completion Model Piece Program Sampling compare compile explain lower"
OPTIONS = {
    "dtype": "float32",
    "kv_dtype": "float32",
    "context": 32,
    "max_sequences": 1,
    "step_tokens": 16,
    "page_size": 16,
    "kv_pages": 4,
    "prefix_cache": True,
    "kernels": "xla",
    "mesh": {"tensor": 1},
}
POSITIONAL = {
    "compile": "spec weights",
    "lower": "spec",
    "explain": "spec device",
    "compare": "before after",
    "Sampling": "max_tokens temperature top_k top_p min_p repetition_penalty seed stop ignore_eos logprobs",
    "Completion": "text tokens logprobs finish_reason cached_tokens reasoning",
    "Piece": "text tokens reasoning",
    "Model.generate": "self prompts sampling",
    "Model.chat": "self messages sampling",
    "Model.stream": "self prompt sampling",
    "Model.logits": "self prompt",
    "Model.layer_outputs": "self prompt",
    "Model.warm_up": "self",
    "Model.profile": "self folder",
    "Model.stats": "self",
    "Program.new_kv": "self",
    "Program.batch": "self tokens starts",
    "Program.step": "self weights kv batch",
}
KV_WRITES = {
    "reshape_and_cache": "key value key_cache value_cache slot_mapping",
    "store_decode": "key value key_cache value_cache block_tables token_counts",
    "kv_cache_update": "key_cache value_cache key value position",
}
STATS = """pages pages_in_use pages_cached rings_in_use checkpoints kv_bytes weight_bytes compilations experts_per_layer
    steps preemptions prefix_hits cached_tokens checkpoint_restores replays"""
EXPLAINED = """spec device mesh parameters weight_bytes device_weight_bytes kv_bytes device_bytes device_capacity_bytes
    kv_bytes_per_token cache_groups batch length sequences_that_fit max_sequences least_decode_seconds
    least_prefill_seconds decode_exchange_bytes prefill_exchange_bytes passes nodes"""
PASSES = """shard fuse_activations merge_projections fuse_rotation_and_store keep_sampled_rows move_sums_to_their_norms
    fuse_sums_and_norms"""
COMPILING = "--weights --dtype --kv-dtype --context --kv-pages --kernels --mesh"
SAMPLING = "--max-tokens --temperature --top-k --top-p --min-p --repetition-penalty --seed --stop"
FLAGS = {
    "generate": f"{COMPILING} {SAMPLING} --ids --ignore-eos",
    "chat": f"{COMPILING} {SAMPLING} --system --template-arg",
    "check": "--weights",
    "import": "--weights",
    "schema": "",
    "bench": f"{COMPILING} --work --json --temperature --top-p",
    "explain": f"{COMPILING} --device --batch --length --max-sequences --after --json --emit",
    "profile": f"{COMPILING} --out --work",
    "compare": "",
}


@pytest.fixture
def spec(tmp_path):
    (path := tmp_path / "spec.yaml").write_text(SPEC)
    return path


def missing(names, present):
    return [name for name in names.split() if name not in present]


def test_names():
    assert missing(NAMES, compiler.__all__) == []
    assert all(issubclass(getattr(compiler, name), compiler.Error) for name in ERRORS.split())


@pytest.mark.parametrize("name", POSITIONAL | KV_WRITES)
def test_arguments_and_fields_keep_their_names_and_order(name):
    function = attrgetter(name)(pallas_kernels if name in KV_WRITES else compiler)
    expected = (POSITIONAL | KV_WRITES)[name].split()
    assert list(inspect.signature(function).parameters)[: len(expected)] == expected


def test_a_model_and_its_program(spec):
    model = compiler.compile(spec, "random", **OPTIONS)
    assert missing("program weights", dir(model)) == []
    assert missing(STATS, model.stats()) == []
    program = compiler.lower(spec, weights="random", **OPTIONS)
    assert missing("spec options graph abstract_weights abstract_kv", dir(program)) == []


def test_an_explanation(spec):
    explanation = compiler.explain(spec, "h100", weights="random", batch=1, length=8, **OPTIONS)
    data = explanation.as_dict()
    assert missing(EXPLAINED, data) == []
    assert missing("window layers bytes_per_token pages", data["cache_groups"][0]) == []
    assert missing("path node op why_xla backend kernel", data["nodes"][0]) == []
    assert missing(PASSES, data["passes"]) == []
    assert all(explanation.graph(after) for after in ("build", *PASSES.split()))
    assert callable(explanation.emit)


@pytest.mark.parametrize("name", FLAGS)
def test_commands_and_flags(name):
    command = typer.main.get_command(app).commands[name]
    assert missing(FLAGS[name], [flag for parameter in command.params for flag in parameter.opts]) == []
