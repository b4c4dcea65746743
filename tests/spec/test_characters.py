"""Invisible characters are named, and control characters never reach a terminal."""

import json
import re
import unicodedata
import warnings

import pytest

import compiler
from compiler.errors import RequestError, SpecError
from compiler.spec import literal_spec, load_spec
from compiler.tools.bench import as_table
from compiler.tools.check import check
from compiler.tools.profile.comparison import compare
from compiler.tools.profile.tables import as_text
from tests.spec.test_families import LLAMA
from tests.spec.test_language import SPEC

INVISIBLE = "\u200b\xa0\xad\ufeff\u200e\u202e\u2060\u3000\u200d\ufe0f\u3164"
HOSTILE = "a\x1b[2J\x07\n\r\x9b\x7f\u202e\\'\"b"


def assert_named(load, places):
    """`places` is text with `@` where the character goes."""
    for character in INVISIBLE:
        with pytest.raises(SpecError, match=unicodedata.name(character)):
            load(places.replace("@", character))


def is_safe(text):
    return text.replace("\n", "").isprintable() and "\\x1b[2J\\x07\\n" in text


@pytest.mark.parametrize(
    "places",
    ["hid@den", "hidden:@", "hidden@: ", "40@96", "1e-6@", "op: rms@_norm", "@  post", "  @post", "[post,@ ", "ops:@"],
)
def test_in_a_spec(sources, places):
    assert_named(lambda new: load_spec(*sources(text=SPEC.replace(places.replace("@", ""), new, 1))), places)


@pytest.mark.parametrize(
    "family",
    [
        "extends: llama@",
        "extends: other@.yaml",
        "extends: llama\n @\nvocab: 9",
        "extends: llama\nmatch: {model_type: llama@}",
        "extends: llama\nhidden: $hidden@_size",
        "extends: llama\nhidden: $(2 *@hidden_size)",
        "extends: llama\nlet: {windowed: false@}",
        "extends: llama\nlet: {windowed: @$(layer > 9)}",
        "extends: llama\ncontext: $(1 if model_type == 'lla@ma' else 2)",
        "extends: llama\ncontext: $(1 if model_type in ['a', 'llama@'] else 2)",
        "extends: llama\nsupports: {model_type: [llama@]}",
        "extends: llama\ncheckpoint: llama@",
    ],
)
def test_in_a_family(sources, family):
    assert_named(lambda text: load_spec(*sources(LLAMA, text)), family)


@pytest.mark.parametrize(
    "places",
    [
        '"model_type@": "llama"',
        '"model_type": "llama@"',
        '"model_type":@"llama"',
        '"model_type": "llama", "rope_theta@": 5',
        '"model_type": "llama", "rope_theta": 5@0',
        '"model_type": "llama", "mlp_bias": tr@ue',
        '"model_type": "llama", "rope_scaling": {"type": "yarn", "factor": 2, "@beta_fast": 9}',
        '"model_type": "llama", "rope_scaling": {"type": "linear@", "factor": 2}',
        '"model_type": "llama", "text_config@": {"vocab_size": 9}',
        '"model_type": "llama", "hidden_act": "silu@"',
        '"model_type": "mimo_v2_flash", "mlp_layer_types": ["dense", "sparse@"]',
    ],
)
def test_in_a_config(sources, places):
    assert_named(lambda new: load_spec(*sources(json.dumps(LLAMA).replace('"model_type": "llama"', new))), places)


@pytest.mark.parametrize("source", ["gpt-oss-20b@", "@folder/model.yaml"])
def test_in_a_name_or_a_path(source):
    assert_named(load_spec, source)


def test_one_that_breaks_nothing_is_still_reported(sources):
    with pytest.warns(UserWarning, match="mine.yaml:15:8: <U\\+200B ZERO WIDTH SPACE> is an invisible character"):
        load_spec(*sources(text=SPEC + "name: a\u200bb"))
    _, config = sources(LLAMA | {"other\u200b": 1})
    assert "other<U+200B ZERO WIDTH SPACE>: 1" in check(str(config), None)


