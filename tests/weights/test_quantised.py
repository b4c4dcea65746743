"""FP8, int4 and NVFP4 checkpoints, against transformers on the weights that their own libraries dequantise them to."""

import json
import re

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import compiler
from compiler.spec import load_with_notes
from compiler.tools.check import check
from compiler.weights.binding import bind
from compiler.weights.formats import format_of
from compiler.weights.reader import Reader
from compiler.weights.sources import resolve
from tests.reference import families, quantised
from tests.reference.agreement import SMALL, TOLERANCE
from tests.tiers import slow
from tests.weights.saved import parameters_of, quietly, save, tensors_of

EVERY_RUN = """
    compressed_fp8_rows-qwen3_moe compressed_fp8_tensor-llama compressed_fp8_blocks-llama fp8_blocks-deepseek_v3
    modelopt_mixed-qwen3_next modelopt_nvfp4-llama compressed_nvfp4-qwen3_moe awq-phi3 gptq-qwen3_moe gptq_v2-llama
    gptq_desc_act-qwen3_moe compressed_int4-qwen3_moe compressed_int4_zeros_g_idx-llama
"""
"""Each library's way with each format. The other pairs of a scheme and a model run where there is a GPU."""
DOWN = "model.layers.0.mlp.down_proj"


def assert_agrees(case, folder, **options):
    model = compiler.compile(quantised.write_checkpoint(case, folder), **SMALL, **options)
    logits = model.logits(quantised.TOKENS)
    np.testing.assert_allclose(logits, quantised.record_of(case)["logits"], rtol=0, atol=TOLERANCE)
    return model


@pytest.mark.parametrize(
    "case",
    [
        slow(case) if case in EVERY_RUN.split() else pytest.param(case, marks=pytest.mark.gpu)
        for case in quantised.CASES
    ],
)
def test_agrees_with_transformers_and_stays_packed(case, tmp_path):
    model = assert_agrees(case, tmp_path)
    matrices = [name for name in model.weights if re.search(r"\.(q|out|up|down)\.weight$", name)]
    assert matrices
    assert all(model.weights[name].dtype == np.uint32 for name in matrices)


