"""Greedy decode through the head's pre-filter."""

import jax
import numpy as np
import pytest

import compiler
from compiler.engine import runner
from compiler.engine.keys import MultiStep
from compiler.lower import prefilter, program
from compiler.spec.load import load_spec
from pallas_kernels.prefilter import make_prefilter
from tests.runtime.checks import greedy

SPEC = {
    "version": 1,
    "hidden": 64,
    "vocab": 2048,
    "context": 64,
    "ops": {"norm": {"op": "rms_norm"}, "attention": {"op": "attention", "heads": 2, "head_dim": 64}},
    "layer_types": {"full": [{"residual": ["norm", "attention"]}]},
    "input": [{"op": "embedding"}],
    "layers": ["full"],
    "output": ["norm", {"op": "lm_head"}],
}
HEAD = "output.lm_head.weight"
PROMPTS = [[1, 2, 3], [4, 5]]


def scaled(factor):
    return SPEC | {"vocab": 2**16, "hidden": 2048, "output": [*SPEC["output"], {"op": "scale", "by": factor}]}


@pytest.fixture(params=["xla", pytest.param("pallas", marks=pytest.mark.gpu)])
def model(request, monkeypatch):
    monkeypatch.setattr(prefilter, "SMALLEST_HEAD", 0)
    if request.param == "xla":
        plan = prefilter.PrefilterPlan(HEAD, jax.eval_shape(make_prefilter, np.zeros((2048, 64), np.float32)))
        monkeypatch.setattr(program, "plan_prefilter", lambda *_: plan)
        monkeypatch.setattr(runner, "MULTI_STEP_PLATFORMS", {"cpu", "gpu"})
    dtype = "float32" if request.param == "xla" else "bfloat16"
    return compiler.compile(SPEC, "random", kernels=request.param, dtype=dtype, kv_pages=16, max_sequences=2)


def replies(model, sampling):
    """And whether decode was pre-filtered."""
    log = model._engine.runner.programs.log = []
    results = model.generate(PROMPTS, sampling)
    [prefiltered] = {key.prefiltered for key in log if isinstance(key, MultiStep)}
    return [done.tokens for done in results], prefiltered


@pytest.mark.slow
def test_it_gives_the_tokens_of_the_whole_head_also_after_an_update(model):
    before, prefiltered = replies(model, greedy(20, logprobs=False))
    assert prefiltered
    assert replies(model, greedy(20)) == (before, False)
    model.update_weights({HEAD: np.random.default_rng(0).normal(size=(2048, 64))})
    after, _ = replies(model, greedy(20, logprobs=False))
    assert after == replies(model, greedy(20))[0] != before


@pytest.mark.slow
def test_one_row_that_samples_keeps_a_step_off_it(model):
    _, prefiltered = replies(model, [greedy(20, logprobs=False), compiler.Sampling(20, seed=0)])
    assert not prefiltered


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "options", "used"),
    [
        ("gpt-oss-20b", {}, True),
        ("gpt-oss-20b", {"dtype": "float16"}, False),
        ("gpt-oss-20b", {"kernels": "xla"}, False),
        ("gpt-oss-20b", {"mesh": {"tensor": 2}}, False),
        ("gpt-oss-20b", {"kv_pages": 150_000}, False),
        ("qwen3.5-35b-a3b", {"max_sequences": 80}, False),
        ("gemma-4-26b-a4b", {}, True),
        (scaled(0.5), {}, True),
        (scaled(-0.5), {}, False),
        (SPEC, {}, False),
    ],
    ids=["plain", "float16", "xla", "mesh", "many pages", "many slots", "capped logits", "scaled", "reversed", "small"],
)
def test_explain_counts_its_memory_where_it_is_used(spec, options, used):
    explanation = compiler.explain(spec, **options)
    sizes = load_spec(spec)
    assert explanation.as_dict()["prefilter_bytes"] == pytest.approx(used * sizes.vocab * sizes.hidden, rel=0.01)
    assert ("pre-filter" in str(explanation)) == used
