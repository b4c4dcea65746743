"""Structured output: random walks over the masks, checked by jsonschema, by `re` and by the reply parser."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jsonschema
import llguidance
import numpy as np
import pytest

from compiler import RequestError, Sampling
from compiler.frontend.detokenizer import token_bytes
from compiler.frontend.grammar import Grammars
from compiler.frontend.tokenizer import Tokenizer
from tests.runtime.replies import FAMILIES, byte_level, calls_of, chat_of, parse, prompt_of, tokenizer_of, tool

VOCAB = 400
PLACE = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 4}, "near": {"$ref": "#/$defs/place"}},
    "required": ["name"],
    "additionalProperties": False,
}
TIDE = {
    "type": "object",
    "$defs": {"place": PLACE},
    "properties": {
        "port": {"type": "string"},
        "days": {"type": "integer", "minimum": 1, "maximum": 14},
        "unit": {"enum": ["m", "ft", "1", 2]},
        "code": {"type": "string", "pattern": r"^[A-Z]{2}\d/$", "minLength": 2},
        "place": {"$ref": "#/$defs/place"},
        "hours": {"type": "array", "items": {"type": "number", "minimum": 0, "maximum": 24}, "maxItems": 3},
        "note": {"anyOf": [{"type": "string", "minLength": 1}, {"type": "null"}]},
        "high tide": {"type": "boolean"},
        "depths": {"type": "object", "additionalProperties": {"type": "boolean"}},
    },
    "required": ["days", "port"],
}
SCHEMAS = {"tide": TIDE, "tide_table": {}}
TOOLS = [tool(name, schema) for name, schema in SCHEMAS.items()]
ANSWER = {"type": "array", "items": PLACE, "$defs": {"place": PLACE}, "minItems": 1, "maxItems": 2}
REASONING_FAMILIES = ["think", "harmony", "qwen_json", "mistral", "glm4_5", "glm4_7", "gemma4"]


def with_both_kinds_of_marker(families):
    """Markers that are tokens, and markers that are text. Those of `messages` are always tokens."""
    as_text = [pytest.param(family, False, marks=pytest.mark.slow) for family in families if family != "harmony"]
    return pytest.mark.parametrize(("family", "markers_are_tokens"), [(family, True) for family in families] + as_text)


def allowed(matcher):
    return np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)).tolist()


def walk(tokenizer, matcher, rng):
    """A reply without its end token. It leans to the tokens that close things, so that it ends soon."""
    backend = tokenizer.backend
    closers = ["</think>", "\n</parameter>", "</arg_value>", '<|"|>', "[/THINK]", "<channel|>"]
    closers += ["<|end|>", "<parameter=", "<arg_key>"]
    closers = [backend.encode(text).ids for text in [*closers, "</s>", '"', "}", "]", ":", ">", "</arg_key>"]]
    tokens = []
    while not matcher.is_stopped():
        options = allowed(matcher)
        step = [rng.choice(options)]
        if len(options) > 8 and rng.random() < 0.3:
            step = rng.choice([step, *(ids for ids in closers if matcher.validate_tokens(ids) == len(ids))])
        assert matcher.consume_tokens(step), matcher.get_error()
        tokens += step
        assert len(tokens) < 20_000
    assert not matcher.is_error(), matcher.get_error()
    return [token for token in tokens if token not in tokenizer.eos_token_ids]


def walks(tokenizer, count, sampling=None, chat=None, ending=""):
    sampling = sampling or Sampling()
    grammars, prompt, rng = Grammars(tokenizer, VOCAB), prompt_of(tokenizer, ending), random.Random(0)
    replies = [walk(tokenizer, grammars.matcher(prompt, sampling, chat), rng) for _ in range(count)]
    return [parse(tokenizer.backend, tokens, prompt=prompt, chat=chat, sampling=sampling) for tokens in replies]


def accepts(tokenizer, text, sampling=None, chat=None, ending=""):
    matcher = Grammars(tokenizer, VOCAB).matcher(prompt_of(tokenizer, ending), sampling or Sampling(), chat)
    return matcher.consume_tokens(tokenizer.backend.encode(text).ids) and matcher.is_accepting()


def test_nothing_constrains_an_ordinary_request():
    tokenizer = tokenizer_of("qwen_json")
    chats = [None, chat_of(tokenizer, tools=TOOLS), chat_of(tokenizer, tools=TOOLS, tool_choice="none")]
    assert [Grammars(tokenizer, VOCAB).matcher([1], Sampling(), chat) for chat in chats] == [None] * 3


@pytest.mark.parametrize("family", ["plain", "gemma4"])
@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r" [a-cé]{2,5}/\d"}, r" [a-cé]{2,5}/[0-9]"),
        ({"grammar": 'start: "(" ITEM ("," ITEM)? ")"\nITEM: /[xy]/'}, r"\([xy](,[xy])?\)"),
        ({"grammar": 'root ::= "(" item ("," item)? ")"\nitem ::= [xy]'}, r"\([xy](,[xy])?\)"),
    ],
)
def test_a_reply_follows_its_regex_or_grammar(family, constraint, pattern):
    tokenizer = tokenizer_of(family)
    for chat in (None, chat_of(tokenizer)):
        for parsed in walks(tokenizer, 8, Sampling(**constraint), chat):
            assert re.fullmatch(pattern, parsed.text)


@with_both_kinds_of_marker(REASONING_FAMILIES)
def test_a_model_may_reason_before_its_answer_fits_the_schema(family, markers_are_tokens):
    tokenizer = tokenizer_of(family, markers_are_tokens=markers_are_tokens)
    replies = walks(tokenizer, 12, Sampling(json_schema=ANSWER), chat_of(tokenizer))
    for parsed in replies:
        jsonschema.validate(json.loads(parsed.text), ANSWER)
    assert {bool(parsed.reasoning) for parsed in replies} == {True, False}


@pytest.mark.parametrize(
    ("family", "ending", "reply", "expected"),
    [
        ("qwen_json", "<think>\n", "Hm\n</think>\n\nyes", True),
        ("qwen_json", "<think>\n", "yes", False),
        ("qwen_json", "<think>\n\n</think>\n\n", "yes", True),
        ("qwen_json", "<think>\n\n</think>\n\n", "<think>Hm</think>\n\nyes", False),
        ("harmony", "<|channel|>final", "<|message|>yes", True),
        ("harmony", "<|channel|>final<|message|>", "yes", True),
        (
            "harmony",
            "<|channel|>analysis<|message|>",
            "Hm<|end|><|start|>assistant<|channel|>final<|message|>yes",
            True,
        ),
    ],
)
def test_the_constraint_takes_up_where_the_prompt_leaves_off(family, ending, reply, expected):
    tokenizer = tokenizer_of(family)
    assert accepts(tokenizer, reply, Sampling(regex="yes|no"), chat_of(tokenizer), ending) == expected


def test_a_constrained_answer_keeps_its_line_breaks_and_what_looks_like_a_marker():
    tokenizer = tokenizer_of("qwen_json", markers_are_tokens=False)
    text = '\n\nA <tool_call>{"name": "tide"}</tool_call>'
    chat = chat_of(tokenizer, tools=TOOLS, tool_choice="none")
    replies = walks(tokenizer, 3, Sampling(grammar=f"start: {json.dumps(text)}"), chat, "<think>")
    assert {parsed.text for parsed in replies} == {text}


@with_both_kinds_of_marker(FAMILIES)
def test_a_forced_call_fits_its_tool(family, markers_are_tokens):
    tokenizer = tokenizer_of(family, markers_are_tokens=markers_are_tokens)
    count = 4 if markers_are_tokens else 10
    replies = walks(tokenizer, count, chat=chat_of(tokenizer, tools=TOOLS, tool_choice="required"))
    named = walks(tokenizer, count, chat=chat_of(tokenizer, tools=TOOLS, tool_choice=TOOLS[0]))
    for parsed in replies + named:
        assert parsed.tool_calls
        assert parsed.text == ""
        for name, arguments in calls_of(parsed):
            jsonschema.validate(arguments, SCHEMAS[name])
            assert arguments.keys() <= SCHEMAS[name].get("properties", {}).keys()
    assert [[call.name for call in parsed.tool_calls] for parsed in named] == [["tide"]] * count


@pytest.mark.parametrize("family", ["qwen_json", "qwen_xml", "gemma4"])
def test_a_schema_that_is_one_reference_allows_only_what_its_target_does(family):
    """pydantic writes a recursive model so."""
    target = {"type": "object", "properties": {"unit": {"const": "m"}}, "required": ["unit"]}
    tokenizer = tokenizer_of(family)
    tools = [tool("depth", {"$ref": "#/$defs/depth", "$defs": {"depth": target}})]
    for parsed in walks(tokenizer, 8, chat=chat_of(tokenizer, tools=tools, tool_choice="depth")):
        assert calls_of(parsed) == [("depth", {"unit": "m"})]


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("llama3", '{"name": "tide", "parameters": {"port": "a", "days": 2, "hours": [1, 2.5], "high tide": true}}'),
        (
            "qwen_xml",
            "<tool_call>\n<function=tide>\n<parameter=port>\na\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
            "<parameter=hours>\n[1, 2.5]\n</parameter>\n<parameter=high tide>\nTrue\n</parameter>\n"
            "</function>\n</tool_call>",
        ),
        (
            "glm4_7",
            "<tool_call>tide<arg_key>port</arg_key><arg_value>a</arg_value><arg_key>days</arg_key><arg_value>2"
            "</arg_value><arg_key>note</arg_key><arg_value>null</arg_value></tool_call>",
        ),
        ("gemma4", '<|tool_call>call:tide{days:2,depths:{a:true},hours:[1,2.5],port:<|"|>a<|"|>}<tool_call|>'),
    ],
)
def test_a_forced_call_may_have_optional_arguments_but_no_wrong_ones(family, text):
    tokenizer = tokenizer_of(family)
    chat = chat_of(tokenizer, tools=TOOLS, tool_choice="tide")
    assert accepts(tokenizer, text, chat=chat)
    assert not accepts(tokenizer, text.replace("2", "15", 1), chat=chat)


@pytest.mark.parametrize("family", ["qwen_json", "mistral_json", "mistral", "gemma4"])
@pytest.mark.parametrize("parallel", [True, False])
def test_several_calls_are_forced_only_if_they_are_allowed(family, parallel):
    tokenizer = tokenizer_of(family)
    chat = chat_of(tokenizer, tools=TOOLS[1:], tool_choice="required", parallel_tool_calls=parallel)
    assert (max(len(parsed.tool_calls) for parsed in walks(tokenizer, 12, chat=chat)) > 1) == parallel


@pytest.mark.parametrize("family", ["harmony", "qwen_xml", "llama3"])
def test_with_tools_and_a_schema_a_reply_is_a_call_or_an_answer(family):
    tokenizer = tokenizer_of(family)
    replies = walks(tokenizer, 12, Sampling(json_schema=ANSWER), chat_of(tokenizer, tools=TOOLS[1:]))
    assert {(bool(parsed.text), bool(parsed.tool_calls)) for parsed in replies} == {(True, False), (False, True)}
    for parsed in replies:
        if parsed.text:
            jsonschema.validate(json.loads(parsed.text), ANSWER)


def test_blanks_in_json_are_bounded():
    tokenizer, sampling = tokenizer_of("plain"), Sampling(json_schema={"type": "object"})
    for indent in (None, 4):
        assert accepts(tokenizer, json.dumps({"a": [1, {"b": None}]}, indent=indent), sampling)
    assert not any(accepts(tokenizer, "{" + blank * 40 + "}", sampling) for blank in (" ", "\n", "\t", "\n "))


def test_every_end_token_ends_a_reply_and_no_padding_token_is_allowed():
    tokenizer = tokenizer_of("plain")
    with_a_foreign_id = replace(tokenizer, eos_token_ids=tokenizer.eos_token_ids | {VOCAB + 5})
    matcher = Grammars(with_a_foreign_id, VOCAB).matcher([1], Sampling(regex="(?s).+"), None)
    assert len(matcher.compute_logit_bias()) == VOCAB
    assert tokenizer.eos_token_ids.isdisjoint(allowed(matcher))
    matcher.consume_tokens(tokenizer.backend.encode("a").ids)
    assert tokenizer.eos_token_ids <= set(allowed(matcher))
    assert all(token_bytes(tokenizer.backend, token) for token in allowed(matcher))


def test_the_tokenizer_may_have_tokens_that_the_model_lacks():
    tokenizer = tokenizer_of("granite")
    vocab = tokenizer.backend.get_vocab_size() - 1
    assert len(Grammars(tokenizer, vocab).matcher([1], Sampling(regex="a"), None).compute_logit_bias()) == vocab


def test_the_tokenizer_and_each_grammar_are_built_once(monkeypatch):
    built = []
    build = llguidance.LLTokenizer
    monkeypatch.setattr(llguidance, "LLTokenizer", lambda *args, **kwargs: built.append(1) or build(*args, **kwargs))
    tokenizer = tokenizer_of("plain")
    grammars = Grammars(tokenizer, VOCAB)
    assert built == []
    with ThreadPoolExecutor(4) as pool:
        first, *_ = pool.map(lambda text: grammars.matcher([1], Sampling(regex=text), None), ["ab", "c", "d", "e"])
    assert built == [1]
    assert first.consume_tokens(tokenizer.backend.encode("a").ids)
    monkeypatch.delattr(llguidance, "LLMatcher")
    assert allowed(grammars.matcher([2], Sampling(regex="ab", seed=1), None)) == tokenizer.backend.encode("a").ids


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        ({"json_schema": "{"}, "json_schema cannot be used: not a JSON object"),
        ({"json_schema": "[]"}, "json_schema cannot be used"),
        ({"json_schema": {"type": "text"}}, "json_schema cannot be used.*text"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json_schema": {"$ref": "#/$defs/absent"}}, "absent"),
        ({"regex": "(a"}, "regex cannot be used.*unclosed"),
        ({"regex": "(?=a)"}, "look-around"),
        ({"regex": "\ud800"}, "regex"),
        ({"grammar": "start: absent"}, "grammar cannot be used.*absent"),
        ({"grammar": "root ::= ("}, "grammar cannot be used"),
        ({"grammar": "start: start"}, "no text satisfies it"),
    ],
)
def test_a_bad_constraint_is_named(constraint, message):
    tokenizer = tokenizer_of("qwen_json")
    for chat in (None, chat_of(tokenizer)):
        with pytest.raises(RequestError, match=message):
            Grammars(tokenizer, VOCAB).matcher([1], Sampling(**constraint), chat)


@pytest.mark.parametrize(
    ("family", "parameters", "message"),
    [
        ("qwen_json", {"type": "string"}, "tool 'odd' must be of type 'object'"),
        ("harmony", {"properties": {"a": {"type": "text"}}}, "tool 'odd' cannot be used.*text"),
        ("qwen_xml", {"properties": {"a": {"$ref": "#/absent"}}}, "tool 'odd' cannot be used.*absent"),
        ("gemma4", {"properties": {"a": {"prefixItems": [{}]}}}, "tool 'odd' cannot be enforced.*prefixItems"),
    ],
)
def test_a_bad_tool_is_named(family, parameters, message):
    tokenizer = tokenizer_of(family)
    chat = chat_of(tokenizer, tools=[*TOOLS, tool("odd", parameters)], tool_choice="required")
    with pytest.raises(RequestError, match=message):
        Grammars(tokenizer, VOCAB).matcher(prompt_of(tokenizer), Sampling(), chat)


def test_a_reference_to_a_file_is_not_followed(tmp_path):
    (path := tmp_path / "schema.json").write_text('{"type": "integer"}')
    tokenizer = tokenizer_of("qwen_xml")
    schema = {"properties": {"a": {"$ref": path.as_uri()}}}
    chat = chat_of(tokenizer, tools=[tool("odd", schema)], tool_choice="odd")
    for arguments in ((Sampling(json_schema=schema), None), (Sampling(), chat)):
        with pytest.raises(RequestError, match=r"schema\.json"):
            Grammars(tokenizer, VOCAB).matcher([1], *arguments)


@pytest.mark.parametrize(
    ("tokenizer", "message"), [(Tokenizer(), "needs a tokenizer"), (Tokenizer(byte_level()), "needs an end token")]
)
def test_a_tokenizer_that_cannot_serve_is_named(tokenizer, message):
    with pytest.raises(RequestError, match=message):
        Grammars(tokenizer, VOCAB).matcher([1], Sampling(regex="a"), None)
