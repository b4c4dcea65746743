"""What a family leaves out in silence: keys of the config, and a change to only one type of layer."""

import warnings

import pytest

from compiler.errors import SpecError
from compiler.spec import literal_spec, load_spec, load_with_notes
from compiler.tools.check import check
from tests.reference import families, layouts, tiny
from tests.spec.test_families import LLAMA

pytestmark = pytest.mark.filterwarnings("error")

MISTRAL = LLAMA | {"model_type": "mistral"}
YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
ADJACENT = "extends: llama\nops: {attention: {rope: {pairs: adjacent}}}"
STANDALONE = """
match: {model_type: llama}
version: 1
hidden: $hidden_size
vocab: $vocab_size
context: $max_position_embeddings
ops:
  mlp: {op: mlp, width: $intermediate_size}
  attention: {op: attention, heads: $num_attention_heads, head_dim: 4}
layer_types: {only: [attention, mlp]}
input: [{op: embedding}]
layers: {type: only, count: $num_hidden_layers}
output: [{op: lm_head}]
"""


@pytest.fixture
def unread(sources):
    def keys_listed(config, family=None):
        _, notes = load_with_notes(*sources(config, family))
        return [line.split(":")[0].strip() for line in notes[1:-1]]

    return keys_listed


@pytest.mark.parametrize("name", families.BUNDLED)
def test_bundled_families_use_all_that_transformers_saves(unread, name):
    assert unread(families.config_of(name)) == []


def test_the_gpt_oss_configs_are_used_in_full(unread):
    checkpoint = tiny.gpt_oss()
    assert unread(checkpoint.config) == []
    assert unread(layouts.original(checkpoint).config) == []


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_scaling": YARN | {"type": "yarn"}},
        {"rope_theta": 500, "rope_parameters": {"rope_theta": 500, "rope_type": "default"}},
        {"anything": None, "layer_types": ["full_attention"] * 2, "vision_config": {"depth": 2}, "pad_token_id": 0},
        {"model_type": "qwen2", "num_key_value_heads": 2, "sliding_window": 9, "max_window_layers": 1},
        {"model_type": "qwen3_moe", "num_experts": 8, "max_window_layers": 1},
        {"model_type": "phi3", "original_max_position_embeddings": 4096, "attention_bias": False},
        {"model_type": "gemma2", "hidden_act": "gelu", "final_logit_softcapping": 0},
        {"text_config": {"hidden_size": 32, "attention_dropout": 0.1}},
    ],
)
def test_repeated_idle_and_harmless_keys_are_not_listed(unread, settings):
    assert unread(LLAMA | settings) == []


@pytest.mark.parametrize(
    ("settings", "family", "expected"),
    [
        ({"logit_scale": 2, "use_norm": False}, None, ["logit_scale", "use_norm"]),
        ({"rope_theta": 5, "rope_parameters": {"rope_theta": 6}}, None, ["rope_theta"]),
        ({"text_config": {"clip": 8, "hidden_size": 64}}, None, ["hidden_size", "text_config.clip"]),
        (
            {"model_type": "ministral3", "rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}},
            "extends: mistral",
            ["rope_parameters.llama_4_scaling_beta"],
        ),
        ({"rope_theta": 500}, ADJACENT, ["rope_theta"]),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 500}}, ADJACENT, ["rope_parameters.rope_theta"]),
        ({"text_config": {"rope_theta": 500}}, ADJACENT, ["text_config.rope_theta"]),
        ({"rope_scaling": YARN}, ADJACENT, [f"rope_scaling.{key}" for key in YARN]),
        # Every layer uses `local`, whose rope replaces the one that it copies.
        (MISTRAL | {"rope_theta": 500}, "extends: mistral\nops: {local: {rope: {pairs: adjacent}}}", ["rope_theta"]),
        (MISTRAL | {"rope_theta": 500}, "extends: mistral\nops: {local: {rope: null}}", ["rope_theta"]),
        (MISTRAL | {"sliding_window": 9}, "extends: mistral\nops: {local: {window: 5}}", ["sliding_window"]),
        (
            {"a": 1, "b": 2},
            "extends: llama\nlet: {both: {a: $a, b: $b}}\ncontext: $(both.a)",
            ["max_position_embeddings", "b"],
        ),
        ({"a": 1, "b": 2}, "extends: llama\nops: {mlp: {let: {x: $a, y: $b}, width: $x}}", ["intermediate_size", "b"]),
        ({"a": 1, "b": 2}, "extends: llama\nsupports: {a: [1], b: [1, 2]}", ["b"]),
        ({"cap": {"op": "soft_cap", "at": 3}}, "extends: llama\noutput: [{op: lm_head}, $cap]", []),
        ({"a": 1, "b": {"c": 1}, "d": 1}, "extends: llama\nharmless: [a, b]", ["d"]),
        ({"a": 1, "b": 0, "is_llama_config": True}, "extends: llama\nharmless: [$('a' if b else null)]", ["a", "b"]),
        ({"attention_dropout": 0.1, "dtype": "float32", "rope_theta": 500}, STANDALONE, ["rope_theta"]),
    ],
)
def test_keys_without_effect_are_listed(unread, settings, family, expected):
    assert unread(LLAMA | settings, family) == expected


