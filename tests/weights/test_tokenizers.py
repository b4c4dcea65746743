"""A tokenizer from elsewhere than the checkpoint."""

import json

import pytest
from typer.testing import CliRunner

import compiler
from compiler.cli import app
from compiler.frontend.tokenizer import load_tokenizer
from compiler.weights.files import locate, locate_tokenizer
from tests.reference import families
from tests.reference.agreement import SMALL
from tests.weights.saved import save, save_tokenizer

WORDS = [f"w{token}" for token in range(96)]


@pytest.fixture
def folder(tmp_path):
    save_tokenizer(tmp_path / "model/tokenizer.json", WORDS[::-1])
    return save(tmp_path / "model", "llama")


@pytest.mark.parametrize(("filename", "given"), [("tokenizer.json", ""), ("tokenizer.json",) * 2, ("mine.json",) * 2])
def test_it_brings_its_settings_and_the_checkpoint_keeps_its_end_tokens(folder, tmp_path, filename, given):
    other = save_tokenizer(tmp_path / "other" / filename, WORDS).parent
    (other / "tokenizer_config.json").write_text(json.dumps({"eos_token": "w7", "chat_template": "theirs"}))
    (other / "generation_config.json").write_text('{"eos_token_id": 50}')
    tokenizer = load_tokenizer(locate(folder), locate_tokenizer(other / given))
    assert tokenizer.encode("w5 w9", "prompt") == [5, 9]
    assert (tokenizer.eos_token_ids, tokenizer.chat_template) == ({2, 7}, "theirs")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("", "has no tokenizer.json"),
        ("tokenizer.json", "there is no file"),
        ("missing", "is not a folder"),
        ("model/model.safetensors", "pass a tokenizer.json"),
        ("model/config.json", "is not a tokenizer"),
    ],
)
def test_a_place_without_one(folder, tmp_path, given, message):
    with pytest.raises(compiler.CheckpointError, match=message):
        compiler.compile(folder, tokenizer=tmp_path / given)


@pytest.mark.slow
def test_with_random_weights(folder, tmp_path):
    larger = save_tokenizer(tmp_path / "larger.json", [*WORDS, "extra"])
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "extra"}')
    with pytest.warns(UserWarning, match="has 97 tokens, but the spec has 96"):
        model = compiler.compile(folder, "random", tokenizer=larger, **SMALL)
    [done] = model.generate(["w5 w9"], compiler.Sampling(max_tokens=3))
    assert done.text.split() == [WORDS[token] for token in done.tokens]


@pytest.mark.slow
def test_the_flag(folder, tmp_path):
    record = families.record_of("llama")
    tokenizer = save_tokenizer(tmp_path / "mine.json", WORDS)
    prompt = " ".join(WORDS[token] for token in record["tokens"])
    flags = ["--tokenizer", str(tokenizer), "--temperature=0", "--max-tokens=1", "--kv-pages=8", "--dtype=float32"]
    result = CliRunner().invoke(app, ["generate", str(folder), prompt, *flags], catch_exceptions=False)
    assert result.stdout.strip() == WORDS[record["logits"][-1].argmax()]
