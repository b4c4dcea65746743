import functools
import itertools

import pytest

import compiler
from tests.reference import tiny
from tests.reference.unpaged import Unpaged

SPEC = """
version: 1
hidden: 64
vocab: 384
context: 160
ops:
  attention_norm: {op: rms_norm}
  experts_norm: {like: attention_norm}
  final_norm: {like: attention_norm}
  attention:
    op: attention
    heads: 2
    kv_heads: 1
    head_dim: 64
    bias: true
    sinks: true
    rope: {theta: 150000, yarn: {factor: 32, original_context: 4096, truncate: false}}
  narrow: {like: attention, as: attention, window: 3}
  wide: {like: attention, as: attention, window: 10}
  experts:
    op: moe
    experts: 4
    width: 64
    bias: true
    router: {top_k: 2, bias: true}
    activation: {kind: swiglu, alpha: 1.702, clamp: 7, up_offset: 1}
layer_types:
  narrow: [residual: [attention_norm, narrow], residual: [experts_norm, experts]]
  full: [residual: [attention_norm, attention], residual: [experts_norm, experts]]
  wide: [residual: [attention_norm, wide], residual: [experts_norm, experts]]
input: [{op: embedding}]
layers: [wide, full, narrow]
output: [final_norm, {op: lm_head}]
checkpoint: gpt-oss
"""


@pytest.fixture(scope="session")
def windowed(tmp_path_factory):
    """The spec and weights of a tiny MoE model with two different windows."""
    folder = tmp_path_factory.mktemp("windowed")
    tiny.gpt_oss(hidden=64, width=64, heads=2, kv_heads=1, layers=3, experts=4, dense=True).write(folder)
    (folder / "spec.yaml").write_text(SPEC)
    return folder / "spec.yaml", folder


@pytest.fixture(scope="session")
def dense(tmp_path_factory):
    """The same with an MLP in place of the experts, and wide enough for every kernel."""
    folder = tmp_path_factory.mktemp("dense")
    checkpoint = tiny.gpt_oss(hidden=128, width=64, heads=2, kv_heads=1, layers=3, experts=1)
    tensors = {name: tensor for shard in checkpoint.shards for name, tensor in shard.items() if ".mlp." not in name}
    for layer, part in itertools.product(range(3), ("gate", "up", "down")):
        tensors |= tiny.linear(f"model.layers.{layer}.mlp.{part}_proj", 128, 128)
    tiny.Checkpoint(checkpoint.config, [tensors]).write(folder)
    spec = SPEC.replace("hidden: 64", "hidden: 128").replace("experts_norm, experts", "experts_norm, mlp")
    (folder / "spec.yaml").write_text(spec.replace("ops:", "ops:\n  mlp: {op: mlp, width: 128, bias: true}"))
    return folder / "spec.yaml", folder


@pytest.fixture(scope="session")
def unpaged(windowed):
    return Unpaged(*windowed)


@pytest.fixture(scope="session")
def compiled(windowed):
    """Compiles that model, once for each set of options."""
    defaults = {"dtype": "float32", "kernels": "xla", "page_size": 4, "step_tokens": 32, "max_sequences": 4}
    return functools.cache(lambda **options: compiler.compile(*windowed, **defaults | options))


@pytest.fixture
def model(compiled):
    return compiled()