def test_comments_and_other_scripts_are_left_alone(sources):
    name = "modèle 模型 \u0645\u06cc\u200c\u0631\u0648\u0645 \u2764\ufe0f\u200d\U0001f525"
    path, _ = sources(text=f"#{INVISIBLE}\u2028\n{SPEC}name: {name}  # {INVISIBLE}\n")
    with warnings.catch_warnings(action="error"):
        assert check(str(path), None).startswith(f"{name} is valid")
        assert f"name: {name}" in literal_spec(path).replace("\\U0001F525", "\U0001f525").replace('"', "")


@pytest.mark.parametrize(("key", "extra_width"), [("a\u200b", 0), ("模型", 2)])
def test_the_caret_lines_up(sources, key, extra_width):
    with pytest.raises(SpecError) as raised:
        load_spec(*sources(text=SPEC.replace("  post:", f"  {key}: {{like: absent}}\n  post:")))
    excerpt, caret = re.search(r"`absent` is not under.*\n(.*)\n(.*)", str(raised.value)).groups()
    assert caret.index("^") == excerpt.index("absent") + extra_width


@pytest.fixture
def hostile_spec(sources):
    quoted = json.dumps(HOSTILE)
    return sources(text=SPEC.replace("main", quoted) + f"name: {quoted}")[0]


def test_check_import_and_explain_escape_names(hostile_spec, sources):
    spec, literal = load_spec(hostile_spec), literal_spec(hostile_spec)
    assert is_safe(check(str(hostile_spec), None))
    assert is_safe(str(compiler.explain(hostile_spec)))
    assert is_safe(literal)
    assert load_spec(*sources(text=literal)) == spec


def test_a_name_that_is_not_unicode_still_imports(sources):
    literal = literal_spec(*sources(json.dumps(LLAMA | {"title": "a\udce9"}), "extends: llama\nname: $title"))
    assert load_spec(*sources(text=literal)).name == "a?"


@pytest.mark.parametrize(
    ("config", "text"),
    [
        (None, SPEC + "@: 1"),
        (None, SPEC.replace("[main]", "[@]")),
        (None, SPEC + "checkpoint: @"),
        ("{@: 1, @: 2}", None),
        ('{"model_type": @}', None),
    ],
)
def test_errors_escape_keys_and_values(sources, config, text):
    config, text = (each and each.replace("@", json.dumps(HOSTILE)) for each in (config, text))
    with pytest.raises(SpecError) as raised:
        load_spec(*sources(config, text))
    assert is_safe(str(raised.value))


def test_reports_escape_names(tmp_path):
    rates = dict.fromkeys(("seconds", "share", "bytes_per_second", "flops_per_second", "share_of_limit"), 1)
    totals = dict.fromkeys(("steps", "seconds_per_step", "attributed", "idle_seconds_per_step"), 1)
    rows = [rates | {"name": HOSTILE, "seconds_to_gain": 1}]
    phase = totals | dict.fromkeys(("kinds", "nodes", "equations"), rows) | {"gains": [HOSTILE], "idle": {}}
    report = {"spec": HOSTILE, "device": "cpu", "phases": {"decode": phase}}
    report |= {part: {HOSTILE: HOSTILE} for part in ("model", "work", "options", "versions")}
    report["memory"] = {"kinds": {}, "allocator_peak": None}
    assert is_safe(as_text(report))
    (tmp_path / "report.json").write_text(json.dumps(report | {"device": HOSTILE, "phases": {HOSTILE: phase}}))
    assert is_safe(compare(tmp_path, tmp_path))
    bench = {"limits": {"bytes": 1, "flops": 1}, "mesh": {}, "figures": [], "compile_to_first_token_seconds": 1}
    assert is_safe(as_table(report | bench | {"limits_source": "measured"}).title)


@pytest.mark.parametrize(
    "text",
    [pytest.param("[" * 100_000, id="deep"), '{"spec": "a", "device": "b", "phases": {"decode": {"nodes": [1]}}}'],
)
def test_a_damaged_report_is_refused(tmp_path, text):
    (tmp_path / "report.json").write_text(text)
    with pytest.raises(RequestError, match="is not a profile's report"):
        compare(tmp_path, tmp_path)