def test_harmless_takes_keys(unread):
    with pytest.raises(SpecError, match="`harmless` takes a list of the config's keys, not a mapping"):
        unread(LLAMA, "extends: llama\nharmless: {a: 1}")


def test_an_ancestors_condition_cannot_break_its_heir(unread):
    family = "extends: qwen2\nlet: {use_sliding_window: $(layer > 0), max_window_layers: 0}"
    assert unread(LLAMA | {"num_key_value_heads": 2, "sliding_window": 9}, family) == []


def test_check_and_import_list_them(sources, tmp_path):
    _, config = sources(LLAMA | {"logit_scale": 2, "a\nhidden: 3 \x1b[2J\u2028": "b\n"})
    assert "\n  logit_scale: 2\n" in check(str(config), None)
    text = literal_spec(config)
    assert "\n#   logit_scale: 2\n" in text
    assert text.replace("\n", "").isprintable()
    assert load_spec(*sources(text=text)) == load_spec(config)


PARALLEL = "[residual: [attention_norm, sum: [%s, mlp]]]"
DENSE, SLIDING = f"dense: {PARALLEL % 'attention'}", f"sliding: {PARALLEL % 'local'}"
MIXED = MISTRAL | {"layer_types": ["sliding_attention", "full_attention"]}


@pytest.mark.parametrize(
    ("family", "changed", "inherited"),
    [
        (f"extends: mistral\nlayer_types: {{{DENSE}}}", "dense", "sliding"),
        (f"extends: mistral\nlayer_types: {{{SLIDING}}}", "sliding", "dense"),
        (f"extends: gemma2\nlayer_types: {{{DENSE}}}", "dense", "sliding"),
        ("extends: glm4_moe\nlet: {n_shared_experts: 0}\nlayer_types: {sparse: [experts]}", "sparse", "dense"),
        ("extends: olmo2\nlet: {windowed: $listed_as_sliding}", "dense", "sliding"),
    ],
)
def test_a_change_to_one_of_the_layer_types_in_use_warns(sources, family, changed, inherited):
    with pytest.warns(UserWarning, match=f"`{changed}` is overridden here, but other layers inherit `{inherited}`"):
        load_spec(*sources(MIXED, family))


@pytest.mark.parametrize(
    ("config", "family"),
    [
        (MIXED, f"extends: mistral\nlayer_types: {{{DENSE}, {SLIDING}}}"),
        (MISTRAL | {"sliding_window": None}, f"extends: mistral\nlayer_types: {{{DENSE}}}"),
        (MISTRAL, f"extends: mistral\nlayer_types: {{{DENSE}}}"),
        (MISTRAL, "extends: mistral\nlayer_types: {extra: [mlp]}\nlayers: [extra, dense, sliding]"),
        (MISTRAL, "extends: granitemoe\nlet: {routed: $(layer > 0)}"),
    ],
)
def test_sound_families_do_not_warn(sources, config, family):
    with warnings.catch_warnings(action="error"):
        load_spec(*sources(config, family))
