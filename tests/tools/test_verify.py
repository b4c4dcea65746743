"""`specjit verify`, on recordings that transformers made. `test_verify_live.py` runs transformers itself."""

import json
import re
import sys
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file
from typer.testing import CliRunner

import compiler
from compiler.cli import app
from compiler.frontend.model import Model
from compiler.spec.bundled import bundled
from compiler.tools.verify.checkpoint import Checkpoint
from compiler.tools.verify.recording import read_recording, write_recording
from compiler.weights.files import Folder
from tests.reference import families
from tests.reference.verify_recordings import TINY, path_of

GEMMA = bundled("families")["gemma2"]


def verify(*arguments):
    return CliRunner().invoke(app, ["verify", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture
def verify_changed(tmp_path):
    def run(family, change):
        model_type = read_recording(path_of(family)).provenance.config["model_type"]
        (spec := tmp_path / "mine.yaml").write_text(f"match: {{model_type: {model_type}}}\nextends: {family}\n{change}")
        return verify(spec, "--recording", path_of(family))

    return run


def swapped(scheme, *pairs):
    rules = "".join(f"    layers.{{layer}}.{path}: model.layers.{{layer}}.{name}\n" for path, name in pairs)
    return f"checkpoint:\n  extends: {scheme}\n  tensors:\n{rules}"


def granite_layer(attention, mlp="mlp_norm, mlp, damping"):
    return f"layer_types: {{dense: [residual: [{attention}], residual: [{mlp}]]}}"


# The family, the change, the path, and words of the first likely cause.
MISTAKES = {
    "rope base": ("gemma2", "let: {theta: 10000}", "layers.0.attention", "the rope"),
    "rope layout": ("deepseek_v3", "let: {rope_pairs: halves}", "layers.0.attention", "the rope"),
    "no window": ("gemma2", "ops: {local: {window: null}}", "layers.0.attention", "a limit of 6"),
    "window in every layer": ("gemma2", "let: {windowed: true}", "layers.1.attention", "a limit of 6"),
    "score scale": ("granite", "ops: {attention: {scale: null}}", "layers.0.attention", "the rope"),
    "norm epsilon": ("gemma2", "ops: {mlp_norm: {eps: 1e-6}}", "layers.0.mlp_norm", "the norm's `eps`"),
    "norm offset": ("gemma2", "ops: {post_mlp_norm: {weight_offset: 0}}", "layers.0.post_mlp_norm", "`weight_offset`"),
    "final norm": ("gemma2", "ops: {final_norm: {weight_offset: 0}}", "output.final_norm", "`weight_offset`"),
    "activation": ("granite", "ops: {mlp: {activation: swiglu}}", "layers.0.mlp", "the activation"),
    "parallel branch": ("gpt_neox", "ops: {mlp: {activation: relu}}", "layers.0.mlp", "the activation"),
    "routing score": (
        "deepseek_v3",
        "ops: {experts: {router: {top_k: 3, selection_bias: true, renormalize: false, scale: 1.5}}}",
        "layers.1.experts",
        "the routing rule",
    ),
    "routing beside a gated shared expert": (
        "qwen3_5_moe",
        "ops: {experts: {router: {top_k: 3, renormalize: false}}}",
        "layers.0.experts",
        "`renormalize`",
    ),
    "recurrent gate": ("qwen3_5_moe", "ops: {delta_net: {sigmoid_gate: true}}", "layers.0.delta_net", "a norm's"),
    "swapped matrices": (
        "granite",
        swapped("llama", ("attention.k", "self_attn.v_proj"), ("attention.v", "self_attn.k_proj")),
        "layers.0.attention",
        "the scheme swaps the tensors of k and v",
    ),
    "swapped norms": (
        "gemma2",
        swapped("gemma", ("mlp_norm", "post_feedforward_layernorm"), ("post_mlp_norm", "pre_feedforward_layernorm")),
        "layers.0.mlp_norm",
        "a norm's",
    ),
    "no embedding scale": ("gemma2", "input: [{op: embedding}]", "input", "5.6569 times"),
    "wrong embedding scale": (
        "gemma2",
        "input: [{op: embedding}, {op: scale, by: 32}]",
        "input.scale",
        "0.17678 times",
    ),
    "no logit scale": ("granite", "output: [final_norm, {op: lm_head, tied: true}]", "output", "0.5 times"),
    "no logit cap": ("gemma2", "output: [final_norm, lm_head]", "output", "a missing op after `lm_head`"),
    "no residual scale": ("granite", granite_layer("attention_norm, attention"), "layers.0", "after `attention`"),
    "mistake after a residual scale": ("granite", "ops: {mlp_norm: {eps: 0.01}}", "layers.0.mlp_norm", "`eps`"),
}


@pytest.mark.slow
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_planted_mistake_is_named_with_its_cause(verify_changed, mistake):
    family, change, path, cause = MISTAKES[mistake]
    result = verify_changed(family, change)
    assert result.exit_code == 3
    assert re.findall(r"First departure: (.*)", result.stdout) == [path]
    assert cause in result.stdout.partition("Likely causes:\n")[2].splitlines()[0]


@pytest.mark.slow
@pytest.mark.parametrize("family", TINY)
def test_a_bundled_family_agrees(family):
    result = verify(bundled("families")[family], "--recording", path_of(family))
    assert result.exit_code == 0
    assert result.stdout.endswith(f"{family} agrees with transformers.\n")


@pytest.mark.slow
def test_the_report_shows_swapped_tensors_and_unused_keys(verify_changed):
    assert "  k equals model.layers.0.self_attn.v_proj\n" in verify_changed(*MISTAKES["swapped matrices"][:2]).stdout
    assert "  logits_scaling: 2.0\n" in verify_changed(*MISTAKES["no logit scale"][:2]).stdout


@pytest.mark.slow
def test_a_fault_of_the_served_path_alone_is_found(monkeypatch):
    logits = Model.logits
    monkeypatch.setattr(Model, "logits", lambda model, prompt: 1.01 * logits(model, prompt))
    result = verify(GEMMA, "--recording", path_of("gemma2"))
    assert result.exit_code == 3
    assert "First departure: output, when served" in result.stdout
    assert "not in the spec" in result.stdout


def test_without_transformers_the_error_names_recordings(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(compiler.CapabilityError, match=r"needs transformers and torch.*--recording FILE"):
        verify(GEMMA)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "no recording, or a damaged one"),
        (lambda data: data[:-100], "no recording, or a damaged one"),
        (lambda data: b"\x80\x04K\x01.", "no recording, or a damaged one"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum is wrong"),
        (lambda data: data.replace(b"gemma2", b"gemma3"), "checksum is wrong"),
    ],
)
def test_a_damaged_recording_is_refused(tmp_path, damage, message):
    (path := tmp_path / "damaged").write_bytes(damage(path_of("gemma2").read_bytes()))
    with pytest.raises(compiler.CheckpointError, match=message):
        verify(GEMMA, "--recording", path)


def test_other_files_are_no_recordings(tmp_path):
    save_file({"weight": np.ones(3)}, tmp_path / "model.safetensors")
    with pytest.raises(compiler.CheckpointError, match="holds tensors, but is no recording"):
        verify(GEMMA, "--recording", tmp_path / "model.safetensors")
    with pytest.raises(compiler.RequestError, match="replaces only a recording"):
        verify(GEMMA, "--record", tmp_path / "model.safetensors")
    with pytest.raises(compiler.CheckpointError, match="is no file"):
        verify(GEMMA, "--recording", tmp_path)
    recording = read_recording(path_of("gemma2"))
    write_recording(replace(recording, tokens=recording.tokens[1:]), tmp_path / "inconsistent")
    with pytest.raises(compiler.CheckpointError, match="cannot read"):
        verify(GEMMA, "--recording", tmp_path / "inconsistent")


def test_a_recording_of_other_weights_is_refused(tmp_path):
    arguments = GEMMA, "--weights", tmp_path, "--recording", path_of("bitnet_checkpoint")
    config, shapes = families.config_of("bitnet"), families.shapes_of("bitnet")
    families.seeded(config | {"rms_norm_eps": 0.1}, shapes).write(tmp_path)
    with pytest.raises(compiler.CheckpointError, match="their configs differ in rms_norm_eps;"):
        verify(*arguments)
    families.seeded(config, shapes, {"model.norm.weight": (2.0, 0.1)}).write(tmp_path)
    with pytest.raises(compiler.CheckpointError, match="their tensors differ"):
        verify(*arguments)


def test_a_spec_with_other_layers_is_refused(verify_changed):
    with pytest.raises(compiler.CheckpointError, match="number of layers is 3 in the spec and 2 in transformers"):
        verify_changed("granite", "layers: {type: dense, count: 3}")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gpt-oss-20b"], "no family file"),
        (["gpt-oss-2b"], "gpt-oss-20b"),
        ([GEMMA, "--weights", "random"], "leave `--weights` out"),
        ([GEMMA, "--weights", GEMMA.parent, "--set", "head_dim=8"], "edit their config.json"),
        ([GEMMA, "--set", "head_dim"], "NAME=VALUE"),
        ([GEMMA, "--record", GEMMA.parent / "absent" / "file"], "a folder that exists"),
        ([GEMMA, "--recording", path_of("gemma2"), "--seed", "0"], "not --recording"),
        ([GEMMA, "--recording", path_of("gemma2"), "--weights", GEMMA.parent], "its own tiny checkpoint"),
        ([GEMMA, "--recording", path_of("bitnet_checkpoint")], "pass that as `--weights`"),
        ([GEMMA, "--recording", path_of("granite")], "does not match `model_type`"),
    ],
)
def test_arguments_that_do_not_go_together(arguments, message):
    with pytest.raises(compiler.Error, match=message):
        verify(*arguments)


def test_transformers_is_shown_no_code_and_no_pickle(tmp_path):
    config = families.config_of("llama")
    redirects = {"auto_map": {"AutoModelForCausalLM": "own.Model"}, "configuration_files": ["config.5.0.0.json"]}
    folder = families.seeded(config | redirects, families.shapes_of("llama")).write(tmp_path / "checkpoint")
    for name in ("own.py", "pytorch_model.bin", "adapter_model.bin"):
        (folder / name).touch()
    (shown := tmp_path / "shown").mkdir()
    Checkpoint.fetch(Folder(folder)).link_into(shown)
    assert {path.name for path in shown.iterdir()} == {"config.json", "0.safetensors", "model.safetensors.index.json"}
    assert json.loads((shown / "config.json").read_text()) == config
