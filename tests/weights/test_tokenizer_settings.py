"""Settings beside a tokenizer that change a result: each is applied, or gives a warning."""

import json

import pytest
from tokenizers import Regex, pre_tokenizers

import compiler
from compiler.frontend.tokenizer import load_tokenizer
from compiler.weights.files import locate
from tests.reference.agreement import SMALL
from tests.runtime.replies import byte_level
from tests.weights.saved import quietly, save


def load(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return load_tokenizer(locate(folder))


@pytest.mark.parametrize(
    ("key", "neutral", "value"),
    [
        ("num_beams", 1, 4),
        ("typical_p", 1.0, 0.9),
        ("no_repeat_ngram_size", 0, 3),
        ("bad_words_ids", [], [[5]]),
        ("forced_bos_token_id", None, 0),
        ("token_healing", False, True),
        ("suppress_tokens", [], "5"),
    ],
)
def test_a_generation_setting_that_is_not_applied_gives_a_warning(tmp_path, key, neutral, value):
    quietly(lambda: load(tmp_path, generation_config={key: neutral}))
    with pytest.warns(UserWarning, match=f"{key} is (not supported|ignored)"):
        load(tmp_path, generation_config={key: value})


def test_stop_strings_are_a_default(tmp_path):
    assert load(tmp_path, generation_config={"stop_strings": ["END"]}).sampling_defaults == {"stop": ["END"]}


@pytest.mark.slow
def test_suppressed_tokens_are_sampled_only_with_a_bias_of_their_own(tmp_path):
    folder = save(tmp_path, "llama")
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": [*range(94), 1000]}))
    settings = [{"temperature": 0}, {"seed": 0}, {"logit_bias": {7: 100}}]
    with compiler.compile(folder, **SMALL) as model:
        greedy, sampled, biased = model.generate([[1, 3]] * 3, [compiler.Sampling(8, **each) for each in settings])
    assert {*greedy.tokens, *sampled.tokens} <= {94, 95}
    assert biased.tokens == [7] * 8


@pytest.fixture
def mistral(tmp_path):
    """Its pattern keeps `aB` and `12` whole, which Mistral's own splits."""
    backend = byte_level(["aB", "12"])
    words = pre_tokenizers.Split(Regex(r"\p{L}+|\p{N}{1,3}"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, backend.pre_tokenizer])
    backend.add_special_tokens(["[INST]"])
    backend.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


@pytest.mark.parametrize(
    ("model_type", "fix", "count"), [("mistral3", True, 4), (None, True, 4), ("mistral", False, 2), ("llama", True, 2)]
)
def test_fix_mistral_regex(mistral, model_type, fix, count):
    files = {"config": {"model_type": model_type}, "tokenizer_config": {"fix_mistral_regex": fix}}
    assert len(quietly(lambda: load(mistral, **files)).encode("aB12", "prompt")) == count


def test_only_a_wrong_pattern_of_mistral_gives_a_warning(mistral):
    with pytest.warns(UserWarning, match="fix_mistral_regex"):
        load(mistral, config={"model_type": "mistral"})
    load(mistral, tokenizer_config={"fix_mistral_regex": True}).backend.save(str(mistral / "tokenizer.json"))
    quietly(lambda: load(mistral, tokenizer_config={}))
