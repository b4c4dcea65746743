"""Every bundled family against transformers, and on the Hopper kernels."""

import re

import jax
import numpy as np
import pytest

import compiler
from compiler.spec import bundled_specs, literal_spec, load_spec
from compiler.spec.bundled import bundled
from tests.h100 import compile_for_h100, needs_cuda_compiler
from tests.hlo import kernel_calls
from tests.reference import distance, families, wide
from tests.reference.agreement import SMALL, assert_agrees


def test_every_family_has_a_tiny_model_and_a_wide_one(tmp_path):
    names = bundled("families").keys() - {"decoder", "deepseek", "gpt_oss_original"}
    assert len(names) == 17
    assert names <= families.BUNDLED.keys() & wide.SETTINGS.keys()
    assert [load_spec(wide.write_spec(name, tmp_path)).name for name in wide.SETTINGS] == list(wide.SETTINGS)


@pytest.mark.parametrize("name", families.BUNDLED)
def test_a_tiny_checkpoint_agrees_with_transformers(name, tmp_path):
    assert_agrees(compiler.compile(families.write_checkpoint(name, tmp_path), **SMALL), name)


@needs_cuda_compiler
@pytest.mark.parametrize("name", bundled_specs())
def test_a_bundled_spec_compiles_for_an_h100(name, tmp_path):
    """One round of its pattern of layers stands for them all."""
    text = literal_spec(name)
    (spec := tmp_path / "spec.yaml").write_text(re.sub(r"layers: \{pattern: (\[.*\]), .*", r"layers: \1", text))
    assert {use.op for use in load_spec(spec).uses()} == {use.op for use in load_spec(name).uses()}
    program = compiler.lower(spec, kernels="pallas", kv_pages=64, max_sequences=1)
    arguments = program.abstract_weights, program.abstract_kv, program.batch([[1]])
    calls = kernel_calls(compile_for_h100(program.step, *arguments, donate=1).as_text())
    assert calls["decode_attention"] == len(program.spec.layers)


def decoded_logits(model, tokens):
    program, step = model.program, jax.jit(model.program.step, donate_argnums=1)
    kv, rows = program.new_kv(), []
    for start, token in enumerate(tokens):
        logits, kv = step(model.weights, kv, program.batch([[token]], [start]))
        rows.append(np.asarray(logits)[0])
    return np.array(rows)


@pytest.mark.gpu
@pytest.mark.parametrize("name", wide.SETTINGS)
def test_the_kernels_are_within_bfloat16_error_at_full_width(name, tmp_path):
    spec = wide.write_spec(name, tmp_path)
    # Enough tokens for every run to have its share of those whose experts rounding changes.
    tokens = np.random.default_rng(0).integers(0, wide.VOCAB, 500).tolist()

    def compiled(dtype, kernels):
        return compiler.compile(spec, "random", dtype=dtype, kernels=kernels, kv_pages=64, max_sequences=1)

    exact, rough = (compiled(dtype, "xla").logits(tokens) for dtype in ("float32", "bfloat16"))
    model = compiled("bfloat16", "pallas")
    for phase, logits in (("prefill", model.logits(tokens)), ("decode", decoded_logits(model, tokens))):
        assert distance(logits, exact) < 2 * distance(rough, exact), phase
        typical, allowed = (np.median(list(map(distance, run, exact))) for run in (logits, rough))
        assert typical < 2 * allowed, phase
