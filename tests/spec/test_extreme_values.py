"""Values that would overflow, or break Python itself, give a short `compiler.Error`."""

import json
import math
import re
from dataclasses import asdict

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import compiler
from compiler.ops.rope import frequencies
from compiler.spec import literal_spec, load_spec
from compiler.token_ids import as_token_ids
from tests.spec.test_families import LLAMA
from tests.spec.test_language import SPEC, ops_of

YARN = "yarn: {factor: 2, original_context: 8, %s}"
LONG = "x" * 100_000


def assert_refused(call, message=""):
    with pytest.raises(compiler.Error, match=re.escape(message) or None) as raised:
        call()
    assert max(map(len, str(raised.value).splitlines())) < 700


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("theta: 500", YARN % "beta_fast: 1e308", "`beta_fast` must be of size at most 3.4e+38, to fit in float32"),
        ("theta: 500", YARN % "beta_slow: 1e-320", "`beta_slow` must be at least 1.2e-38"),
        ("theta: 500", YARN % "magnitude: 1e39", "`magnitude` must be of size at most"),
        ("theta: 500", "theta: 1.000000000000001, " + YARN % "beta_fast: 9", "must be at least 1.000001 under `yarn`"),
        ("theta: 500", "theta: 1e308", "`theta` must be of size at most"),
        ("theta: 500", "theta: 1e999", "`theta` must be a finite number"),
        ("theta: 500", "linear: {factor: 1e-37}", "a factor of 1e-37 makes the angles overflow"),
        ("window: 10", "scale: 1e-50", "`scale` must be at least 1.2e-38"),
        ("window: 10", "soft_cap: 1e39", "`soft_cap` must be of size at most"),
        ("window: 10", "value_scale: -1e39", "`value_scale` must be of size at most"),
        ("hidden: 64", "hidden: 1e308", "`hidden` must be less than"),
        pytest.param("window: 10", f"? {LONG} : 1", "unknown key", id="long key"),
        pytest.param("[main]", f"[{LONG}]", "is not under `layer_types`", id="long name"),
        pytest.param("ops:", f"checkpoint: {LONG}.yaml\nops:", "there is no file", id="long path"),
    ],
)
def test_in_a_spec(sources, old, new, message):
    assert_refused(lambda: load_spec(*sources(text=SPEC.replace(old, new))), message)


@pytest.mark.parametrize("theta", [1.000001, 3.4e38])
@pytest.mark.parametrize("factor", [1e-28, 3.4e38])
@pytest.mark.parametrize("beta", [1.2e-38, 3.4e38])
def test_the_most_extreme_rope_that_loads_has_finite_angles(sources, theta, factor, beta):
    yarn = f"theta: {theta}, yarn: {{factor: {factor}, original_context: 8, beta_fast: {beta}, beta_slow: {beta}}}"
    rope = ops_of(load_spec(*sources(text=SPEC.replace("theta: 500", yarn))))["layers.0.attention"].rope
    per_position, _ = frequencies(rope, 16, context=2**31, spec_context=2**31)
    assert np.isfinite(per_position.astype(np.float32) * np.float32(2**31)).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *(({"text_config": value}, "`text_config` must be an object") for value in ("x", "", False, 0, [], [1])),
        ({"rms_norm_eps": math.nan}, "`eps` must be a finite number, not nan"),
        ({"rope_theta": 10**400}, "not <an integer of 1,329 bits>"),
        ({"hidden_size": math.nan}, "`hidden_size` must be a number, not nan"),
        ({"num_hidden_layers": math.inf}, "`count` must be a whole number"),
        ({"model_type": "glm4_moe", "first_k_dense_replace": math.nan}, "NaN cannot be compared"),
        ({"model_type": "granite", "logits_scaling": 1e-300}, "`by` must be of size at most"),
        ({"hidden_act": LONG}, "has no entry"),
    ],
)
def test_in_a_config(sources, settings, message):
    assert_refused(lambda: load_spec(*sources(LLAMA | settings)), message)


@pytest.mark.parametrize("depth", [100, 900, 3000, 100_000])
@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a":', "}")])
def test_deep_json(sources, depth, opening, closing):
    def config_with(key):
        return json.dumps(LLAMA | {key: "@"}).replace('"@"', f"{opening * depth}1{closing * depth}")

    for key in ("rope_theta", "model_type", "hidden_act", "num_hidden_layers"):
        assert_refused(lambda key=key: load_spec(*sources(config_with(key))))
    if depth < 1000:  # Any Python parses this much.
        assert "#   other" in literal_spec(*sources(config_with("other")))


@pytest.mark.parametrize(
    "source",
    ["~nosuchuser/x.yaml", "a\0b.yaml", "~\0", 3, pytest.param(LONG, id="name"), pytest.param(f"a/{LONG}", id="path")],
)
def test_in_a_path(source):
    assert_refused(lambda: load_spec(source))


@pytest.mark.parametrize("name", asdict(compiler.Sampling()))
def test_in_sampling(name):
    huge = {"seed": [], "max_tokens": [-(10**5000)], "top_k": [-(10**5000)]}.get(name, [10**400, -(10**5000)])
    for value in (*huge, math.nan, np.ones(2), [0] * 100_000, jax.random.key(0)):
        assert_refused(lambda value=value: compiler.Sampling(**{name: value}), f"{name} must be")


@pytest.mark.parametrize("settings", [{"temperature": 1e38}, {"repetition_penalty": 1e-50}])
def test_sampling_that_would_overflow_float32(settings):
    assert_refused(lambda: compiler.Sampling(**settings), "1e30")


@pytest.mark.parametrize("scalar", [np.array, jnp.array, lambda value: np.array(value)[()]])
def test_array_scalars_are_numbers(scalar):
    plain = {"max_tokens": 3, "temperature": 0.5, "top_k": 2, "top_p": 0.25, "seed": 7, "ignore_eos": True}
    sampling = compiler.Sampling(**{name: scalar(value) for name, value in plain.items()})
    assert repr(sampling) == repr(compiler.Sampling(**plain))
    assert repr(as_token_ids([scalar(1), 2], 9, "the prompt")) == "[1, 2]"
    assert_refused(lambda: as_token_ids([scalar(True)], 9, "the prompt"), "has token True")


def test_explain_takes_array_scalars(sources):
    path, _ = sources(text=SPEC)
    facts = compiler.explain(path, batch=jnp.array(2), length=np.int64(8)).as_dict()
    assert json.dumps([facts["batch"], facts["length"]]) == "[2, 8]"
