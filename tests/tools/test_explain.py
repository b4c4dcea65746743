import json

import pytest
from typer.testing import CliRunner

import compiler
from compiler.cli import app
from tests.h100 import needs_cuda_compiler


def test_gpt_oss_20b_on_an_h100():
    facts = json.loads(CliRunner().invoke(app, "explain gpt-oss-20b --device h100 --length 8192 --json").stdout)
    assert facts["parameters"] == 20_914_757_184
    assert facts["weight_bytes"] == 13_761_264_768  # The total in the published checkpoint's index.
    assert facts["kv_bytes_per_token"] == 12 * 2 * 8 * 64 * 2
    assert [(group["window"], group["layers"]) for group in facts["cache_groups"]] == [(None, 12), (128, 12)]
    assert facts["sequences_that_fit"] == facts["cache_groups"][0]["pages"] * 16 // 8192 < 512
    # Attention and the head in bfloat16, four experts a layer at 4.25 bits, and the keys in view.
    read = 2 * (24 * 2880 * 9216 + 2880 * 201088) + 24 * 4 * 3 * 2880**2 * 17 / 32 + 24576 * (8192 + 128)
    assert facts["least_decode_seconds"] == pytest.approx(read / 3.1e12, rel=0.01)


def test_it_says_why_a_node_has_no_kernel():
    explanation = compiler.explain("gpt-oss-20b", page_size=4)
    attention = next(node for node in explanation.as_dict()["nodes"] if node["op"] == "Attend")
    assert (attention["path"], attention["backend"]) == ("layers.0.attention", "xla")
    assert "page_size" in attention["why_xla"]
    assert attention["why_xla"] in str(explanation)


def test_the_graph_after_a_pass():
    explanation = compiler.explain("gpt-oss-20b")
    assert "attention/q: model[64, 64] = Linear(" in explanation.graph("build")
    assert "attention/qkv: model[80, 64] = Linear(" in explanation.graph("fuse_rotation_and_store")
    with pytest.raises(compiler.CapabilityError, match="merge_projections"):
        explanation.graph("merge")


@pytest.mark.parametrize("option", [{"device": "a100"}, {"batch": 0}, {"length": 10**6}], ids=str)
def test_a_bad_option_is_named(option):
    with pytest.raises(compiler.CapabilityError, match=next(iter(option))):
        compiler.explain("gpt-oss-20b", **option)


@pytest.mark.slow
@needs_cuda_compiler
def test_emit_writes_three_levels(tiny_gpt_oss, tmp_path):
    files = {path.name: path.read_text() for path in compiler.explain(tiny_gpt_oss, kv_pages=8).emit(tmp_path)}
    assert "stablehlo.custom_call" in files["step.stablehlo.mlir"]
    assert "layers.3/jit(_run_block)/experts" in files["step.hlo"]
    assert any("wgmma" in text for name, text in files.items() if name.startswith("decode_attention"))


@pytest.mark.parametrize(("spec", "options"), [("mixtral-8x7b", {}), ("gpt-oss-20b", {"kv_pages": 10**6})])
def test_what_does_not_fit_is_explained_as_such(spec, options):
    explanation = compiler.explain(spec, **options)
    assert explanation.as_dict()["sequences_that_fit"] == 0
    assert "does not fit" in str(explanation)
