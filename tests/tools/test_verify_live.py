"""`specjit verify` with transformers itself."""

import json
import re
import sys

import pytest

import compiler
from compiler.spec.bundled import bundled
from compiler.tools.verify.recording import read_recording
from tests.reference import PUBLISHED, families
from tests.tools.test_verify import GEMMA, verify

pytest.importorskip("torch")
pytest.importorskip("transformers")

pytestmark = pytest.mark.slow


def test_a_tiny_checkpoint_is_recorded_with_settings_off_their_defaults(tmp_path, monkeypatch):
    live = verify(GEMMA, "--record", tmp_path / "recording", "--set", "sliding_window=50", "--seed", 1)
    assert live.exit_code == 0
    assert "too short to test a window or chunk of 50 tokens" in live.stdout
    config = read_recording(tmp_path / "recording").provenance.config
    assert (config["rms_norm_eps"], config["rope_parameters"]["rope_theta"]) == (0.05, 150)
    monkeypatch.setitem(sys.modules, "torch", None)
    assert verify(GEMMA, "--recording", tmp_path / "recording").stdout == live.stdout


def test_a_setting_that_the_family_refuses_keeps_its_default(tmp_path):
    (spec := tmp_path / "mine.yaml").write_text(
        "match: {model_type: llama}\nextends: llama\nsupports: {mlp_bias: [false]}"
    )
    with pytest.warns(UserWarning, match="leaves `mlp_bias` at its default"):
        assert verify(spec).exit_code == 0


def test_a_checkpoint_of_mxfp4_experts(tiny_gpt_oss):
    assert verify(tiny_gpt_oss).exit_code == 0


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        ("gpt_oss_original", [], "matches no `model_type`"),
        ("llama", ["--set", "vocab_size=1000000"], "it still has 64,"),
        ("llama", ["--set", "num_attention_heads=many"], "cannot make a tiny `llama` checkpoint"),
        ("deepseek_v3", ["--set", "model_type=kimi_k2"], "no causal language model"),
    ],
)
def test_where_no_tiny_checkpoint_can_be_made(family, flags, message):
    with pytest.raises(compiler.CapabilityError, match=message):
        verify(bundled("families")[family], *flags)


def test_a_prompt_beyond_the_context_is_refused():
    with pytest.raises(compiler.RequestError, match="the config's context is 256"):
        verify(GEMMA, "--length", 300)


@pytest.mark.hub
def test_a_block_that_rounds_much_gets_a_tolerance_of_its_own():
    """Pythia's attention scores are huge, and its last layer rounds by more than the least tolerance."""
    result = verify(PUBLISHED["pythia"])
    assert result.exit_code == 0
    tolerances = dict(re.findall(r"^  (layers\.\d) +\S+ +(\S+)$", result.stdout, re.MULTILINE))
    assert float(tolerances["layers.0"]) == 1e-4 < float(tolerances["layers.5"]) < 1e-2


def test_a_checkpoint_s_own_code_is_not_run(tmp_path):
    folder = families.write_checkpoint("llama", tmp_path / "checkpoint")
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(families.config_of("llama") | own))
    (folder / "own.py").write_text("raise SystemExit")
    (spec := tmp_path / "own.yaml").write_text("match: {model_type: own}\nextends: llama")
    with pytest.raises(compiler.CapabilityError, match="own code is never run"):
        verify(spec, "--weights", folder)
