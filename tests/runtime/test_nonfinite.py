"""Logits that are NaN or infinite fail their own request, and no other."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import compiler
from compiler.engine import runner
from tests.runtime.checks import assert_idle, greedy

SPEC = """
version: 1
hidden: 16
vocab: 64
context: 64
ops:
  norm: {op: rms_norm}
  attention: {op: attention, heads: 2, head_dim: 8}
  local: {like: attention, as: attention, window: 6}
layer_types: {full: [residual: [norm, attention]], near: [residual: [norm, local]]}
input: [{op: embedding}]
layers: [full, near, full]
output: [{op: lm_head, bias: true}]
checkpoint:
  tensors: {input.embedding: table, "layers.{layer}.norm": "{layer}.norm", "layers.{layer}.attention": "{layer}",
    output.lm_head: head}
"""
OVERFLOWS = 7
PREFIX = list(range(10, 30))


def compiled(folder, **options):
    """The value vector of one token alone passes float16's 65,504, and that token is never sampled."""
    rng = np.random.default_rng(0)
    tensors = {f"{name}.weight": rng.normal(0, 0.3, (64, 16)) for name in ("table", "head")}
    tensors["head.bias"] = -100.0 * (np.arange(64) == OVERFLOWS)
    for layer in range(3):
        tensors[f"{layer}.norm.weight"] = np.ones(16)
        tensors |= {f"{layer}.{part}.weight": rng.normal(0, 0.3, (16, 16)) for part in ("q", "k", "v", "out")}
    tensors["table.weight"][:, 0] = 50 * (np.arange(64) == OVERFLOWS)
    tensors["0.v.weight"][:, 0] = 30000
    save_file(tensors, folder / "model.safetensors")
    (folder / "spec.yaml").write_text(SPEC)
    sizes = {"kv_pages": 64, "page_size": 4, "step_tokens": 64, "max_sequences": 4}
    return compiler.compile(folder / "spec.yaml", folder, dtype="float16", kernels="xla", **sizes | options)


@pytest.fixture(scope="module", params=["single steps", pytest.param("multi-step", marks=pytest.mark.slow)])
def model(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "MULTI_STEP_PLATFORMS", {"cpu", "gpu"} if request.param == "multi-step" else set())
        return compiled(tmp_path_factory.mktemp("overflow"))


def assert_as_if_alone(model, prompt, done):
    """Scoring never reads the prefix cache."""
    logits = model.logits(prompt + done.tokens[:-1])[len(prompt) - 1 :]
    logprobs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    assert len(done.tokens) == 9
    np.testing.assert_allclose(done.logprobs, logprobs[np.arange(9), done.tokens], atol=0.02)


def test_every_call_raises_and_leaves_nothing_cached(model):
    prompt, cached = [1, *PREFIX, OVERFLOWS], model.stats()["pages_cached"]
    for call in (model.generate, lambda prompt: list(model.stream(prompt)), model.logits):
        with pytest.raises(compiler.NumericalError, match=r'NaN or infinite.*float16.*dtype="bfloat16"'):
            call(prompt)
    assert model.stats()["pages_cached"] == cached
    assert_idle(model)
    with pytest.warns(UserWarning, match=r"from layers\.0 on"):
        assert np.isfinite(model.layer_outputs(prompt)["input"]).all()


def test_neighbours_finish_even_if_they_shared_its_pages(model):
    prompts = [[2, *PREFIX, OVERFLOWS], [2, *PREFIX, 8], [5, 6], [2, *PREFIX, OVERFLOWS, 9]]
    with pytest.raises(compiler.NumericalError, match="prompt 0 and 1 more") as raised:
        model.generate(prompts, greedy(9))
    failed, sharing, apart, also_failed = raised.value.completions
    assert failed is also_failed is None
    assert_as_if_alone(model, prompts[1], sharing)
    assert_as_if_alone(model, prompts[2], apart)
    assert_idle(model)


def test_a_request_that_was_cancelled_before_its_logits_poisons_no_other(model, monkeypatch):
    scheduler = model._engine.scheduler

    def end_without_evicting(sequence):
        sequence.end_reason = "length"
        scheduler.abort(sequence.request.id)

    with monkeypatch.context() as patch:
        patch.setattr(scheduler, "_fail_or_retry", end_without_evicting)
        model.generate([[3, *PREFIX, OVERFLOWS]])
    prompt = [3, *PREFIX, 8]
    first, second = (model.generate([prompt], greedy(9))[0] for _ in range(2))
    assert (first.cached_tokens, second.cached_tokens) == (0, 20)
    assert_as_if_alone(model, prompt, first)
    assert_as_if_alone(model, prompt, second)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_weight_that_is_not_finite_is_named(model, monkeypatch, value):
    name = "output.lm_head.bias"
    monkeypatch.setitem(model.weights, name, model.weights[name].at[3].set(value))
    with pytest.raises(compiler.NumericalError, match=f"the weight {name} holds NaN or infinity"):
        model.generate([[1, 2]], compiler.Sampling(top_p=0.5))
