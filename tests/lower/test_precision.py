"""float16 with large activations, and FP8 pages."""

import jax
import numpy as np
import pytest

import compiler
from tests.reference import PUBLISHED, answers, distance

SPEC = """
version: 1
hidden: 128
vocab: 64
context: 32
ops:
  norm: {op: rms_norm}
  attention: {op: attention, heads: 2, head_dim: 64}
  mlp: {op: mlp, width: 64}
  experts: {op: moe, experts: 8, width: 64, router: {top_k: 8}}
  post: {op: rms_norm}
layer_types: {only: [residual: BRANCH]}
input: [{op: embedding}]
layers: [only]
output: [norm, {op: lm_head}]
"""


@pytest.mark.parametrize(
    ("branch", "large"),
    [
        ("[norm, attention]", "attention.out"),
        ("[norm, mlp, post]", "mlp.down"),
        ("[norm, mlp, post]", "post"),
        ("[norm, experts]", "experts.down"),
    ],
)
@pytest.mark.parametrize(
    "options",
    [
        {"kernels": "xla"},
        pytest.param({"mesh": {"tensor": 2}}, marks=pytest.mark.slow),
        pytest.param({"kernels": "pallas"}, marks=pytest.mark.gpu),
    ],
    ids=["xla", "mesh", "pallas"],
)
def test_what_joins_the_residual_stream_may_pass_the_range_of_float16(branch, large, options, tmp_path):
    (spec := tmp_path / "spec.yaml").write_text(SPEC.replace("BRANCH", branch))

    def logits(**options):
        model = compiler.compile(spec, "random", kv_pages=2, max_sequences=1, step_tokens=8, **options)
        name = f"layers.0.{large}.weight"
        model.weights[name] = model.weights[name] * 500 * 700
        outputs = model.layer_outputs(list(range(8)))
        assert large == "mlp.down" or np.abs(outputs["layers.0"]).max() > 65504
        return outputs["output"]

    with jax.default_device(jax.devices("cpu" if "mesh" in options else None)[0]):
        assert distance(logits(dtype="float16", **options), logits(dtype="float32", kernels="xla")) < 5e-3


@pytest.mark.slow
@pytest.mark.hub
def test_fp8_values_alone_keep_a_model_whose_keys_have_large_offsets():
    record = answers("pythia")

    def error(**options):
        model = compiler.compile(PUBLISHED["pythia"], dtype="float32", kernels="xla", kv_pages=8, **options)
        logits = model.logits(record["tokens"])
        kept, exact = (
            each - each.mean(1, keepdims=True) for each in (logits[:, record["vocab_ids"]], record["logits"])
        )
        return distance(kept, exact)

    with pytest.warns(UserWarning, match="FP8 keys.*value_dtype"):
        assert error(kv_dtype="float8_e4m3fn") > 0.2
    assert error(value_dtype="float8_e4m3fn") < 0.05


def test_fp8_values_alone_save_a_quarter_of_the_cache():
    wide, mixed = (compiler.explain("qwen3-8b", value_dtype=dtype).as_dict() for dtype in (None, "float8_e4m3fn"))
    assert (wide["kv_bytes_per_token"], mixed["kv_bytes_per_token"]) == (36 * 8 * 128 * 4, 36 * 8 * 128 * 3)
    assert {node["backend"] for node in mixed["nodes"] if node["op"] == "Attend"} == {"pallas"}