@pytest.mark.parametrize(
    ("case", "mesh"),
    [
        slow("awq-llama", {"tensor": 2}),  # Five groups, so one device has padding.
        pytest.param("compressed_int4-qwen3_moe", {"tensor": 2, "expert": 3}, marks=pytest.mark.gpu),
        pytest.param("gptq_desc_act-qwen3_moe", {"tensor": 2, "expert": 3}, marks=pytest.mark.gpu),
        pytest.param("fp8_blocks-llama", {"tensor": 4}, marks=pytest.mark.gpu),  # A short group, then two of nothing.
        pytest.param("modelopt_nvfp4-llama", {"tensor": 4}, marks=pytest.mark.gpu),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:mesh")
def test_a_mesh_agrees_too(case, mesh, tmp_path):
    with jax.default_device(jax.devices("cpu")[0]):
        assert_agrees(case, tmp_path, mesh=mesh)


def test_shards_that_would_cut_a_group_are_replicated(tmp_path):
    folder = quantised.write_checkpoint("awq-llama", tmp_path)
    halves = compiler.lower(folder, weights=folder, mesh={"tensor": 2}).graph.weights()
    assert halves["layers.0.attention.out.weight"].sources[0].shape == (64, 32)
    with pytest.warns(UserWarning, match="cut through groups of quantised weights"):
        quarters = compiler.lower(folder, weights=folder, mesh={"tensor": 4}).graph.weights()
    assert quarters["layers.0.attention.out.weight"].sources[0].shape == (64, 64)
    assert quarters["layers.0.mlp.down.weight"].sources[0].shape == (64, 64)


def test_reordered_matrices_are_replicated_with_a_warning(tmp_path):
    folder = quantised.write_checkpoint("gptq_desc_act-llama", tmp_path)
    with pytest.warns(UserWarning, match="reordered inputs"):
        weights = compiler.lower(folder, weights=folder, mesh={"tensor": 2}).graph.weights()
    assert weights["layers.0.mlp.down.weight"].axes == ()


def test_check_and_explain_report_the_formats(tmp_path):
    folder = quantised.write_checkpoint("modelopt_mixed-qwen3_next", tmp_path)
    assert "Its matrices: 7 nvfp4; 5 fp8 by rows; 4 dense." in quietly(check, str(folder), None)
    folder = quantised.write_checkpoint("fp8_blocks-llama", tmp_path / "fp8")
    on_disk = sum(file.stat().st_size - 8 - header_size(file) for file in folder.glob("*.safetensors"))
    assert compiler.explain(folder, weights=folder).as_dict()["weight_bytes"] == on_disk
    assert compiler.explain(folder).as_dict()["weight_bytes"] == on_disk
    with pytest.warns(UserWarning, match="count as wide"):
        assert compiler.explain(folder / "config.json").as_dict()["weight_bytes"] > on_disk


def header_size(file):
    return int.from_bytes(file.read_bytes()[:8], "little")


def edited(case, folder, settings=None, **changes):
    """Each change maps a tensor of the first layer's `down` to a new one, or to None."""
    shard = quantised.write_checkpoint(case, folder) / "packed.safetensors"
    entries = json.loads(shard.read_bytes()[8 : 8 + header_size(shard)])
    reader = Reader(dict.fromkeys(entries, shard))
    tensors = {name: np.array(reader.read(name)) for name in entries if not name.endswith("weight_shape")}
    tensors |= {name: tensors[name].view(ml_dtypes.float8_e4m3fn) for name in entries if "F8" in entries[name]["dtype"]}
    tensors |= {f"{DOWN}.{part}": change(tensors.get(f"{DOWN}.{part}")) for part, change in changes.items()}
    save_file({name: np.require(each, requirements="C") for name, each in tensors.items() if each is not None}, shard)
    config = json.loads((folder / "config.json").read_text())
    if settings:
        config["quantization_config"] |= settings
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def read_all(folder):
    binding = bind(*resolve(folder, None))
    for path, stored in binding.formats.items():
        format_of(stored.packing).check(path, binding.read(path))


def weights_of(**weights):
    return {"config_groups": {"group_0": {"weights": weights}}}


@pytest.mark.parametrize(
    ("case", "settings", "changes", "message"),
    [
        ("awq", {"version": "gemv"}, {}, "quantised with AWQ (see config.json), but `version` is 'gemv'"),
        ("awq", {"group_size": 64}, {}, "has 2 scales for 64 inputs, but the declared group sizes are [64]"),
        ("awq", {}, {"qzeros": lambda _: None}, f"Missing tensors (1):\n  {DOWN}.qzeros"),
        ("gptq", {"dynamic": {"+:.*down_proj": {"bits": 8}}}, {}, "`bits` is 8"),
        ("gptq", {"checkpoint_format": "marlin"}, {}, "`checkpoint_format` is 'marlin'"),
        ("gptq", {"checkpoint_format": "gptq_v2"}, {}, "zero points other than 8, though `sym` is true"),
        ("gptq", {}, {"g_idx": lambda groups: groups[::-1]}, "is not in order; is `desc_act` true?"),
        ("gptq_desc_act", {}, {"g_idx": np.zeros_like}, "does not put 32 inputs in each group"),
        ("compressed_int4", weights_of(num_bits=8, type="int"), {}, "it has 8-bit weights of type 'int'"),
        ("compressed_int4", weights_of(num_bits=4, group_size=32, symmetric=False), {}, "q_proj.weight_zero_point"),
        ("compressed_int4", {"transform_config": {"config_groups": {}}}, {}, "it has a `transform_config`"),
        ("compressed_nvfp4", {"format": "mxfp4-pack-quantized"}, {}, "`format` is 'mxfp4-pack-quantized'"),
        ("compressed_nvfp4", {}, {"weight_global_scale": np.zeros_like}, "a scale that is NaN or infinite"),
        (
            "modelopt_fp8",
            {"quant_algo": "NVFP4_AWQ"},
            {},
            "ModelOpt (see config.json), but `quant_algo` is 'NVFP4_AWQ'",
        ),
        ("modelopt_fp8", {}, {"pre_quant_scale": lambda _: np.ones(160)}, "Unexpected tensors (1):"),
        ("fp8_blocks", {"weight_block_size": [64, 64]}, {}, "is [2, 1], which is no scale for each declared block"),
        ("fp8_blocks", {}, {"weight_scale_inv": lambda _: None}, f"{DOWN}.weight_scale_inv is missing"),
        ("fp8_blocks", {}, {"weight": lambda codes: np.full_like(codes, np.nan)}, "an FP8 code that means NaN"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_what_cannot_be_read_rightly_is_refused(case, settings, changes, message, tmp_path):
    with pytest.raises(compiler.CheckpointError, match=re.escape(message)):
        read_all(edited(f"{case}-llama", tmp_path, settings, **changes))


def test_the_biases_that_autogptq_adds_must_be_zeros(tmp_path):
    folder = quantised.write_checkpoint("gptq-qwen3_moe", tmp_path)
    save_file({"lm_head.bias": np.zeros(32, np.float16)}, folder / "biases.safetensors")
    quietly(read_all, folder)
    save_file({"lm_head.bias": np.ones(32, np.float16)}, folder / "biases.safetensors")
    with pytest.raises(compiler.CheckpointError, match=r"has the bias lm_head\.bias, which the spec lacks"):
        read_all(folder)


def test_awqs_scaled_activations_are_refused_by_name(tmp_path):
    folder = quantised.write_checkpoint("awq-llama", tmp_path)
    save_file({"model.layers.0.mlp.act.scales": np.full(160, 2, np.float16)}, folder / "scales.safetensors")
    with pytest.raises(compiler.CheckpointError, match="has AWQ's scaled activations"):
        read_all(folder)


def test_a_quantised_table_is_expanded_and_scales_of_the_cache_are_skipped(tmp_path):
    tensors, table = tensors_of("llama"), "model.embed_tokens.weight"
    codes = (8 * tensors[table]).astype(ml_dtypes.float8_e4m3fn)
    scales = np.linspace(1, 2, len(codes), dtype=np.float32)[:, None]
    tensors |= {table: codes, f"{table}_scale": scales, "model.layers.0.self_attn.k_proj.k_scale": np.ones(1)}
    folder = save(tmp_path, "llama", tensors, quantization_config={"quant_method": "modelopt", "quant_algo": "FP8"})
    np.testing.assert_array_equal(quietly(parameters_of, folder)["input.embedding.weight"], codes.astype("f4") * scales)


@pytest.mark.parametrize(
    ("settings", "part", "shape"),
    [
        ({"fmt": "float8_e4m3fn", "weight_block_size": [128, 128]}, "weight_scale_inv", (1, 1)),
        ({"activation_scheme": "static"}, "weight_scale", ()),
    ],
    ids=["MiniMax", "AutoFP8"],
)
def test_other_spellings_of_fp8(settings, part, shape, tmp_path):
    tensors = tensors_of("llama")
    codes = (8 * tensors[f"{DOWN}.weight"]).astype(ml_dtypes.float8_e4m3fn)
    tensors |= {f"{DOWN}.weight": codes, f"{DOWN}.{part}": np.full(shape, 0.3, "f4"), f"{DOWN}.input_scale": np.ones(1)}
    folder = save(tmp_path, "llama", tensors, quantization_config={"quant_method": "fp8"} | settings)
    binding, path = bind(*resolve(folder, None)), "layers.0.mlp.down.weight"
    values = format_of(binding.formats[path].packing).dequantise(binding.read(path))
    np.testing.assert_allclose(values, 0.3 * codes.astype("f4"), rtol=1e-6)


@pytest.mark.parametrize("scale_type", ["float32", "bfloat16"])
def test_fused_experts_have_blocks_of_their_own(scale_type, tmp_path):
    """As transformers holds them. A block of 16 rows has the end of a gate and the start of its `up`."""
    name, random = "qwen3_5_moe_fused", np.random.default_rng(0)
    tensors = tensors_of(name)
    stored = dict(tensors)
    for key in filter(re.compile("experts.(gate_up|down)_proj$").search, list(tensors)):
        experts, rows, inputs = tensors[key].shape
        stored[key] = tensors[key].astype(ml_dtypes.float8_e4m3fn)
        scales = random.uniform(1, 2, (experts, rows // 16, -(-inputs // 32))).astype(scale_type)
        stored[f"{key}_scale_inv"] = scales
        tensors[key] = stored[key].astype("f4") * scales.repeat(16, 1).repeat(32, 2)[..., :inputs]
    settings = {"quant_method": "fp8", "weight_block_size": [16, 32]}
    binding = bind(*resolve(save(tmp_path / "fp8", name, stored, quantization_config=settings), None))
    expected = parameters_of(save(tmp_path / "wide", name, tensors))
    packed = {path: format_of(each.packing) for path, each in binding.formats.items() if each.packing}
    assert len(packed) >= 3
    assert {each.packing.scale_type for each in packed.values() if each.packing.group} == {scale_type}
    for path, each in packed.items():
        np.testing.assert_array_equal(each.dequantise(binding.read(path)), expected[path])


@pytest.mark.parametrize("name", ["llama4", "gemma4"])
def test_experts_that_were_unfused_to_be_quantised(name, tmp_path):
    unfused = {}
    for key, tensor in tensors_of(name).items():
        module, _, last = key.rpartition(".")
        if not module.endswith(".experts"):
            unfused[key] = tensor
            continue
        parts = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
        for expert, matrix in enumerate(tensor.swapaxes(1, 2) if name == "llama4" else tensor):
            rows = zip(parts, np.split(matrix, len(parts)), strict=True)
            unfused |= {f"{module}.{expert}.{part}.weight": each.copy() for part, each in rows}
    assert unfused.keys() != families.shapes_of(name).keys()
    np.testing.assert_equal(parameters_of(save(tmp_path / "a", name, unfused)), parameters_of(save(tmp_path, name)))


@pytest.mark.parametrize("key", ["quantization_config", "compression_config"])
def test_the_settings_leave_no_key_of_the_config_unused(key, tmp_path):
    settings = {"quant_method": "compressed-tensors", "ignore": ["lm_head"], **weights_of(num_bits=4)}
    assert load_with_notes(None, save(tmp_path, "llama", **{key: settings}) / "config.json")[1] == []
