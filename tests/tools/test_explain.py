import json
import re
from pathlib import Path

import jax
import pytest
from typer.testing import CliRunner

import compiler
from compiler.cli import app
from compiler.tools.data_sheets import bundled_sheets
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
    assert facts["least_decode_seconds"] == pytest.approx(read / 3.35e12, rel=0.01)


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


@pytest.mark.parametrize(
    "option",
    [
        {"device": "v100"},
        {"device": 3},
        pytest.param({"device": "a" * 5000}, id="long"),
        {"batch": 0},
        {"length": 10**6},
    ],
    ids=str,
)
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
    assert "does not fit" in str(explanation).splitlines()[0]
    assert "Best possible" not in str(explanation)


MANUAL = (Path(__file__).parents[2] / "docs/explain.md").read_text()
OWN_FIGURES = re.search(r"```yaml\n(.*?)```", MANUAL, re.DOTALL)[1]


def test_weights_that_leave_no_room_for_a_step_do_not_fit(tmp_path):
    (path := tmp_path / "gpu.yaml").write_text(OWN_FIGURES.replace("24e9", "19e9"))
    explanation = compiler.explain("qwen3-8b", path)
    facts = explanation.as_dict()
    assert facts["device_bytes"] < facts["device_capacity_bytes"] and not facts["fits"]
    assert facts["why_no_room"] in str(explanation)


def test_a_model_that_does_not_fit_is_not_charged_for_sequences_that_nobody_asked_for():
    facts = compiler.explain("qwen3.8-27b", "rtx-4090").as_dict()
    assert not facts["fits"] and facts["device_bytes"] < 1.05 * facts["device_weight_bytes"]


def test_the_answer_comes_before_the_graph():
    explanation = compiler.explain("qwen3-8b", "RTX 4090")
    facts, text = explanation.as_dict(), str(explanation)
    assert text.startswith("qwen3-8b fits on NVIDIA GeForce RTX 4090.")
    assert text.index("compute capability 9.0") < text.index("Tokens/s") < text.index("layers.0")
    assert all(node["backend"] == "xla" for node in facts["nodes"])
    kv_bytes_per_token = 36 * 2 * 8 * 128 * 2
    for row in facts["capacity"]:
        assert row["sequences"] == pytest.approx(facts["kv_bytes"] / kv_bytes_per_token // row["length"], abs=1)
    assert [row["batch"] for row in facts["best_rates"]][:2] == [1, 8]
    assert facts["best_rates"][-1]["batch"] == facts["sequences_that_fit"]
    weight_bytes = 2 * (8_190_735_360 - 151_936 * 4096)  # All but the embedding table.
    for row in facts["best_rates"]:
        read = weight_bytes + row["batch"] * 1024 * kv_bytes_per_token
        assert row["tokens_per_second"] == pytest.approx(row["batch"] * 1.008e12 / read, rel=0.01)


def test_the_manual_says_which_cards_get_kernels(tiny_gpt_oss):
    rows = re.findall(r"^\| (`.*`) \| (The \[Pallas|XLA alone)", MANUAL, re.MULTILINE)
    promised = {name: "Pallas" in runs_on for names, runs_on in rows for name in re.findall(r"`(.*?)`", names)}
    assert promised.keys() == bundled_sheets().keys()
    for name, gets_kernels in promised.items():
        nodes = compiler.explain(tiny_gpt_oss, name).as_dict()["nodes"]
        assert any(node["backend"] == "pallas" for node in nodes) == gets_kernels, name


def test_kernels_cannot_be_required_of_another_card():
    with pytest.raises(compiler.CapabilityError, match="needs a Hopper GPU"):
        compiler.explain("gpt-oss-20b", "a100", kernels="pallas")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_users_own_figures(tiny_gpt_oss, tmp_path, encoding):
    (path := tmp_path / "my gpu.yaml").write_text(OWN_FIGURES, encoding, newline="\r\n")
    facts = compiler.explain(tiny_gpt_oss, path).as_dict()
    assert facts["device"] == "My GPU"
    assert facts["limits"] == {"bytes_per_second": 600e9, "flops_per_second": 125e12}
    assert 20e9 < facts["device_capacity_bytes"] < 24e9


@pytest.mark.parametrize(
    ("right", "wrong", "named"),
    [
        ("24e9", "24 GB", "memory_bytes"),
        ("24e9", "1e300", "memory_bytes"),
        ("600e9", "0", "bytes_per_second"),
        ("600e9", "600", "bytes_per_second"),
        ("8.6", "86", "compute_capability"),
        ("multiprocessors", "sms", "sms"),
    ],
)
def test_a_wrong_figure_is_named_with_its_line(tmp_path, right, wrong, named):
    (path := tmp_path / "gpu.yaml").write_text(OWN_FIGURES.replace(right, wrong))
    with pytest.raises(compiler.SpecError, match=rf"gpu\.yaml:\d.*{named}"):
        compiler.explain("gpt-oss-20b", path)


def test_emit_for_a_card_without_kernels_writes_stablehlo_and_says_so(tiny_gpt_oss, tmp_path):
    with pytest.warns(UserWarning, match="only StableHLO"):
        [written] = compiler.explain(tiny_gpt_oss, "l40s", kv_pages=8).emit(tmp_path)
    assert "mosaic" not in written.read_text()


@pytest.mark.slow
def test_kernels_fill_the_multiprocessors_that_the_card_has():
    def grids(device):
        program = compiler.explain("gpt-oss-20b", device)._program
        batch = program.batch([[1] * 256])
        text = str(jax.make_jaxpr(program.step)(program.abstract_weights, program.abstract_kv, batch))
        return {int(blocks) for blocks in re.findall(r"grid=\((\d+),\)", text)}

    sxm, pcie = grids("h100"), grids("h100-pcie")  # In one process, so that the second could reuse the first's traces.
    assert 132 in sxm and 114 not in sxm
    assert 114 in pcie and 132 not in pcie
